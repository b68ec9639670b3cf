"""From a Responses request to a chat request."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from outrider.api.http.bodies import BOOKKEEPING, Body, ChatBody
from outrider.api.http.replies import Json
from outrider.api.schema.base import Defaults, JsonObject, Schema
from outrider.api.schema.prompts import MAX_MESSAGES, MAX_TOOLS, Content
from outrider.errors import InvalidRequestError

_OUR_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}


class ReasoningOptions(Schema):
    INERT = frozenset({"summary", "generate_summary"})

    effort: str | None = None


class TextOptions(Schema):
    UNSUPPORTED: ClassVar[Defaults] = {"verbosity": ("medium",)}

    format: JsonObject = Field(default={"type": "text"})


class ResponsesBody(Body):
    INERT = BOOKKEEPING | {"client_metadata"}
    UNSUPPORTED: ClassVar[Defaults] = {
        "previous_response_id": (),
        "conversation": (),
        "background": (False,),
        "truncation": ("disabled",),
        "include": ([], ["reasoning.encrypted_content"]),
        "n": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
    }

    input: Annotated[
        list[dict[str, Any]],
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    instructions: Content | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[JsonObject] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: JsonObject = Field(default={})

    def as_chat(self) -> ChatBody:
        shared = self.model_fields_set & (Body.model_fields.keys() | {"parallel_tool_calls", "chat_template_kwargs"})
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = {name: getattr(self, name) for name in shared} | {
            "messages": system + _messages(self.input),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [*map(_nested, self.tools)],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else _nested(self.tool_choice),
            "reasoning_effort": self.reasoning.effort,
        }
        if self.text.format.get("type") != "text":
            fields["response_format"] = _nested(self.text.format, "json_schema")
        return ChatBody.parse(fields)


def in_our_names(error: InvalidRequestError) -> InvalidRequestError:
    for theirs, ours in _OUR_NAMES.items():
        if (error.param or "").startswith(theirs):
            return InvalidRequestError(str(error).replace(theirs, ours, 1), ours, error.code)
    return error


def _nested(flat: Json, kind: str = "function") -> Json:
    """Chat keeps a tool's or a format's fields under the name of its type."""
    if flat.get("type") != kind:
        return {"type": flat.get("type")}
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _messages(items: Sequence[Json]) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, but one message."""
    messages: list[Json] = []

    def turn(new_if: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in new_if.split()):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        kind = item.get("type") or "message"
        try:
            if kind == "message" and item["role"] == "assistant":
                turn("content")["content"] = item["content"]
            elif kind == "message":
                messages.append({"role": item["role"], "content": item["content"]})
            elif kind == "reasoning":
                parts = item.get("content") or item.get("summary") or []
                turn("reasoning content tool_calls")["reasoning"] = "".join(part["text"] for part in parts)
            elif kind == "function_call":
                call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
                turn("").setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            else:
                raise InvalidRequestError(f"input.{index}: items of type {kind!r} are not supported", "input")
        except (KeyError, TypeError) as error:
            raise InvalidRequestError(f"input.{index}: a field is missing or malformed: {error}", "input") from None
    return messages
