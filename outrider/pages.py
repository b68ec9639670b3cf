"""The arithmetic of KV pages, on which the coordinator and the workers must agree.

A sequence's cache is a list of *entries*. Its page table maps each entry to a *slot* of the pool.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

PAGE_SIZE = 16

T = TypeVar("T")


class Window(NamedTuple):
    """A token sees `size` positions: the sequence's first `sinks`, and the most recent."""

    size: int
    sinks: int

    @property
    def recent(self) -> int:
        return self.size - self.sinks

    def unseen_pages(self, position: int) -> range:
        """The pages that no token from `position` on will read."""
        return range(pages_for(self.sinks), (position + 1 - self.recent) // PAGE_SIZE)

    def most_pages(self, reach: int) -> int:
        """The most pages that a sequence has at once, if a call adds at most `reach` entries to it."""
        return pages_for(self.sinks) + pages_for(self.recent - 1) + pages_for(PAGE_SIZE - 1 + reach)


class CacheGroup(NamedTuple):
    """Layers whose caches are allocated together: by the page for attention, and by the state for recurrent layers."""

    kind: Literal["full", "windowed", "recurrent"]
    size: int = 0  # how many pages or states the worker holds
    window: Window | None = None  # of a windowed group, whose older pages can be freed
    unit_bytes: int = 0  # of one page or state, over all its layers, on each rank
    max_nodes: int = 0  # of a tree on a recurrent group, counting its root
    is_fp8: bool = False  # its keys and values have 8 bits, and not 16


class Private:
    """What models and drafters keep for one sequence outside its pages: an object of each type."""

    def __init__(self) -> None:
        self._kept: dict[type, Any] = {}

    def get(self, kind: type[T], *arguments: object) -> T:
        """Made from the arguments on first use."""
        if kind not in self._kept:
            self._kept[kind] = kind(*arguments)
        kept: T = self._kept[kind]
        return kept


def pages_for(entries: int) -> int:
    return -(-entries // PAGE_SIZE)


def page_start(entry: int) -> int:
    """The first entry of this entry's page."""
    return entry - entry % PAGE_SIZE


def slot_of(pages: Sequence[int], entry: int) -> int:
    return pages[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE
