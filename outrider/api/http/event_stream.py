"""Sends a reply as server-sent events."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from json.encoder import encode_basestring_ascii

from starlette.datastructures import State
from starlette.responses import StreamingResponse
from starlette.types import Send

from outrider.api.background import Pacer
from outrider.api.http.json_writer import json_pieces, paced_chunks
from outrider.api.http.protocol import HttpProtocol
from outrider.api.schema.base import Json
from outrider.errors import RequestError

_PING_SECONDS = 10

Event = Json | str
"""A string is an event that is framed already, by an `EventTemplate`."""


class EventTemplate:
    """An event that is serialised once, and sent many times with different text. Most of a stream is such events."""

    # No client ever sees these placeholders, so no text can contain them.
    TEXT = uuid.uuid4().hex
    NUMBER = uuid.uuid4().hex
    _QUOTED_NUMBER = f'"{NUMBER}"'

    def __init__(self, protocol: HttpProtocol, event: Json) -> None:
        """`event` has `TEXT` and `NUMBER` in place of the values that change."""
        self._parts = "".join(_framed(protocol, event)).split(f'"{self.TEXT}"')

    def fill(self, text: str, number: int | None = None) -> str:
        event = encode_basestring_ascii(text).join(self._parts)
        return event if number is None else event.replace(self._QUOTED_NUMBER, str(number), 1)


class EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[Event], state: State, pacer: Pacer) -> None:
        """`state` is the request's, from `GuardMiddleware`."""
        super().__init__((), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._events, self._state, self._pacer = events, state, pacer
        self._protocol: HttpProtocol = state.protocol
        self._last_sent = time.monotonic()
        self._sending = asyncio.Lock()  # keeps a ping from landing between the chunks of a long event

    async def stream_response(self, send: Send) -> None:
        """Starlette cancels this when the client leaves."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        ending = self._protocol.end_of_stream
        pings = asyncio.create_task(self._send_pings(send, self._protocol.ping)) if self._protocol.ping else None
        try:
            await self._send_events(send)
        except RequestError as error:
            self._state.outcome, self._state.error = f"200, then {type(error).__name__}", error  # for the log
            if last := self._protocol.error_event(error):
                ending = "".join(_framed(self._protocol, last)) + ending
        finally:
            if pings:
                pings.cancel()
        await send({"type": "http.response.body", "body": ending.encode()})

    async def _send_events(self, send: Send) -> None:
        async for event in self._events:
            if isinstance(event, str):
                await send(_body(event))
            else:
                async with self._sending:
                    async for chunk in paced_chunks(_framed(self._protocol, event), self._pacer):
                        await send(_body(chunk))
            self._last_sent = time.monotonic()

    async def _send_pings(self, send: Send, ping: Json) -> None:
        """Keeps a client from mistaking a long queue or prefill for a dead connection."""
        while True:
            await asyncio.sleep(self._last_sent + _PING_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_sent + _PING_SECONDS:
                async with self._sending:
                    await send(_body("".join(_framed(self._protocol, ping))))
                self._last_sent = time.monotonic()


def _framed(protocol: HttpProtocol, event: Json) -> Iterator[str]:
    return itertools.chain([protocol.event_head(event)], json_pieces(event), ["\n\n"])


def _body(text: str) -> Json:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
