"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.api.engine import EngineSlot, Generation
from outrider.api.http.bodies import ChatBody, CompletionBody
from outrider.api.http.errors import error_body, error_response
from outrider.api.http.replies import Json, Reply
from outrider.api.listening import MAX_REQUEST_BYTES
from outrider.errors import InvalidRequestError, RequestError, UnavailableError
from outrider.version import __version__
from outrider.wire.fields import all_fields

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default


def create_app(slot: EngineSlot) -> FastAPI:
    app = FastAPI(title="Outrider", version=__version__, openapi_url=None)
    started = int(time.time())
    watchers: set[asyncio.Task[None]] = set()

    async def respond(http: Request, body: ChatBody | CompletionBody, default_max_tokens: int | None) -> Response:
        engine = slot.get()
        generation = await engine.generate(body, body, default_max_tokens)
        watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(http, generation)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(body, engine.model)
        if body.stream:
            events = _events(reply.chunks(generation))
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        return JSONResponse(await reply.whole(generation))

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await respond(http, ChatBody.parse(await _read_json(http)), None)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await respond(http, CompletionBody.parse(await _read_json(http)), _COMPLETION_MAX_TOKENS)

    @app.get("/v1/models")
    async def models() -> Json:
        model = slot.get().model
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "outrider"}
        return {"object": "list", "data": [card | {"max_model_len": model.max_model_len}]}

    @app.get("/health")
    async def health() -> Json:
        if not slot.get().coordinator.healthy:
            raise UnavailableError("the target worker is not answering")
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> Json:
        return all_fields(slot.get().status())

    @app.exception_handler(RequestError)
    async def on_request_error(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_http_error(http: Request, error: HTTPException) -> Response:
        return error_response(InvalidRequestError(f"{http.method} {http.url.path}: {error.detail}"), error.status_code)

    return app


async def _read_json(http: Request) -> Any:
    raw = bytearray()
    try:
        async for part in http.stream():
            raw += part
            if len(raw) > MAX_REQUEST_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB")
        return json.loads(raw)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


async def _cancel_on_disconnect(http: Request, generation: Generation) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    try:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    finally:
        generation.cancel()


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except RequestError as error:
        yield f"data: {json.dumps(error_body(error))}\n\n"
    yield "data: [DONE]\n\n"
