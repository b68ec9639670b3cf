"""The request fields that give the input: a raw prompt, or a conversation with its tools."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SkipValidation,
    ValidationInfo,
    field_validator,
    model_validator,
)

from outrider.api.schema.base import (
    FieldError,
    JsonObject,
    LenientSchema,
    Schema,
    Unsupported,
    UnsupportedFields,
    decoded_json,
    one_error,
)

MAX_MESSAGES = 16384
MAX_TOOLS = 256
ONLY_TEXT = "the server reads and writes only text"
NO_TOOLS = "the server runs no tools of its own"
NAMES_FOR_CONTENT = dict.fromkeys(["text", "parts", "message", "output", "result"], "content")

_ONLY_FUNCTIONS = Unsupported("custom tools are served at /v1/responses; here, use a function with one string argument")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


def text_of(content: object, separator: str = "\n") -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"):
            raise ValueError(f"parts of type {kind!r:.100} are not supported: {ONLY_TEXT}")
        if not isinstance(text := part.get("text", part.get("refusal")), str):
            raise ValueError("a part's text must be a string")
        texts.append(text)
    return separator.join(texts)


Content = Annotated[str, BeforeValidator(lambda content: text_of(content))]


class FunctionCall(LenientSchema):
    IGNORED = frozenset({"parsed_arguments"})
    EQUIVALENTS: ClassVar[dict[str, str]] = dict.fromkeys(["args", "input", "parameters", "params"], "arguments")

    name: str
    arguments: str = "{}"


class MessageToolCall(LenientSchema):
    IGNORED = frozenset({"index"})
    UNSUPPORTED: ClassVar[UnsupportedFields] = {"custom": _ONLY_FUNCTIONS}

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(LenientSchema):
    IGNORED = frozenset({"annotations", "refusal", "parsed", "reasoning_id"})
    UNSUPPORTED: ClassVar[UnsupportedFields] = {  # ignoring any of these would change the answer
        "function_call": Unsupported("it is deprecated; use tool_calls", ({},)),
        "audio": Unsupported(ONLY_TEXT),
        "images": Unsupported(ONLY_TEXT, ([],)),
        "prefix": Unsupported("use continue_final_message", (False,)),
        "partial": Unsupported("use continue_final_message", (False,)),
    }
    EQUIVALENTS = NAMES_FOR_CONTENT

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _current_role(cls, role: object) -> object:
        if role == "function":
            raise ValueError('"function" is not supported: it is deprecated; use "tool"')
        return role

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise FieldError("content", "is required")
        return self


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = Field(default=False, exclude=True)  # affects the grammar, and is left out of the prompt


class Tool(Schema):
    IGNORED = frozenset({"cache_control"})
    UNSUPPORTED: ClassVar[UnsupportedFields] = {"custom": _ONLY_FUNCTIONS}
    EQUIVALENTS: ClassVar[dict[str, str]] = {
        **{name: f"function.{name}" for name in Function.model_fields},
        "input_schema": "function.parameters",
    }

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Schema):
    """Only these tools can be called. The prompt still describes all of them, so it stays in the prefix cache."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class _AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class _RestrictedChat(Schema):
    tool_choice: _AllowedChoice


class Chat(Schema):
    UNSUPPORTED: ClassVar[UnsupportedFields] = {
        "functions": Unsupported("it is deprecated; use tools", ([],)),
        "function_call": Unsupported("it is deprecated; use tool_choice"),
    }
    EQUIVALENTS: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["prompt", "input"], "messages"),
        **dict.fromkeys(["system", "instructions"], 'a message with the role "system"'),
        **dict.fromkeys(["reasoning", "thinking", "think"], "reasoning_effort or thinking_token_budget"),
        "enable_thinking": "chat_template_kwargs.enable_thinking",
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[Tool, BeforeValidator(decoded_json)]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool,
        one_error('must be "auto", "none", "required", or an object of type "function" or "allowed_tools"'),
        BeforeValidator(decoded_json),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default={})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None

    _allowed_names: frozenset[str] | None = PrivateAttr(default=None)

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        if (allowed := self._allowed_names) is not None:
            return [function for function in functions if function.name in allowed]
        return [] if self.tool_choice == "none" else functions

    @model_validator(mode="wrap")
    @classmethod
    def _with_allowed_tools(cls, fields: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        """Replaces a `tool_choice` of type `allowed_tools` with its mode, and restricts `callable_tools` to match."""
        choice = decoded_json(fields.get("tool_choice"), info) if isinstance(fields, dict) else None
        if isinstance(choice, dict) and choice.get("type") == "custom":
            raise FieldError("tool_choice", f"is not supported: {_ONLY_FUNCTIONS.reason}")
        if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
            return handler(fields)
        restricted = _RestrictedChat.model_validate({"tool_choice": choice}, context=info.context)
        allowed = restricted.tool_choice.allowed_tools
        chat = handler(fields | {"tool_choice": allowed.mode})
        names = chat._allowed_names = frozenset(tool.function.name for tool in allowed.tools)
        if len(chat.callable_tools) < len(names):
            raise FieldError("tool_choice", "allows a tool that is not in tools")
        if allowed.mode == "required" and not names:
            raise FieldError("tool_choice", "requires a call, but allows no tool")
        return chat

    @model_validator(mode="after")
    def _tools_and_turn_agree(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise FieldError("tools", f"two have the same name, {max(names, key=names.count)}")
        if self.tool_choice not in ("auto", "none") and not self.callable_tools:
            raise FieldError("tool_choice", "asks for a tool that is not in tools")
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError("continue_final_message", "cannot be combined with add_generation_prompt")
        return self


def is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})


class RawPrompt(Schema):
    prompt: SkipValidation[str | list[int]]  # checked below, because pydantic would copy the list
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _text_or_ids(cls, prompt: object) -> object:
        if not is_prompt(prompt):
            raise ValueError("must be a string or a list of token ids")
        return prompt
