"""Writing JSON in pieces, so that a large reply is never whole in memory, nor written without a pause."""

import itertools
import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_PLACEHOLDER = uuid.uuid4().hex  # no client ever sees it, so no text can contain it


@dataclass(frozen=True)
class LazyList:
    """An array whose items are made as they are written, `batch` at a time. They may contain lazy lists too."""

    items: Iterable[object]
    batch: int = 1


class Encoded:
    """A value that is encoded once, in a thread, and in a way that lets other threads run."""

    def __init__(self, value: object) -> None:
        self.text = "".join(json.JSONEncoder().iterencode(value))

    @staticmethod
    def verbatim(text: str) -> "Encoded":
        """For text that is valid JSON already."""
        encoded = Encoded(None)
        encoded.text = text
        return encoded


def json_pieces(value: object) -> Iterator[str]:
    """Joined, they are what `json.dumps` would give."""
    return _expanded(*_skeleton(value))


def _skeleton(value: object) -> tuple[str, list[LazyList | Encoded]]:
    deferred: list[LazyList | Encoded] = []

    def set_aside(part: LazyList | Encoded) -> str:
        deferred.append(part)
        return _PLACEHOLDER

    return json.dumps(value, default=set_aside), deferred


def _expanded(skeleton: str, deferred: list[LazyList | Encoded]) -> Iterator[str]:
    head, *tails = skeleton.split(f'"{_PLACEHOLDER}"') if deferred else [skeleton]
    yield head
    for part, tail in zip(deferred, tails, strict=True):
        yield from [part.text] if isinstance(part, Encoded) else _array(part)
        yield tail


def _array(lazy: LazyList) -> Iterator[str]:
    items, separator = iter(lazy.items), ""
    yield "["
    while batch := list(itertools.islice(items, lazy.batch)):
        array, deferred = _skeleton(batch)
        yield from _expanded(separator + array[1:-1], deferred)
        separator = ", "
    yield "]"
