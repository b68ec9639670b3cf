"""The routes that describe the model and run its tokenizer."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from outrider.api.engine import EngineSlot
from outrider.api.http.exchange import json_response
from outrider.api.http.json_writer import LazyList
from outrider.api.http.openai.bodies import DetokenizeBody, TokenizeChat, TokenizeText
from outrider.api.http.protocol import HttpProtocol
from outrider.api.http.receiving import parsed_body
from outrider.api.schema.base import Json

_TOKENS_BATCH = 4096  # token ids that are serialised in one step


def model_routes(slot: EngineSlot) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())

    @routes.post("/tokenize")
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

        async with parsed_body(http, engine, answer) as (reply, _):
            return await json_response(reply, engine.background.pacer())

    @routes.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        engine, model = slot.get(), slot.get().model

        def answer(fields: Any) -> Json:
            body = DetokenizeBody.parse(fields)
            model.check_name(body.model)
            return {"prompt": model.detokenize(body.tokens)}

        async with parsed_body(http, engine, answer) as (reply, _):
            return await json_response(reply, engine.background.pacer())

    @routes.get("/v1/models")
    async def models(http: Request) -> Json:
        protocol: HttpProtocol = http.state.protocol
        return protocol.model_list(protocol.model_card(slot.get().model, started))

    @routes.get("/v1/models/{name:path}")
    async def model_card(http: Request, name: str) -> Json:
        protocol: HttpProtocol = http.state.protocol
        slot.get().model.check_name(name)
        return protocol.model_card(slot.get().model, started)

    return routes
