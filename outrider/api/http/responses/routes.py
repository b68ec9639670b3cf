"""The routes of the Responses API."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import Field, Strict

from outrider.api.engine import EngineSlot
from outrider.api.http.errors import NOT_FOUND
from outrider.api.http.exchange import ParsedRequest, json_response, renamed_error_fields, respond, start
from outrider.api.http.json_writer import LazyList
from outrider.api.http.receiving import parsed_body
from outrider.api.http.responses.history import ResponseHistory, characters
from outrider.api.http.responses.items import Item
from outrider.api.http.responses.reply import ResponsesReply
from outrider.api.http.responses.request import CLIENT_FIELD_NAMES, ResponsesBody, Translation, translate
from outrider.api.http.responses.store import ResponseStore
from outrider.api.schema.base import Json, Schema, Unsupported, UnsupportedFields
from outrider.errors import InvalidRequestError

_ITEM_BYTES = 512  # the memory of an item as a chat message, apart from its text


class _Lookup(Schema):
    """The query of a call about a stored response."""

    IGNORED = frozenset({"include", "include[]", "include_obfuscation", "starting_after"})
    UNSUPPORTED: ClassVar[UnsupportedFields] = {"stream": Unsupported("a response's events are not kept", ("false",))}

    cache_salt: str | None = None


class _Page(_Lookup):
    after: str | None = None
    limit: Annotated[int, Strict(False)] = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


class _Request(NamedTuple):
    body: ResponsesBody
    history: ResponseHistory
    items: list[Item]


def responses_routes(slot: EngineSlot) -> APIRouter:
    routes, store = APIRouter(), ResponseStore()

    def history_of(http: Request, cache_salt: str | None) -> ResponseHistory:
        return ResponseHistory.of(store, http.headers.get("authorization", ""), cache_salt)

    @asynccontextmanager
    async def translated(http: Request, queues: bool) -> AsyncIterator[tuple[_Request, Translation, int]]:
        """A small body can refer to a long conversation, so its size is known only once it has been parsed."""

        def parse(fields: Any) -> tuple[_Request, int]:
            body = ResponsesBody.parse(fields)
            engine.model.check_name(body.model)
            history = history_of(http, body.cache_salt)
            items = history.conversation(body)
            return _Request(body, history, items), characters(items) + _ITEM_BYTES * len(items)

        engine = slot.get()
        async with parsed_body(http, engine, parse, queues) as ((request, conversation_size), body_size):
            size = max(body_size, conversation_size)
            with engine.background.track_memory() as set_size:
                set_size(size - body_size)
                translation = await engine.background.run(size, translate, request.body, request.items, engine.model)
                yield request, translation, size

    @routes.post("/v1/responses")
    async def create(http: Request) -> Response:
        engine = slot.get()
        async with translated(http, queues=True) as ((body, history, items), translation, size):
            keep = partial(history.keep, items) if body.store else None
            make_writer = partial(ResponsesReply, body, translation, engine.model, keep)
            parsed = ParsedRequest([translation.chat], translation.chat, make_writer, client_names=CLIENT_FIELD_NAMES)
            generations, writer = await start(http, engine, parsed, size)
        return await respond(http, generations, writer, body.stream)

    @routes.post("/v1/responses/input_tokens")
    async def count_tokens(http: Request) -> Json:
        engine = slot.get()
        async with translated(http, queues=False) as (_, translation, size):
            with renamed_error_fields(CLIENT_FIELD_NAMES):
                tokens = await engine.background.run(size, engine.model.tokenize, translation.chat)
        count = {"object": "response.input_tokens", "input_tokens": len(tokens)}
        return count | {"warnings": translation.warnings} if translation.warnings else count

    @routes.post("/v1/responses/compact")
    async def compact() -> None:
        raise InvalidRequestError('compaction is not supported: ask the model for a summary, or use truncation "auto"')

    @routes.post("/v1/responses/{response_id}/cancel")
    async def cancel(response_id: str) -> None:
        raise InvalidRequestError(
            "cancelling is not supported: no response runs in the background; close its connection"
        )

    @routes.get("/v1/responses/{response_id}")
    async def retrieve(http: Request, response_id: str) -> Response:
        query = _Lookup.parse(dict(http.query_params))
        return Response(history_of(http, query.cache_salt).get(response_id).response, media_type="application/json")

    @routes.delete("/v1/responses/{response_id}")
    async def delete(http: Request, response_id: str) -> Json:
        history_of(http, _Lookup.parse(dict(http.query_params)).cache_salt).delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @routes.get("/v1/responses/{response_id}/input_items")
    async def input_items(http: Request, response_id: str) -> Response:
        query = _Page.parse(dict(http.query_params))
        stored = history_of(http, query.cache_salt).get(response_id)
        return await json_response(_page(stored.input, query), slot.get().background.pacer())

    return routes


def _page(items: Sequence[Item], query: _Page) -> Json:
    """Returns one page of items. An item without an id, or with an earlier item's id, gets one from its index."""
    by_id: dict[str, Item] = {}
    for index, item in enumerate(items):
        by_id[item.id if item.id and item.id not in by_id else f"item_{index}"] = item
    ids = list(by_id) if query.order == "asc" else list(reversed(by_id))
    if query.after is not None:
        if query.after not in by_id:
            raise InvalidRequestError("after: the response has no input item with this id", "after", NOT_FOUND)
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return {
        "object": "list",
        "data": LazyList(by_id[item_id]._replace(id=item_id).as_json() for item_id in page),
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(ids) > len(page),
    }
