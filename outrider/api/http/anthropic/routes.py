"""The routes of the Messages API."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from outrider.api.engine import EngineSlot
from outrider.api.http.anthropic.reply import MessagesReply
from outrider.api.http.anthropic.request import CLIENT_FIELD_NAMES, CountBody, MessagesBody
from outrider.api.http.exchange import ParsedRequest, generate
from outrider.api.http.receiving import parsed_body
from outrider.api.schema.base import Json


def messages_routes(slot: EngineSlot) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/messages")
    async def create(http: Request) -> Response:
        def parse(fields: Any) -> ParsedRequest:
            body = MessagesBody.parse(fields)
            chat = body.as_chat()
            return ParsedRequest(
                [chat], chat, partial(MessagesReply, body, slot.get().model), body.max_tokens, CLIENT_FIELD_NAMES
            )

        return await generate(http, slot.get(), parse)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(http: Request) -> Json:
        engine = slot.get()

        def answer(fields: Any) -> Json:
            body = CountBody.parse(fields)
            engine.model.check_name(body.model)
            count = {"input_tokens": len(engine.model.tokenize(body.as_chat()))}
            return count | {"warnings": body.warnings} if body.warnings else count

        async with parsed_body(http, engine, answer) as (reply, _):
            return reply

    return routes
