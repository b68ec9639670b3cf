"""Writes a generation as a message's content blocks, or as the events that stream them."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence

from outrider.api.generation import Generation, Update
from outrider.api.http.anthropic.blocks import signature
from outrider.api.http.anthropic.protocol import AnthropicProtocol
from outrider.api.http.anthropic.request import MessagesBody
from outrider.api.http.event_stream import Event, EventTemplate
from outrider.api.http.json_writer import Encoded
from outrider.api.http.openai.replies import statistics_fields, timeout_field, warnings_field
from outrider.api.schema.base import Json
from outrider.api.served_model import ServedModel
from outrider.errors import UnavailableError
from outrider.results import Chunk, Totals, Usage

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply:
    def __init__(self, body: MessagesBody, model: ServedModel) -> None:
        self._warnings = body.warnings
        self._omits_thinking = body.thinking.display == "omitted"
        self._blocks: list[Json] = []
        self._pieces: list[str] = []  # the text of the last block so far
        self._delta: EventTemplate | None = None  # the event that adds to the last block, unless its text is omitted
        self._stop: Json = {}
        self._statistics: Json = {}
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def body(self, generations: Sequence[Generation]) -> Json:
        await generations[0].finished()
        async for _ in self._content_events(generations[0]):
            pass
        message = self._message | {"content": self._blocks} | self._stop | self._statistics
        return message | warnings_field(self._warnings, generations)

    async def events(self, generations: Sequence[Generation]) -> AsyncIterator[Event]:
        usage = {"usage": {"input_tokens": len(generations[0].prompt), "output_tokens": 0}}
        yield {"type": "message_start", "message": self._message | usage | warnings_field(self._warnings, generations)}
        async for event in self._content_events(generations[0]):
            yield event
        yield {"type": "message_delta", "delta": self._stop} | self._statistics
        yield {"type": "message_stop"}

    async def _content_events(self, generation: Generation) -> AsyncIterator[Event]:
        async for update in generation.updates():
            for event in self._events_of_update(update):
                yield event
        if not self._stop:
            raise UnavailableError("the request was cancelled")

    def _events_of_update(self, update: Update) -> Iterator[Event]:
        for kind, text in (("thinking", update.reasoning), ("text", update.text)):
            if text:
                if not self._blocks or self._blocks[-1]["type"] != kind:
                    yield from self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
                yield from self._add(text)
        for call in update.calls:
            if call.id:
                yield from self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            if call.arguments:
                yield from self._add(call.arguments)
        if update.summary:
            yield from self._close()
            last = Chunk.of(update.response())
            totals = Totals.of([last], 1)
            self._stop, self._statistics = _stop(last), {"usage": _usage(totals.usage)} | statistics_fields(totals)
            self._statistics |= timeout_field(last)

    def _open(self, block: Json) -> Iterator[Event]:
        yield from self._close()
        self._blocks.append(block)
        self._delta = None
        if block["type"] != "thinking" or not self._omits_thinking:
            delta_type, name = _DELTAS[block["type"]]
            event = self._event("delta", delta={"type": delta_type, name: EventTemplate.TEXT})
            self._delta = EventTemplate(AnthropicProtocol(), event)
        yield self._event("start", content_block=block)

    def _add(self, piece: str) -> list[Event]:
        self._pieces.append(piece)
        return [self._delta.fill(piece)] if self._delta else []

    def _close(self) -> Iterator[Event]:
        if not self._blocks:
            return
        block, text, self._pieces = self._blocks[-1], "".join(self._pieces), []
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            block["input"] = _input(text)
        else:
            if self._omits_thinking:
                block["signature"] = signature(text)
            else:
                block |= {"signature": signature(), "thinking": text}
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}


def _input(arguments: str) -> Encoded | Json:
    """Returns the arguments as the model wrote them, so that no number is rounded. A truncated call has none."""
    try:
        json.loads(arguments, parse_int=str)
    except (ValueError, RecursionError):
        return {}
    return Encoded.verbatim(arguments)


def _stop(last: Chunk) -> Json:
    if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """In this protocol, `input_tokens` does not include the cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
