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


def json_pieces(value: object) -> Iterator[str]:
    """Joined, they are what `json.dumps` would give."""
    return _expanded(*_skeleton(value))


def _skeleton(value: object) -> tuple[str, list[LazyList]]:
    lists: list[LazyList] = []

    def set_aside(lazy: LazyList) -> str:
        lists.append(lazy)
        return _PLACEHOLDER

    return json.dumps(value, default=set_aside), lists


def _expanded(skeleton: str, lists: list[LazyList]) -> Iterator[str]:
    head, *tails = skeleton.split(f'"{_PLACEHOLDER}"') if lists else [skeleton]
    yield head
    for lazy, tail in zip(lists, tails, strict=True):
        items, separator = iter(lazy.items), ""
        yield "["
        while batch := list(itertools.islice(items, lazy.batch)):
            array, inner = _skeleton(batch)
            yield from _expanded(separator + array[1:-1], inner)
            separator = ", "
        yield "]" + tail
