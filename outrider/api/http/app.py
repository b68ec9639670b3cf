"""The HTTP application, and the routes of the model itself."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.api.body_size import TOO_LARGE
from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.anthropic.routes import messages_routes
from outrider.api.http.errors import NOT_FOUND
from outrider.api.http.exchange import ParsedRequest, generate, json_response
from outrider.api.http.json_writer import LazyList
from outrider.api.http.middleware import Guarded, refuse
from outrider.api.http.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeChat, TokenizeText
from outrider.api.http.openai.replies import ChatReply, CompletionReply, Json
from outrider.api.http.operations import operator_routes
from outrider.api.http.protocol import HttpProtocol
from outrider.api.http.receiving import received
from outrider.api.http.responses.routes import responses_routes
from outrider.errors import INTERNAL_ERROR, InvalidRequestError, RequestError
from outrider.version import __version__

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_TOKENS_BATCH = 4096  # that are written at once
_CODES = {404: NOT_FOUND, 413: TOO_LARGE}


def create_app(slot: EngineSlot, guard: Guard) -> Guarded:
    app = FastAPI(title="Outrider", version=__version__, openapi_url=None)
    app.include_router(operator_routes(slot, guard))
    app.include_router(responses_routes(slot))
    app.include_router(messages_routes(slot))
    started = int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        def parse(fields: Any) -> ParsedRequest:
            body = ChatBody.parse(fields)
            return ParsedRequest([body], body, partial(ChatReply, body, slot.get().model))

        return await generate(http, slot.get(), parse)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        def parse(fields: Any) -> ParsedRequest:
            body = CompletionBody.parse(fields)
            return ParsedRequest(
                body.sources, body, partial(CompletionReply, body, slot.get().model), _COMPLETION_MAX_TOKENS
            )

        return await generate(http, slot.get(), parse)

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
    async def models(http: Request) -> Json:
        protocol: HttpProtocol = http.state.protocol
        return protocol.model_list(protocol.model_card(slot.get().model, started))

    @app.get("/v1/models/{name:path}")
    async def model_card(http: Request, name: str) -> Json:
        protocol: HttpProtocol = http.state.protocol
        slot.get().model.check_name(name)
        return protocol.model_card(slot.get().model, started)

    @app.exception_handler(RequestError)
    async def on_request_error(http: Request, error: RequestError) -> Response:
        return refuse(http.scope, error)

    @app.exception_handler(HTTPException)
    async def on_http_error(http: Request, error: HTTPException) -> Response:
        message = f"{http.method} {http.url.path}: {error.detail}"
        return refuse(http.scope, InvalidRequestError(message, code=_CODES.get(error.status_code)), error.status_code)

    @app.exception_handler(Exception)
    async def on_crash(http: Request, error: Exception) -> Response:
        """The server goes on to log the traceback."""
        return refuse(http.scope, RequestError(INTERNAL_ERROR))

    return Guarded(app, guard)  # outermost, so that even a crash has an id
