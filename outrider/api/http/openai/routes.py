"""The routes of OpenAI's chat completions and completions."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from outrider.api.engine import EngineSlot
from outrider.api.http.exchange import ParsedRequest, generate
from outrider.api.http.openai.bodies import ChatBody, CompletionBody
from outrider.api.http.openai.replies import ChatReply, CompletionReply

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default


def openai_routes(slot: EngineSlot) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        def parse(fields: Any) -> ParsedRequest:
            body = ChatBody.parse(fields)
            return ParsedRequest([body], body, partial(ChatReply, body, slot.get().model))

        return await generate(http, slot.get(), parse)

    @routes.post("/v1/completions")
    async def completions(http: Request) -> Response:
        def parse(fields: Any) -> ParsedRequest:
            body = CompletionBody.parse(fields)
            return ParsedRequest(
                body.sources, body, partial(CompletionReply, body, slot.get().model), _COMPLETION_MAX_TOKENS
            )

        return await generate(http, slot.get(), parse)

    return routes
