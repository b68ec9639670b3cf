"""Starts a request's generations, and sends the response either whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from outrider.api.background import Pacer
from outrider.api.engine import Engine
from outrider.api.generation import Generation
from outrider.api.http.event_stream import Event, EventStream
from outrider.api.http.json_writer import CHUNK_CHARACTERS, json_pieces, paced_chunks
from outrider.api.http.openai.bodies import Body
from outrider.api.http.receiving import parsed_body
from outrider.api.schema.base import Json
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.errors import InvalidRequestError


class Writer(Protocol):
    """Writes one protocol's response. Results may contain a `LazyList`, and each is serialised before the next."""

    async def body(self, generations: Sequence[Generation]) -> Json: ...

    def events(self, generations: Sequence[Generation]) -> AsyncIterator[Event]: ...


class ParsedRequest(NamedTuple):
    """A validated request, with the writer of its protocol."""

    sources: Sequence[Chat | RawPrompt]
    body: Body
    # Called only once the request is accepted, because a writer's echo of the request can be large.
    make_writer: Callable[[], Writer]
    default_max_tokens: int | None = None
    client_names: Mapping[str, str] = {}  # for `renamed_error_fields`


async def generate(http: Request, engine: Engine, parse: Callable[[Any], ParsedRequest]) -> Response:
    """Handles a generation route. `parse` runs in a thread."""
    async with parsed_body(http, engine, parse, queues=True) as (request, size):
        generations, writer = await start(http, engine, request, size)
    return await respond(http, generations, writer, request.body.stream)


async def start(http: Request, engine: Engine, request: ParsedRequest, size: int) -> tuple[list[Generation], Writer]:
    with renamed_error_fields(request.client_names):
        generations = await engine.generate_each(
            request.sources, request.body, request.default_max_tokens, http.state.request_id, size
        )
    cancel_on_disconnect(http, generations)
    return generations, await engine.background.run(size, request.make_writer)


@contextmanager
def renamed_error_fields(client_names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors about a request that was translated to chat name the field that the client sent."""
    try:
        yield
    except InvalidRequestError as error:
        for name, client_name in client_names.items():
            if (error.param or "").partition(".")[0] == name:
                raise InvalidRequestError(str(error).replace(name, client_name, 1), client_name, error.code) from None
        raise


async def respond(http: Request, generations: Sequence[Generation], writer: Writer, stream: bool) -> Response:
    pacer = generations[0].pacer
    if stream:
        return EventStream(writer.events(generations), http.state, pacer)
    return await json_response(await writer.body(generations), pacer)


async def json_response(body: Json, pacer: Pacer) -> Response:
    chunks = paced_chunks(json_pieces(body), pacer)
    first = await anext(chunks)
    if len(first) < CHUNK_CHARACTERS:
        await chunks.aclose()
        return Response(first, media_type="application/json")

    async def all_chunks() -> AsyncIterator[str]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(all_chunks(), media_type="application/json")


def cancel_on_disconnect(http: Request, generations: Sequence[Generation]) -> None:
    """Cancels the generations when the client leaves.

    The server also reports a disconnect once any response is complete, so this cleans up after an error too.
    """

    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        # In reverse, because ending an earlier prompt would start a queued one.
        for generation in reversed(generations):
            generation.cancel()
            await generation.pacer.step()

    http.state.watcher = asyncio.create_task(watch())
