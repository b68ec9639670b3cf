"""What one worker holds of one sequence, and the rewind that brings it up to date."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.cluster.scheduling.digests import PageDigests
from outrider.cluster.scheduling.page_table import PageTable
from outrider.cluster.scheduling.state_slot import StateSlot
from outrider.wire.trees import NODE_BYTES, FlatTree

_NO_TREE = FlatTree()


class Rewind(NamedTuple):
    """As on the wire."""

    keep: int
    path: Sequence[int]


@dataclass(slots=True)
class Held:
    digests: PageDigests
    tables: list[PageTable]
    slot: StateSlot | None
    # The lengths, in order, from which later requests are likely to go on. Their windows and states are worth caching.
    resume_points: list[int]
    computed: int  # how many entries hold committed tokens, in their places
    first_entries: int = 0  # how many it was admitted with
    tokens_sent: int = 0
    next_full: int = 0  # the length at which it next has a page to offer to the prefix cache
    has_been_updated: bool = False  # a fork has tokens before that, but still has its parent's page tables
    fallback: int | None = None  # the only length to which a cache that cannot be cut back can return
    follows_verdict: bool = False  # the worker is a target, and can go on from its last verdict unaided
    _nodes: int = 0  # in the entries after the computed ones
    _tree: FlatTree = _NO_TREE  # of those nodes, on a drafter
    _accepted: Sequence[int] = ()  # among them, on a target
    _rewound: tuple[int, Rewind] | None = None  # the last rewind, and the number of tokens that it was worked out for

    def store(self, computed: int, tree: FlatTree = _NO_TREE) -> None:
        self.computed, self._tree, self._nodes = computed, tree, len(tree.nodes) // NODE_BYTES
        self._accepted, self._rewound, self.follows_verdict = (), None, False

    def accept(self, computed: int, path: Sequence[int], nodes: int) -> None:
        self.computed, self._accepted, self._nodes, self._rewound = computed, path, nodes, None
        if computed > self.tokens_sent:  # a step appends the last verdict's tokens by itself
            self.tokens_sent = computed

    def rewind(self, tokens: list[int]) -> Rewind:
        if not self._nodes:
            return Rewind(self.computed, ())
        if not self._rewound or self._rewound[0] != len(tokens):
            self._rewound = len(tokens), self._rewind(tokens)
        return self._rewound[1]

    def _rewind(self, tokens: list[int]) -> Rewind:
        """Keep the nodes that have since been committed, except for the last token, which is the next root."""
        since = tokens[self.computed : min(len(tokens) - 1, self.computed + self._nodes)]
        path = self._tree.follow(since) if self._tree.nodes else self._accepted[: len(since)]
        if self.fallback is not None and len(path) < self._nodes:
            return Rewind(self.fallback, ())
        if not path or path[-1] == len(path):
            return Rewind(self.computed + len(path), ())
        in_place = sum(map(int.__eq__, path, range(1, len(path) + 1)))
        return Rewind(self.computed + in_place, [self.computed + node - 1 for node in path[in_place:]])
