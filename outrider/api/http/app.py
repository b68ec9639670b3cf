"""The HTTP application, and the routes of the model itself."""

import asyncio
import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.api.engine import EngineSlot
from outrider.api.generation import Generation
from outrider.api.guard import Guard
from outrider.api.http.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeChat, TokenizeText
from outrider.api.http.errors import error_response
from outrider.api.http.exchange import Writer, read_json, respond
from outrider.api.http.middleware import Guarded
from outrider.api.http.operations import operator_routes
from outrider.api.http.replies import ChatReply, CompletionReply, Json
from outrider.api.http.responses.reply import ResponsesReply
from outrider.api.http.responses.request import ResponsesBody, in_our_names
from outrider.api.schema.prompts import Chat, Text
from outrider.errors import InvalidRequestError, RequestError
from outrider.version import __version__

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default


def create_app(slot: EngineSlot, guard: Guard) -> Guarded:
    app = FastAPI(title="Outrider", version=__version__, openapi_url=None)
    app.include_router(operator_routes(slot, guard))
    started = int(time.time())

    async def generate(
        http: Request, sources: Sequence[Chat | Text], body: Body, writer: Writer, default_max_tokens: int | None = None
    ) -> Response:
        generations: list[Generation] = []
        try:
            for source in sources:
                generations.append(await slot.get().generate(source, body, default_max_tokens, http.state.request_id))
            return await respond(http, generations, writer, body.stream)
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body = await asyncio.to_thread(ChatBody.parse, await read_json(http))
        return await generate(http, [body], body, ChatReply(body, slot.get().model))

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        body = await asyncio.to_thread(CompletionBody.parse, await read_json(http))
        reply = await asyncio.to_thread(CompletionReply, body, slot.get().model)
        return await generate(http, body.sources, body, reply, _COMPLETION_MAX_TOKENS)

    @app.post("/v1/responses")
    async def responses(http: Request) -> Response:
        body = await asyncio.to_thread(ResponsesBody.parse, await read_json(http))
        try:
            chat = await asyncio.to_thread(body.as_chat)
            return await generate(http, [chat], chat, ResponsesReply(body, slot.get().model))
        except InvalidRequestError as error:
            raise in_our_names(error) from None

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Json:
        fields, model = await read_json(http), slot.get().model
        is_chat = isinstance(fields, dict) and fields.get("messages") is not None
        body = await asyncio.to_thread(lambda: TokenizeChat.parse(fields) if is_chat else TokenizeText.parse(fields))
        model.check_name(body.model)
        tokens = await asyncio.to_thread(model.tokenize, body)
        names = model.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_model_len, "token_strs": names}

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Json:
        body, model = DetokenizeBody.parse(await read_json(http)), slot.get().model
        model.check_name(body.model)
        return {"prompt": await asyncio.to_thread(model.detokenize, body.tokens)}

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

    return Guarded(app, guard)  # outermost, so that even a crash has an id
