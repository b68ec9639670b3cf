"""Recent responses, in memory, for `previous_response_id` and `item_reference`."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from outrider.api.http.responses.items import Item

MAX_RESPONSES = 16384
MAX_BYTES = 256 << 20

_ENTRY_BYTES = 200  # roughly the memory of one dictionary entry, with its key
_ITEM_BYTES = 600  # the memory of an item, apart from its text
_POINTER_BYTES = 8


class StoredResponse(NamedTuple):
    response: str  # as JSON
    input: Sequence[Item]  # the whole conversation, so that it survives the eviction of earlier responses
    output: Sequence[Item]


class ResponseStore:
    """A thread-safe store that evicts the least recently used responses. Each `owner` sees only its own.

    Every turn of a conversation includes all earlier turns, so equal items are stored and counted only once.
    """

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self.bytes = 0
        self._max_responses, self._max_bytes = max_responses, max_bytes
        # `put` enforces the limits, because responses share items and so have no size of their own.
        self._responses: LRUCache[tuple[bytes, str], StoredResponse] = LRUCache(maxsize=math.inf)
        # By owner and item id: the response's id, and the item.
        self._outputs: dict[tuple[bytes, str], tuple[str, Item]] = {}
        self._shared: dict[Item, Item] = {}
        self._references: Counter[Item] = Counter()
        self._lock = threading.Lock()

    def put(self, owner: bytes, response_id: str, stored: StoredResponse) -> None:
        with self._lock:
            stored = StoredResponse(
                stored.response, tuple(map(self._hold, stored.input)), tuple(map(self._hold, stored.output))
            )
            self._responses[owner, response_id] = stored
            self._outputs |= {(owner, item.id): (response_id, item) for item in stored.output}
            self.bytes += _own_bytes(stored)
            while len(self._responses) > self._max_responses or self.bytes > self._max_bytes:
                (evicted_owner, _), evicted = self._responses.popitem()
                self._release(evicted_owner, evicted)

    def get(self, owner: bytes, response_id: str) -> StoredResponse | None:
        with self._lock:
            return self._responses.get((owner, response_id))

    def output_item(self, owner: bytes, item_id: str) -> Item | None:
        with self._lock:
            if not (found := self._outputs.get((owner, item_id))):
                return None
            response_id, item = found
            self._responses.get((owner, response_id))  # marks the response as recently used
            return item

    def delete(self, owner: bytes, response_id: str) -> bool:
        """Returns whether the response was in the store."""
        with self._lock:
            if found := (owner, response_id) in self._responses:
                self._release(owner, self._responses.pop((owner, response_id)))
            return found

    def _hold(self, item: Item) -> Item:
        if item not in self._shared:
            self._shared[item] = item
            self.bytes += _item_bytes(item)
        self._references[item] += 1
        return self._shared[item]

    def _release(self, owner: bytes, stored: StoredResponse) -> None:
        self.bytes -= _own_bytes(stored)
        for item in stored.output:
            del self._outputs[owner, item.id]
        for item in (*stored.input, *stored.output):
            self._references[item] -= 1
            if not self._references[item]:
                del self._references[item], self._shared[item]
                self.bytes -= _item_bytes(item)


def _own_bytes(stored: StoredResponse) -> int:
    return len(stored.response) + _POINTER_BYTES * len(stored.input) + _ENTRY_BYTES * (2 + len(stored.output))


def _item_bytes(item: Item) -> int:
    """A string that is not ASCII may take four bytes a character."""
    return _ITEM_BYTES + sum(len(text) * (1 if text.isascii() else 4) for text in item)
