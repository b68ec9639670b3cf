"""One caller's view of the response store."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.api.body_size import TOO_LARGE
from outrider.api.http.errors import NOT_FOUND
from outrider.api.http.json_writer import json_pieces
from outrider.api.http.responses.items import Item, output_item
from outrider.api.http.responses.request import ResponsesBody
from outrider.api.http.responses.store import ResponseStore, StoredResponse
from outrider.api.listening import MAX_REQUEST_BYTES
from outrider.api.schema.base import Json
from outrider.api.schema.prompts import MAX_MESSAGES
from outrider.errors import InvalidRequestError

_WHY_ABSENT = (
    "the server keeps only recent responses, none made with store: false, and none from before it started, "
    "and finds them only with the same API key and cache_salt"
)


@dataclass(frozen=True)
class ResponseHistory:
    store: ResponseStore
    owner: bytes

    @staticmethod
    def of(store: ResponseStore, authorization: str, cache_salt: str | None) -> "ResponseHistory":
        """Callers that send different keys are kept apart, even on a server that has no API key of its own."""
        key = authorization.partition(" ")[2].strip()
        return ResponseHistory(store, hashlib.sha256(json.dumps([key, cache_salt]).encode()).digest())

    def conversation(self, body: ResponsesBody) -> list[Item]:
        """Returns the previous response's input and output, followed by the body's input with references resolved."""
        items: list[Item] = []
        if body.previous_response_id is not None:
            previous = self.get(body.previous_response_id, "previous_response_id", "previous_response_not_found")
            items += [*previous.input, *previous.output]
        for index, given in enumerate(body.input):
            item = given.item()
            if item.type == "item_reference":
                if not (found := self.store.output_item(self.owner, item.id)):
                    raise _not_found_error(f"input.{index}.id", item.id, NOT_FOUND)
                item = found
            items.append(item)
        if len(items) > MAX_MESSAGES or characters(items) > MAX_REQUEST_BYTES:
            limits = f"{MAX_MESSAGES:,} items or {MAX_REQUEST_BYTES:,} characters"
            raise InvalidRequestError(f"input: with what it refers to, it has more than {limits}", "input", TOO_LARGE)
        return items

    def keep(self, items: Sequence[Item], response: Json) -> None:
        output = [*map(output_item, response["output"])]
        self.store.put(self.owner, response["id"], StoredResponse("".join(json_pieces(response)), items, output))

    def get(self, response_id: str, param: str = "response_id", code: str = NOT_FOUND) -> StoredResponse:
        if not (stored := self.store.get(self.owner, response_id)):
            raise _not_found_error(param, response_id, code)
        return stored

    def delete(self, response_id: str) -> None:
        if not self.store.delete(self.owner, response_id):
            raise _not_found_error("response_id", response_id, NOT_FOUND)


def characters(items: Sequence[Item]) -> int:
    return sum(len(text) for item in items for text in item)


def _not_found_error(param: str, wanted: str, code: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: {wanted!r:.100} was not found: {_WHY_ABSENT}", param, code)
