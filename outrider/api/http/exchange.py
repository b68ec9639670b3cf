"""Starting what a request asks for, and sending it back whole or as server-sent events."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from outrider.api.background import Pacer
from outrider.api.engine import Engine
from outrider.api.generation import Generation
from outrider.api.http.json_writer import json_pieces
from outrider.api.http.openai.bodies import Body
from outrider.api.http.protocol import HttpProtocol
from outrider.api.http.receiving import parsed_body
from outrider.api.schema.base import Json
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.errors import InvalidRequestError, RequestError

_CHUNK_CHARACTERS = 256 << 10  # a longer reply is sent in chunks, as the client takes them
_PING_SECONDS = 10


class Writer(Protocol):
    """What it gives may contain a `LazyList`, and is written before it is asked for more."""

    async def body(self, generations: Sequence[Generation]) -> Json: ...

    def events(self, generations: Sequence[Generation]) -> AsyncIterator[Json]: ...


class ParsedRequest(NamedTuple):
    """What a body asks for."""

    sources: Sequence[Chat | RawPrompt]
    body: Body
    make_writer: Callable[[], Writer]  # what it echoes can be large, so it is made only for a request that is taken
    default_max_tokens: int | None = None
    own_names: Mapping[str, str] = {}  # as `renamed_error_fields` takes them


async def generate(http: Request, engine: Engine, parse: Callable[[Any], ParsedRequest]) -> Response:
    """`parse` runs in a thread."""
    async with parsed_body(http, engine, parse, queues=True) as (job, size):
        generations, writer = await start(http, engine, job, size)
    return await respond(http, generations, writer, job.body.stream)


async def start(http: Request, engine: Engine, job: ParsedRequest, size: int) -> tuple[list[Generation], Writer]:
    with renamed_error_fields(job.own_names):
        generations = await engine.generate_each(
            job.sources, job.body, job.default_max_tokens, http.state.request_id, size
        )
    cancel_on_disconnect(http, generations)
    return generations, await engine.background.run(size, job.make_writer)


@contextmanager
def renamed_error_fields(own_names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors about a translated request name the field that the client sent, and not chat's."""
    try:
        yield
    except InvalidRequestError as error:
        for name, own in own_names.items():
            if (error.param or "").partition(".")[0] == name:
                raise InvalidRequestError(str(error).replace(name, own, 1), own, error.code) from None
        raise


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
    protocol: HttpProtocol = http.state.protocol

    def framed(event: Json) -> Iterator[str]:
        return itertools.chain([protocol.event_head(event)], json_pieces(event), ["\n\n"])

    try:
        async for event in _with_pings(events, protocol.ping) if protocol.ping else events:
            async for chunk in _chunks(framed(event), pacer):
                yield chunk
    except RequestError as error:
        http.state.outcome, http.state.error = f"200, then {type(error).__name__}", error  # for the log
        if last := protocol.error_event(error):
            yield "".join(framed(last))
    if protocol.end_of_stream:
        yield protocol.end_of_stream


async def _with_pings(events: AsyncIterator[Json], ping: Json) -> AsyncIterator[Json]:
    """So that a client does not take a long queue or prefill for a dead connection."""
    while True:
        coming = asyncio.ensure_future(anext(events, None))
        try:
            while not (await asyncio.wait([coming], timeout=_PING_SECONDS))[0]:
                yield ping
        finally:
            coming.cancel()
        if (event := coming.result()) is None:
            return
        yield event
