"""Serialises JSON in pieces, so that a large reply is never whole in memory and never blocks the event loop."""

import itertools
import json
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass

from outrider.api.background import Pacer

CHUNK_CHARACTERS = 256 << 10  # a longer reply is sent in chunks, as the client takes them
_PLACEHOLDER = uuid.uuid4().hex  # no client ever sees it, so no text can contain it


@dataclass(frozen=True)
class LazyList:
    """An array whose items are made as they are written, `batch` at a time. They may contain lazy lists too."""

    items: Iterable[object]
    batch: int = 1


class Encoded:
    """A value that is serialised in advance, in a thread. It uses the pure-Python encoder, which shares the GIL."""

    def __init__(self, value: object) -> None:
        self.text = "".join(json.JSONEncoder().iterencode(value))

    @staticmethod
    def verbatim(text: str) -> "Encoded":
        """Wraps text that is already valid JSON."""
        encoded = Encoded(None)
        encoded.text = text
        return encoded


def json_pieces(value: object) -> Iterator[str]:
    """Yields pieces that add up to what `json.dumps` would return."""
    return _expanded(*_skeleton(value))


async def paced_chunks(pieces: Iterable[str], pacer: Pacer) -> AsyncGenerator[str, None]:
    """Joins pieces into chunks. Only the last chunk is shorter than `CHUNK_CHARACTERS`."""
    chunk, length = [], 0
    for piece in pieces:
        chunk.append(piece)
        if (length := length + len(piece)) >= CHUNK_CHARACTERS:
            yield "".join(chunk)
            chunk, length = [], 0
        await pacer.step()
    yield "".join(chunk)


def _skeleton(value: object) -> tuple[str, list[LazyList | Encoded]]:
    """Returns the value's JSON with a placeholder for each lazy or encoded part, and those parts."""
    deferred: list[LazyList | Encoded] = []

    def set_aside(part: LazyList | Encoded) -> str:
        deferred.append(part)
        return _PLACEHOLDER

    return json.dumps(value, default=set_aside), deferred


def _expanded(skeleton: str, deferred: list[LazyList | Encoded]) -> Iterator[str]:
    head, *tails = skeleton.split(f'"{_PLACEHOLDER}"') if deferred else [skeleton]
    yield head
    for part, tail in zip(deferred, tails, strict=True):
        if isinstance(part, Encoded):
            yield part.text
        else:
            yield from _array(part)
        yield tail


def _array(lazy: LazyList) -> Iterator[str]:
    items, separator = iter(lazy.items), ""
    yield "["
    while batch := list(itertools.islice(items, lazy.batch)):
        array, deferred = _skeleton(batch)
        yield from _expanded(separator + array[1:-1], deferred)
        separator = ", "
    yield "]"
