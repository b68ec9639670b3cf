"""What to generate from: a text, or a conversation with its tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SkipValidation, field_validator, model_validator

from outrider.api.schema.base import FieldError, JsonObject, Schema, decoded_json, one_error

MAX_MESSAGES = 16384
MAX_TOOLS = 256


def text_of(content: object, separator: str = "\n") -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise ValueError(f"parts of type {kind!r} are not supported, only text")
        if not isinstance(text := part.get("text", part.get("refusal")), str):
            raise ValueError("a part's text must be a string")
        texts.append(text)
    return separator.join(texts)


Content = Annotated[str, BeforeValidator(lambda content: text_of(content))]


class FunctionCall(Schema):
    INERT = frozenset({"parsed_arguments"})

    name: str
    arguments: str = "{}"


class ToolCall(Schema):
    INERT = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Schema):
    INERT = frozenset({"annotations", "refusal", "parsed"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise FieldError("content", "is required")
        return self


class Function(Schema):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = Field(default=False, exclude=True)  # which is for the grammar, and not for the prompt


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class Chat(Schema):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[Tool, BeforeValidator(decoded_json)]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool,
        one_error('must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'),
        BeforeValidator(decoded_json),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default={})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @model_validator(mode="after")
    def _tools_and_turn_agree(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise FieldError("tools", "two have the same name")
        if self.tool_choice not in ("auto", "none") and not self.callable_tools:
            raise FieldError("tool_choice", "asks for a tool that is not in tools")
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError("continue_final_message", "cannot be combined with add_generation_prompt")
        return self


def is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})


class Text(Schema):
    prompt: SkipValidation[str | list[int]]  # checked below, without a copy of each id
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _text_or_ids(cls, prompt: object) -> object:
        if not is_prompt(prompt):
            raise ValueError("must be a string or a list of token ids")
        return prompt
