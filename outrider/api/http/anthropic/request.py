"""Validates a Messages request, and translates it to a chat request."""

from functools import cached_property
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from outrider.api.chat.traits import thinking_settings
from outrider.api.http.anthropic.blocks import (
    AnthropicBuiltInTool,
    AnthropicTool,
    AnyTool,
    Blocks,
    ClientTool,
    TextBlock,
)
from outrider.api.http.anthropic.conversation import Turn, TurnConfig, available_tools, chat_messages
from outrider.api.http.errors import THREAD_NOT_FOUND
from outrider.api.http.openai.bodies import CHAT_ONLY_FIELDS, Body, TranslatedChat, omitted_tool_warnings
from outrider.api.schema.base import FieldError, Json, JsonObject, Schema, Unsupported, UnsupportedFields
from outrider.api.schema.options import Stops
from outrider.api.schema.prompts import MAX_MESSAGES, MAX_TOOLS, NO_TOOLS
from outrider.errors import InvalidRequestError

CLIENT_FIELD_NAMES = {"response_format": "output_config.format"}

# Claude Code begins its system prompt with a line for Anthropic's servers. It varies, and spoils the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_NO_STATE = "the server keeps no state for this protocol; send the whole conversation"


class ThinkingConfig(Schema):
    IGNORED = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: JsonObject | None = None


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise FieldError("name", 'is required with the type "tool", and only with that')
        return self


class ContextManagement(Schema):
    edits: list[JsonObject] = Field(default=[], fail_fast=True)

    @property
    def is_no_op(self) -> bool:
        return all(edit.get("keep") in ("all", {"type": "all"}) for edit in self.edits)


class Thread(Schema):
    """Anthropic's SDK starts a thread by default.

    When told that it was not found, it resends the whole conversation.
    """

    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class CountBody(Body):
    """The body of `count_tokens`. It accepts Outrider's own fields too, such as `seed` and `speculation`."""

    IGNORED = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"}
        | {"fallbacks", "fallback_credit_token", "server_timeout_minutes", "anthropic_version", "anthropic_beta"}
    )
    UNSUPPORTED: ClassVar[UnsupportedFields] = CHAT_ONLY_FIELDS | {
        "container": Unsupported(NO_TOOLS),
        "mcp_servers": Unsupported(NO_TOOLS, ([],)),
        "resumption": Unsupported(_NO_STATE, ({"type": "disabled"},)),
        "compaction": Unsupported("ask the model for a summary instead"),
        "truncate_prompt_tokens": Unsupported("here max_tokens gives way to the prompt"),
    }
    EQUIVALENTS = Body.EQUIVALENTS | {
        "reasoning_effort": "thinking and output_config.effort",
        "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field(default=[])
    stop_sequences: Stops = Field(default=[])
    tools: list[AnyTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of output_config.format
    context_management: ContextManagement = ContextManagement()
    thread: Thread = Thread(type="create")
    chat_template_kwargs: JsonObject = Field(default={})

    @field_validator("system")
    @classmethod
    def _only_text(cls, blocks: Blocks) -> Blocks:
        if not all(isinstance(block, TextBlock) for block in blocks):
            raise ValueError("may hold only blocks of type text")
        return blocks

    @property
    def needs_output(self) -> bool:
        return False

    @property
    def warnings(self) -> list[str]:
        warnings = omitted_tool_warnings(tool.type for tool in self._tools if isinstance(tool, AnthropicBuiltInTool))
        if not self.context_management.is_no_op:
            warnings.append("context_management: has no effect; the conversation is served as it was sent")
        if self.output_config.task_budget:
            warnings.append("output_config.task_budget: has no effect; only max_tokens limits the output")
        return warnings

    def as_chat(self) -> TranslatedChat:
        """`max_tokens` is not passed on here. The engine takes it as a default, which it lowers to fit the context."""
        if self.thread.type == "continue":
            raise InvalidRequestError(f"thread: was not found: {_NO_STATE}", "thread", THREAD_NOT_FOUND)
        messages = self._messages()
        fields = self._thinking() | {
            "messages": messages,
            "continue_final_message": bool(messages) and _is_prefill(messages[-1]),
            "max_tokens": 0 if self.max_tokens == 0 else None,
            "stop": [*self.stop, *self.stop_sequences],
            "tools": [tool.as_chat() for tool in self._tools if isinstance(tool, ClientTool)],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
        }
        # strict, because Anthropic guarantees valid output.
        if wanted := self.output_config.format or self.output_format:
            strict_schema = {"schema": wanted.json_schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": strict_schema}
        return TranslatedChat.of(self, fields)

    @cached_property
    def _tools(self) -> list[AnthropicTool]:
        return available_tools(self.tools, self.messages, self.tool_choice.name)

    def _messages(self) -> list[Json]:
        texts = [block.as_text() or "" for block in self.system]
        if texts and texts[0].startswith(_BILLING_HEADER):
            texts[0] = texts[0].partition("\n")[2]
        system = "\n".join(filter(None, texts))
        messages = chat_messages(self.messages)
        if messages and _is_prefill(messages[-1]) and not messages[-1]["content"]:
            messages.pop()
        return [{"role": "system", "content": system}, *messages] if system else messages

    def _thinking(self) -> Json:
        """Thinking is off unless it is requested, because other clients treat the first block as the answer."""
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "none", "chat_template_kwargs": self.chat_template_kwargs}
        efforts = [self.output_config.effort, *(turn.output_config.effort for turn in self.messages)]
        fields = {
            "reasoning_effort": next(filter(None, reversed(efforts)), None),
            "chat_template_kwargs": thinking_settings(True) | self.chat_template_kwargs,
        }
        budget = self.thinking.budget_tokens
        return fields if budget is None else fields | {"thinking_token_budget": budget}


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)


def _is_prefill(last: Json) -> bool:
    """Whether the last message is the assistant's own text, which the model is to continue."""
    return last["role"] == "assistant" and not last["tool_calls"]
