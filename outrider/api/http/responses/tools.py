"""Translates the Responses API's kinds of tool to plain functions, which are what models know."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from outrider.api.http.openai.bodies import omitted_tool_warnings
from outrider.api.schema.base import FieldError, Json, JsonObject, LenientSchema, Schema, one_of
from outrider.api.schema.prompts import MAX_TOOLS, ToolName
from outrider.errors import InvalidRequestError, hint, nearest


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Callable(Schema):
    IGNORED = frozenset({"async", "allowed_callers", "defer_loading", "output_schema"})

    name: ToolName
    description: str | None = None

    def function(self) -> Json:
        raise NotImplementedError


class FunctionTool(_Callable):
    EQUIVALENTS: ClassVar[dict[str, str]] = {"function": "its fields beside type", "input_schema": "parameters"}

    type: Literal["function"]
    parameters: JsonObject | None = None
    strict: bool = False

    def function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class InputFormat(Schema):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("a grammar needs syntax and definition")
        return self


class CustomTool(_Callable):
    """A tool that takes free text, which the model writes as a function's only argument."""

    type: Literal["custom"]
    format: InputFormat = InputFormat(type="text")

    def function(self) -> Json:
        text: Json = {"type": "string"}
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.syntax == "lark":
            text["description"] = f"Text that follows this Lark grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"description": self.description, "parameters": parameters | {"additionalProperties": False}}


def _member_kind(tool: Json) -> type[Schema]:
    return CustomTool if tool.get("type") == "custom" else FunctionTool


class Namespace(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[_Callable, one_of(_member_kind)]] = Field(max_length=MAX_TOOLS, fail_fast=True)


class OpenAIBuiltInTool(LenientSchema):
    """A tool that OpenAI's servers run, or that only OpenAI's models know how to call."""

    type: str


_KINDS: dict[str, type[Schema]] = {"function": FunctionTool, "custom": CustomTool, "namespace": Namespace}


def _kind(tool: Json) -> type[Schema]:
    if (kind := tool.get("type") or "function") in _KINDS:
        return _KINDS[kind]
    if nearest(kind, _KINDS) or {"name", "parameters"} <= tool.keys():
        raise FieldError("type", f"is not a known type of tool{hint(kind, _KINDS)}")
    return OpenAIBuiltInTool


class _Declared(Schema):
    tools: list[Annotated[Schema, one_of(_kind)]] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolOrigin(NamedTuple):
    """The client's name for a function, and its kind."""

    namespace: str
    name: str
    is_custom: bool


class Toolset:
    def __init__(self, declared: Sequence[Json]) -> None:
        self.functions: list[Json] = []  # in the format of chat's `tools`
        self.origins: dict[str, ToolOrigin] = {}  # by the name that the model sees
        tools = _Declared.parse({"tools": list(declared)}).tools
        self.warnings = omitted_tool_warnings(tool.type for tool in tools if isinstance(tool, OpenAIBuiltInTool))
        for tool in tools:
            if isinstance(tool, _Callable):
                self._add(tool)
            elif isinstance(tool, Namespace):
                about = tool.description and f"About all {flat_name(tool.name, '*')} tools: {tool.description}"
                for index, member in enumerate(tool.tools):
                    self._add(member, tool.name, note=about if index == 0 else "")

    def choice(self, given: str | Json) -> str | Json:
        """Translates a `tool_choice` to chat's format."""
        if isinstance(given, str):
            return given
        if given.get("type") != "allowed_tools":
            if not (named := self._named(given)):
                raise _bad_choice("is not supported: it must name a function, a custom tool or a namespace in tools")
            if given["type"] != "namespace":
                return named[0]
            given = {"mode": "required", "tools": [given]}
        allowed = given.get("tools")
        if not isinstance(allowed, list) or len(allowed) > MAX_TOOLS or not all(isinstance(t, dict) for t in allowed):
            raise _bad_choice(f"its tools must be a list of at most {MAX_TOOLS} objects")
        tools = [function for tool in allowed for function in self._named(tool)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": given.get("mode"), "tools": tools}}

    def _add(self, tool: _Callable, namespace: str = "", note: str = "") -> None:
        if len(self.functions) == MAX_TOOLS:
            raise InvalidRequestError(f"tools: with those in namespaces, there may be at most {MAX_TOOLS}", "tools")
        name, function = flat_name(namespace, tool.name), tool.function()
        if note:
            function["description"] = "\n\n".join(filter(None, [tool.description, note]))
        self.functions.append({"type": "function", "function": function | {"name": name}})
        self.origins[name] = ToolOrigin(namespace, tool.name, isinstance(tool, CustomTool))
        if isinstance(tool, CustomTool) and tool.format.syntax == "lark":
            self.warnings.append(f"tools: the grammar of {name} is shown to the model, but not enforced")

    def _named(self, reference: Json) -> list[Json]:
        """Returns the functions that a reference to a tool stands for.

        A reference to a built-in tool stands for none.
        """
        kind, name, namespace = reference.get("type"), reference.get("name"), reference.get("namespace") or ""
        if kind == "namespace":
            names = [flat for flat, origin in self.origins.items() if origin.namespace == name]
        elif kind in ("function", "custom"):
            names = [flat for flat, origin in self.origins.items() if origin.name == name]
            if namespace or len(names) > 1:
                names = [flat for flat in names if self.origins[flat].namespace == namespace]
        elif not isinstance(kind, str) or nearest(kind, _KINDS):
            raise _bad_choice(f"is not supported: each tool that it names needs a type, such as {', '.join(_KINDS)}")
        else:
            return []
        if not names:
            raise _bad_choice("asks for a tool that is not in tools")
        return [{"type": "function", "function": {"name": flat}} for flat in names]


def _bad_choice(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice: {problem}", "tool_choice")
