"""The items of a conversation: as clients send them, as they are stored, and as chat messages."""

import json
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from outrider.api.http.responses.tools import flat_name
from outrider.api.schema.base import FieldError, Json, JsonObject, LenientSchema, Unsupported, UnsupportedFields, one_of
from outrider.api.schema.prompts import MAX_TOOLS, NAMES_FOR_CONTENT, Content

_TEXT_FIELDS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
}


class Item(NamedTuple):
    """An item of any type, with only the fields that matter. It is hashable, so stored conversations can share it."""

    type: str
    id: str
    text: str = ""  # the content, arguments, input or output; or tools, as JSON
    role: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""

    def as_json(self) -> Json:
        item: Json = {"type": self.type, "id": self.id, "status": "completed"}
        if self.type == "message":
            part = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
            return item | {"role": self.role, "content": [part | {"text": self.text}]}
        if self.type == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": self.text}]}
        if self.type == "additional_tools":
            return item | {"role": "developer", "tools": json.loads(self.text)}
        names = {"call_id": self.call_id, "name": self.name, "namespace": self.namespace}
        return item | {name: value for name, value in names.items() if value} | {_TEXT_FIELDS[self.type]: self.text}


class InputItem(LenientSchema):
    type: str = "message"
    id: str = ""

    def item(self) -> Item:
        raise NotImplementedError


class Reference(InputItem):
    id: str

    def item(self) -> Item:
        return Item("item_reference", self.id)


class MessageItem(InputItem):
    UNSUPPORTED: ClassVar[UnsupportedFields] = {"tool_calls": Unsupported("use items of type function_call", ([],))}
    EQUIVALENTS = NAMES_FOR_CONTENT

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""

    def item(self) -> Item:
        return Item("message", self.id, self.content, self.role)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise FieldError("content", "is required")
        return self


class ReasoningItem(InputItem):
    content: Content = ""
    summary: Content = ""

    def item(self) -> Item:
        return Item(self.type, self.id, self.content or self.summary)


class _Call(InputItem):
    call_id: str
    name: str
    namespace: str = ""

    def _with(self, text: str) -> Item:
        return Item(self.type, self.id, text, call_id=self.call_id, name=self.name, namespace=self.namespace)


class FunctionCallItem(_Call):
    arguments: str

    def item(self) -> Item:
        return self._with(self.arguments)


class CustomCallItem(_Call):
    input: str

    def item(self) -> Item:
        return self._with(self.input)


class ResultItem(InputItem):
    call_id: str = ""
    output: Content

    def item(self) -> Item:
        return Item(self.type, self.id, self.output, call_id=self.call_id)


class ToolsItem(InputItem):
    tools: list[JsonObject] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def item(self) -> Item:
        return Item(self.type, self.id, json.dumps(self.tools))


_KINDS: dict[str, type[InputItem]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "custom_tool_call": CustomCallItem,
    "function_call_output": ResultItem,
    "custom_tool_call_output": ResultItem,
    "additional_tools": ToolsItem,
    "item_reference": Reference,
}


def _kind(item: Json) -> type[InputItem]:
    if not (kind := item.get("type")):
        return Reference if item.keys() - {"type"} == {"id"} else MessageItem
    if kind not in _KINDS:
        raise ValueError(f"items of type {kind!r:.100} are not supported: the server reads only {', '.join(_KINDS)}")
    return _KINDS[kind]


AnyItem = Annotated[InputItem, one_of(_kind)]


def output_item(written: Json) -> Item:
    """Converts an item that the server has written."""
    return _KINDS[written["type"]].model_validate(written).item()


def chat_messages(items: Iterable[Item]) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, which become one message."""
    messages: list[Json] = []

    def assistant_message(*new_if_it_has: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in new_if_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.role == "assistant":
            # No new message may come between calls and their results.
            has_calls = messages and "tool_calls" in messages[-1]
            message = messages[-1] if has_calls else assistant_message("content")
            message.setdefault("content", []).append({"type": "text", "text": item.text})
        elif item.type == "message":
            messages.append({"role": item.role, "content": item.text})
        elif item.type == "reasoning" and item.text:
            assistant_message("reasoning", "content", "tool_calls")["reasoning"] = item.text
        elif item.type in ("function_call", "custom_tool_call"):
            is_custom = item.type == "custom_tool_call"
            arguments = json.dumps({"input": item.text}, ensure_ascii=False) if is_custom else item.text
            function = {"name": flat_name(item.namespace, item.name), "arguments": arguments}
            assistant_message().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.text})
    return messages
