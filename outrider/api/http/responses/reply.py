"""Writes a generation as a response's output items, or as the events that stream them."""

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from outrider.api.generation import Generation, Update
from outrider.api.http.errors import message_of
from outrider.api.http.event_stream import Event, EventTemplate
from outrider.api.http.json_writer import Encoded
from outrider.api.http.openai.replies import statistics_fields, timeout_field, warnings_field
from outrider.api.http.responses.protocol import ResponsesProtocol
from outrider.api.http.responses.request import ResponsesBody, Translation
from outrider.api.schema.base import Json
from outrider.api.served_model import ServedModel
from outrider.errors import RequestError
from outrider.results import Chunk, Totals
from outrider.wire.inference_pb2 import ToolCallDelta

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_LONGEST_ESCAPE = len(r"\u0000")
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "metadata",
    "truncation",
)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _custom_input(arguments: str) -> str:
    """Extracts a custom tool's input from its JSON arguments. For a truncated call, returns as much as was written."""
    for cut, ending in itertools.product(range(_LONGEST_ESCAPE), ("", "}", '"}')):
        with contextlib.suppress(ValueError, KeyError):
            return str(json.loads(arguments[: len(arguments) - cut] + ending)["input"])
    return ""


class ResponsesReply:
    def __init__(
        self, body: ResponsesBody, translation: Translation, model: ServedModel, keep: Callable[[Json], None] | None
    ) -> None:
        """`keep` is called with the finished response before the client receives it."""
        self._origins, self._warnings, self._keep = translation.tools.origins, translation.warnings, keep
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._delta: EventTemplate  # the event that adds to the last item
        self._custom_arguments: list[str] = []  # a custom tool's JSON arguments, buffered until they are complete
        self._response: Json = {name: Encoded(getattr(body, name)) for name in _ECHOED} | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": self._output,
            "text": Encoded({"format": body.text.format}),
            "reasoning": {"effort": body.reasoning.effort},
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def body(self, generations: Sequence[Generation]) -> Json:
        self._response |= warnings_field(self._warnings, generations)
        await generations[0].finished()
        async for _ in self._output_events(generations[0]):
            pass
        return self._response

    async def events(self, generations: Sequence[Generation]) -> AsyncIterator[Event]:
        self._response |= warnings_field(self._warnings, generations)
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        try:
            async for event in self._output_events(generations[0]):
                yield event
        except RequestError as error:
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": message_of(error)}}
            yield self._event("failed", response=self._response)
            raise
        yield self._event(self._response["status"], response=self._response)

    async def _output_events(self, generation: Generation) -> AsyncIterator[Event]:
        async for update in generation.updates():
            for event in self._events_of_update(update):
                yield event

    def _events_of_update(self, update: Update) -> Iterator[Event]:
        for kind, text in (("reasoning", update.reasoning), ("message", update.text)):
            if text or (update.summary and kind == "message" and not self._output and not update.calls):
                if not self._output or self._output[-1]["type"] != kind:
                    yield from self._open_text(kind)
                self._output[-1]["content"][0]["text"] += text
                yield self._delta.fill(text, next(self._numbers))
        for call in update.calls:
            if call.id:
                yield from self._open(self._call_item(call))
                self._delta = self._delta_template("function_call_arguments")
            if self._output[-1]["type"] == "custom_tool_call":
                self._custom_arguments.append(call.arguments)
            else:
                self._output[-1]["arguments"] += call.arguments
                yield self._delta.fill(call.arguments, next(self._numbers))
        if update.summary:
            yield from self._finish(Chunk.of(update.response()))

    def _call_item(self, call: ToolCallDelta) -> Json:
        namespace, name, is_custom = self._origins[call.name]
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if is_custom:
            return {"type": "custom_tool_call", "id": _new_id("ctc"), **item, "input": ""}
        return {"type": "function_call", "id": _new_id("fc"), **item, "arguments": ""}

    def _open_text(self, kind: str) -> Iterator[Event]:
        item: Json = {"type": kind, "content": []}
        part: Json = {"type": _PART_TYPES[kind], "text": ""}
        if kind == "message":
            item |= {"id": _new_id("msg"), "role": "assistant"}
            part["annotations"] = []
        else:
            item |= {"id": _new_id("rs"), "summary": []}
        yield from self._open(item)
        self._output[-1]["content"].append(part)
        self._delta = self._delta_template(part["type"], content_index=0, logprobs=[])
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _open(self, item: Json) -> Iterator[Event]:
        yield from self._close("completed")
        self._output.append(item | {"status": "in_progress"})
        yield self._item_event("output_item.added", item=self._output[-1])

    def _close(self, status: str) -> Iterator[Event]:
        if self._output:
            item = self._output[-1]
            item["status"] = status
            if item["type"] == "function_call":
                yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            elif item["type"] == "custom_tool_call":
                item["input"], self._custom_arguments = _custom_input("".join(self._custom_arguments)), []
                yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
                yield self._item_event("custom_tool_call_input.done", input=item["input"])
            else:
                [part] = item["content"]
                yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
                yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._item_event("output_item.done", item=item)

    def _finish(self, chunk: Chunk) -> Iterator[Event]:
        cut_short = chunk.finish_reason == "length"
        status = "incomplete" if cut_short else "completed"
        totals = Totals.of([chunk], 1)
        usage = totals.usage
        yield from self._close(status)
        self._response |= timeout_field(chunk)
        self._response |= statistics_fields(totals) | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self._keep:
            self._keep(self._response)

    def _delta_template(self, kind: str, **fields: Any) -> EventTemplate:
        event = {"type": f"response.{kind}.delta", "sequence_number": EventTemplate.NUMBER} | self._last_item()
        return EventTemplate(ResponsesProtocol(), event | {"delta": EventTemplate.TEXT} | fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, **self._last_item(), **fields)

    def _last_item(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
