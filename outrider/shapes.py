"""The shapes that flags give to drafts: a schedule of lengths, Lookahead's lanes, Medusa's tree."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LONGEST_DRAFT = 64
WIDEST_DRAFT = 64
MOST_DRAFT_NODES = 256
ADAPTIVE_WIDTH = 4  # of a draft whose length is adaptive, unless a setting says otherwise

Choices = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Schedule:
    """(inclusive batch size, draft length) pairs, ascending. Past the last one the length is 0."""

    steps: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        try:
            steps = sorted((int(size), int(length)) for size, length in (step.split(":") for step in text.split(",")))
        except ValueError:
            raise ValueError(f"{text!r} is not a list of BATCH:LENGTH, such as 4:4,8:2,32:1") from None
        if (
            steps[0][0] < 1
            or not all(0 <= length <= LONGEST_DRAFT for _, length in steps)
            or len(dict(steps)) < len(steps)
        ):
            raise ValueError(f"{text!r} needs distinct batch sizes of 1 or more, and lengths from 0 to {LONGEST_DRAFT}")
        return cls(tuple(steps))

    def __call__(self, batch_size: int) -> int:
        return next((length for size, length in self.steps if batch_size <= size), 0)


class Lookahead(NamedTuple):
    window: int  # W: lanes
    ngram: int  # N
    guesses: int  # G: n-grams verified in a round

    @classmethod
    def parse(cls, text: str) -> "Lookahead":
        try:
            shape = cls(*map(int, text.split(",")))
        except (ValueError, TypeError):
            raise ValueError(f"{text!r} is not W,N,G, such as 4,3,4") from None
        if min(shape) < 1 or shape.ngram < 3:
            raise ValueError(f"{text!r} needs W and G of 1 or more, and N of 3 or more")
        if (shape.window + shape.guesses) * (shape.ngram - 1) > MOST_DRAFT_NODES or shape.depth > LONGEST_DRAFT:
            raise ValueError(f"{text!r} is over {MOST_DRAFT_NODES} rows a round, or {LONGEST_DRAFT} deep")
        return shape

    @property
    def scratch_rows(self) -> int:
        """The rows that the lanes add to a pass. Their first token is the root, which has a row anyway."""
        return self.window * (self.ngram - 1) - 1

    @property
    def depth(self) -> int:
        """How far the lanes reach past the root."""
        return self.window + self.ngram - 3


def parse_choices(given: str | Sequence[Sequence[int]]) -> Choices:
    """A Medusa tree, as the paths of ranks to its nodes. A path's prefixes are nodes too, listed or not."""
    try:
        paths = [tuple(path) for path in (json.loads(given) if isinstance(given, str) else given)]
    except (ValueError, TypeError):
        paths = []
    if not paths or not all(path and all(type(r) is int and 0 <= r < WIDEST_DRAFT for r in path) for path in paths):
        raise ValueError(f"must be lists of ranks below {WIDEST_DRAFT}, such as [[0], [0, 1], [1]]")
    choices = {path[:end] for path in paths for end in range(1, len(path) + 1)}
    if len(choices) > MOST_DRAFT_NODES:
        raise ValueError(f"has more than {MOST_DRAFT_NODES} nodes")
    return tuple(sorted(choices))
