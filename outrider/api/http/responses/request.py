"""Validates a Responses request, and translates it to a chat request."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from outrider.api.body_size import EmbeddedJson
from outrider.api.http.exchange import renamed_error_fields
from outrider.api.http.openai.bodies import (
    CHAT_ONLY_FIELDS,
    IGNORED_OPENAI_FIELDS,
    NO_MODERATION,
    Body,
    TranslatedChat,
    Verbosity,
    verbosity_warnings,
)
from outrider.api.http.responses.items import AnyItem, Item, chat_messages
from outrider.api.http.responses.tools import Toolset
from outrider.api.http.responses.truncation import truncated
from outrider.api.schema.base import FieldError, Json, JsonObject, Schema, Unsupported, UnsupportedFields, one_error
from outrider.api.schema.prompts import MAX_MESSAGES, MAX_TOOLS, Content, Effort
from outrider.api.served_model import ServedModel

CLIENT_FIELD_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}

_NO_BACKGROUND = "a response lasts only as long as its connection; use stream"


class ReasoningOptions(Schema):
    IGNORED = frozenset({"summary", "generate_summary"})  # the reasoning is returned whole
    UNSUPPORTED: ClassVar[UnsupportedFields] = {
        "mode": Unsupported("only OpenAI's models have modes; use effort", ("standard",)),
        "experimental": Unsupported("only OpenAI's models have these features", ({},)),
    }

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class TextOptions(Schema):
    format: JsonObject = Field(default={"type": "text"})
    verbosity: Verbosity = "medium"


class CacheOptions(Schema):
    IGNORED = frozenset({"mode", "ttl", "comparison_response_id"})

    prewarm: bool = False


def _text_as_message(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(Body):
    IGNORED = IGNORED_OPENAI_FIELDS - {"store", "metadata", "prompt_cache_options"} | {
        "client_metadata",
        "access_programs",
        "storage_routing",
        "image",  # applies only to images
        "max_tool_calls",  # applies only to built-in tools
    }
    UNSUPPORTED: ClassVar[UnsupportedFields] = CHAT_ONLY_FIELDS | {
        "conversation": Unsupported("the server has no Conversations API; use previous_response_id"),
        "background": Unsupported(_NO_BACKGROUND, (False,)),
        "background_options": Unsupported(_NO_BACKGROUND, ({},)),
        "prompt": Unsupported("the server has no saved prompts; use instructions and input"),
        "personality": Unsupported("only OpenAI's models have one; use instructions"),
        "moderation": NO_MODERATION,
    }
    EQUIVALENTS = Body.EQUIVALENTS | {
        "messages": "input",
        "system": "instructions",
        "functions": "tools",
        "max_completion_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "verbosity": "text.verbosity",
    }

    input: Annotated[
        list[AnyItem], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_text_as_message)
    ] = Field(default=[])
    instructions: Content | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Annotated[
        JsonObject | None, BeforeValidator(lambda value: value if isinstance(value, dict) else None)
    ] = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[JsonObject] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | JsonObject, one_error('must be "auto", "none", "required" or an object')
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field(default=[], fail_fast=True)
    context_management: list[JsonObject] = Field(default=[], fail_fast=True)
    prompt_cache_options: CacheOptions = CacheOptions()
    chat_template_kwargs: JsonObject = Field(default={})

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        """The other values apply to kinds of output that this server never produces, so they are harmless."""
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported: use /v1/chat/completions")
        return include

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if "input" not in self.model_fields_set and self.previous_response_id is None:
            raise FieldError("input", "is required")
        return self

    @property
    def warnings(self) -> list[str]:
        warnings = verbosity_warnings(self.text.verbosity, "text.verbosity")
        if self.context_management:
            warnings.append('context_management: has no effect; use truncation "auto"')
        if self.reasoning.context == "all_turns":
            warnings.append("reasoning.context: the chat template decides whether earlier turns keep their reasoning")
        return warnings


class Translation(NamedTuple):
    chat: TranslatedChat
    tools: Toolset
    warnings: list[str]


def translate(body: ResponsesBody, items: Sequence[Item], model: ServedModel) -> Translation:
    """`items` is the whole conversation, including the part that came from the store."""
    embedded = EmbeddedJson()
    added = [tool for item in items if item.type == "additional_tools" for tool in embedded.parse(item.text)]
    tools = Toolset([*body.tools, *added])
    warnings = [*body.warnings, *tools.warnings]
    if body.reasoning.context == "current_turn":
        last_user = max((index for index, item in enumerate(items) if item.role == "user"), default=-1)
        items = [item for index, item in enumerate(items) if item.type != "reasoning" or index > last_user]

    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    fields = {
        "messages": system + chat_messages(items),
        "max_tokens": 0 if body.prompt_cache_options.prewarm else body.max_output_tokens or body.max_tokens,
        "tools": tools.functions,
        "tool_choice": tools.choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    if body.text.format.get("type") != "text":
        fields["response_format"] = _response_format(body.text.format)
    with renamed_error_fields(CLIENT_FIELD_NAMES):
        whole = TranslatedChat.of(body, fields)
        chat = truncated(whole, model) if body.truncation == "auto" else whole
    if dropped := len(whole.messages) - len(chat.messages):
        warnings.append(f"truncation: {dropped} of the oldest messages were dropped to fit the context")
    return Translation(chat, tools, warnings)


def _response_format(flat: Json) -> Json:
    """Converts `text.format` to chat's `response_format`, which nests the fields under the name of the type."""
    if flat.get("type") != "json_schema":
        return {"type": flat.get("type")}
    return {"type": "json_schema", "json_schema": {name: value for name, value in flat.items() if name != "type"}}
