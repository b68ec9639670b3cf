"""Sending generations back, whole or as server-sent events."""

import asyncio
import itertools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from typing import Protocol

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from outrider.api.background import Pacer
from outrider.api.generation import Generation
from outrider.api.http.errors import error_body
from outrider.api.http.json_writer import json_pieces
from outrider.api.http.replies import Json
from outrider.errors import RequestError

_CHUNK_CHARACTERS = 256 << 10  # a longer reply is sent in chunks, as the client takes them


class Writer(Protocol):
    """What it gives may contain a `LazyList`, and is written before it is asked for more."""

    async def body(self, generations: Sequence[Generation]) -> Json: ...

    def events(self, generations: Sequence[Generation]) -> AsyncIterator[Json]: ...


async def respond(http: Request, generations: Sequence[Generation], writer: Writer, stream: bool) -> Response:
    pacer = generations[0].pacer
    if stream:
        events = _server_sent(http, writer.events(generations), pacer)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    return await json_response(await writer.body(generations), pacer)


async def json_response(body: Json, pacer: Pacer) -> Response:
    chunks = _chunks(json_pieces(body), pacer)
    first = await anext(chunks)
    if len(first) < _CHUNK_CHARACTERS:
        await chunks.aclose()
        return Response(first, media_type="application/json")

    async def all_chunks() -> AsyncIterator[str]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(all_chunks(), media_type="application/json")


async def _chunks(pieces: Iterable[str], pacer: Pacer) -> AsyncGenerator[str, None]:
    """Only the last is shorter than `_CHUNK_CHARACTERS`."""
    chunk, length = [], 0
    for piece in pieces:
        chunk.append(piece)
        if (length := length + len(piece)) >= _CHUNK_CHARACTERS:
            yield "".join(chunk)
            chunk, length = [], 0
        await pacer.step()
    yield "".join(chunk)


def cancel_on_disconnect(http: Request, generations: Sequence[Generation]) -> None:
    """The server also reports a disconnect once any response is complete, so they are cancelled after an error too."""

    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        for generation in reversed(generations):  # or each that ends would start another
            generation.cancel()
            await generation.pacer.step()

    http.state.watcher = asyncio.create_task(watch())


async def _server_sent(http: Request, events: AsyncIterator[Json], pacer: Pacer) -> AsyncIterator[str]:
    """Events that have a type are the Responses API's, which names each and has no closing mark."""
    name = ""
    try:
        async for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            async for chunk in _chunks(itertools.chain([f"{name}data: "], json_pieces(event), ["\n\n"]), pacer):
                yield chunk
    except RequestError as error:
        http.state.outcome = f"200, then {type(error).__name__}"  # for the log
        yield f"data: {json.dumps(error_body(error))}\n\n"
    if not name:
        yield "data: [DONE]\n\n"
