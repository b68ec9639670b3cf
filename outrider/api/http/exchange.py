"""Reading a body, and sending generations back whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.api.generation import Generation
from outrider.api.http.errors import error_body
from outrider.api.http.replies import Json
from outrider.api.listening import MAX_REQUEST_BYTES
from outrider.errors import InvalidRequestError, RequestError


class Writer(Protocol):
    async def body(self, generations: Sequence[Generation]) -> Json: ...

    def events(self, generations: Sequence[Generation]) -> AsyncIterator[Json]: ...


async def read_json(http: Request) -> Any:
    raw = bytearray()
    try:
        async for part in http.stream():
            raw += part
            if len(raw) > MAX_REQUEST_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB")
        return json.loads(raw)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


async def respond(http: Request, generations: Sequence[Generation], writer: Writer, stream: bool) -> Response:
    http.state.watcher = asyncio.create_task(_cancel_on_disconnect(http, generations))
    if stream:
        events = _server_sent(http, writer.events(generations))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    return Response(json.dumps(await writer.body(generations)), media_type="application/json")


async def _cancel_on_disconnect(http: Request, generations: Sequence[Generation]) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    try:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    finally:
        for generation in generations:
            generation.cancel()


async def _server_sent(http: Request, events: AsyncIterator[Json]) -> AsyncIterator[str]:
    """Events that have a type are the Responses API's, which names each and has no closing mark."""
    name = ""
    try:
        async for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            yield f"{name}data: {json.dumps(event)}\n\n"
    except RequestError as error:
        http.state.outcome = f"200, then {type(error).__name__}"  # for the log
        yield f"data: {json.dumps(error_body(error))}\n\n"
    if not name:
        yield "data: [DONE]\n\n"
