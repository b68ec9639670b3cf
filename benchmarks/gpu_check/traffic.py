"""What passes between a worker's host and its device in one call."""

from collections import Counter
from typing import NamedTuple


class Traffic(NamedTuple):
    waits: int = 0
    uploads: int = 0
    downloads: int = 0
    graph_replays: int = 0

    @property
    def transfers(self) -> int:
        return self.uploads + self.downloads


Calls = Counter[Traffic]
"""How many calls had each amount of traffic."""


def total(calls: Calls) -> Traffic:
    return Traffic(*map(sum, zip(*calls.elements(), strict=True)))


def usual(calls: Calls) -> Traffic:
    return max(calls, key=calls.__getitem__, default=Traffic())
