"""The HTTP application, and the routes of the model itself."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeChat, TokenizeText
from outrider.api.http.errors import error_response
from outrider.api.http.exchange import Writer, cancel_on_disconnect, json_response, respond
from outrider.api.http.json_writer import LazyList
from outrider.api.http.middleware import Guarded
from outrider.api.http.operations import operator_routes
from outrider.api.http.receiving import received
from outrider.api.http.replies import ChatReply, CompletionReply, Json
from outrider.api.http.responses.reply import ResponsesReply
from outrider.api.http.responses.request import ResponsesBody, in_our_names
from outrider.api.schema.prompts import Chat, Text
from outrider.errors import INTERNAL_ERROR, InvalidRequestError, RequestError
from outrider.version import __version__

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_TOKENS_BATCH = 4096  # that are written at once


class _Job(NamedTuple):
    """What a body asks for."""

    sources: Sequence[Chat | Text]
    body: Body
    make_writer: Callable[[], Writer]  # what it echoes can be large, so it is made only for a request that is taken
    default_max_tokens: int | None = None


def create_app(slot: EngineSlot, guard: Guard) -> Guarded:
    app = FastAPI(title="Outrider", version=__version__, openapi_url=None)
    app.include_router(operator_routes(slot, guard))
    started = int(time.time())

    async def generate(http: Request, parse: Callable[[Any], _Job]) -> Response:
        """`parse` runs in a thread."""
        engine = slot.get()
        async with received(http, engine, parse, queues=True) as (job, size):
            generations = await engine.generate_each(
                job.sources, job.body, job.default_max_tokens, http.state.request_id, size
            )
            cancel_on_disconnect(http, generations)
            writer = await engine.background.run(size, job.make_writer)
        return await respond(http, generations, writer, job.body.stream)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        def parse(fields: Any) -> _Job:
            body = ChatBody.parse(fields)
            return _Job([body], body, partial(ChatReply, body, slot.get().model))

        return await generate(http, parse)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        def parse(fields: Any) -> _Job:
            body = CompletionBody.parse(fields)
            return _Job(body.sources, body, partial(CompletionReply, body, slot.get().model), _COMPLETION_MAX_TOKENS)

        return await generate(http, parse)

    @app.post("/v1/responses")
    async def responses(http: Request) -> Response:
        def parse(fields: Any) -> _Job:
            body = ResponsesBody.parse(fields)
            chat = body.as_chat()
            return _Job([chat], chat, partial(ResponsesReply, body, slot.get().model))

        try:
            return await generate(http, parse)
        except InvalidRequestError as error:
            raise in_our_names(error) from None

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        engine, model = slot.get(), slot.get().model

        def answer(fields: Any) -> Json:
            is_chat = isinstance(fields, dict) and fields.get("messages") is not None
            body = TokenizeChat.parse(fields) if is_chat else TokenizeText.parse(fields)
            model.check_name(body.model)
            tokens = model.tokenize(body)
            names = LazyList(map(model.tokenizer.convert_ids_to_tokens, tokens), _TOKENS_BATCH // 8)
            return {
                "tokens": LazyList(tokens, _TOKENS_BATCH),
                "count": len(tokens),
                "max_model_len": model.max_model_len,
                "token_strs": names if body.return_token_strs else None,
            }

        async with received(http, engine, answer) as (reply, _):
            return await json_response(reply, engine.background.pacer())

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        engine, model = slot.get(), slot.get().model

        def answer(fields: Any) -> Json:
            body = DetokenizeBody.parse(fields)
            model.check_name(body.model)
            return {"prompt": model.detokenize(body.tokens)}

        async with received(http, engine, answer) as (reply, _):
            return await json_response(reply, engine.background.pacer())

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model_card(slot.get().model.name)]}

    @app.get("/v1/models/{name:path}")
    async def model_card(name: str) -> Json:
        model = slot.get().model
        model.check_name(name)
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "outrider"}
        return card | {"max_model_len": model.max_model_len}

    @app.exception_handler(RequestError)
    async def on_request_error(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_http_error(http: Request, error: HTTPException) -> Response:
        return error_response(InvalidRequestError(f"{http.method} {http.url.path}: {error.detail}"), error.status_code)

    @app.exception_handler(Exception)
    async def on_crash(_: Request, error: Exception) -> Response:
        """The server goes on to log the traceback."""
        return error_response(RequestError(INTERNAL_ERROR))

    return Guarded(app, guard)  # outermost, so that even a crash has an id
