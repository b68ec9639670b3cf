"""Lookahead: the target refines lanes of guesses in spare rows of its own pass, which fill a pool of n-grams."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence

from outrider.shapes import Lookahead
from outrider.wire import bands
from outrider.wire.worker_pb2 import Tree
from outrider.workers.drafters.interface import Draft, Drafter, DrafterContext


class _Lanes:
    """`levels[j][i]` stands i + j places after the root. Level 0 is a chain from the root, which is its first
    token, and lane i hangs from its token i. Each later level holds what the target drew after the one before."""

    def __init__(self, shape: Lookahead, tokens: Sequence[int]) -> None:
        self._shape = shape
        start = random.Random(0)
        self._levels = [start.choices(tokens, k=shape.window) for _ in range(shape.ngram - 1)]
        # The latest n-grams that follow each token, the oldest first.
        self.pool: defaultdict[int, deque[tuple[int, ...]]] = defaultdict(lambda: deque(maxlen=shape.guesses))

    def tree(self, root: int) -> Tree:
        self._levels[0][0], window = root, self._shape.window
        tokens = [token for level in self._levels for token in level][1:]
        parents = [node - 1 if node < window else node - window for node in range(1, len(tokens) + 1)]
        return Tree(tokens=tokens, parents=parents)

    def advance(self, draws: Sequence[int]) -> None:
        """Add the target's draws as a new level, put each lane's n-gram in the pool, and drop the oldest level."""
        if len(draws) != self._shape.scratch_rows:  # the last round had no room for all the lanes
            return
        self._levels.append(list(draws[-self._shape.window :]))
        for first, *rest in zip(*self._levels, strict=True):
            known = self.pool[first]
            if tuple(rest) in known:
                known.remove(tuple(rest))
            known.append(tuple(rest))
        del self._levels[0]


class LookaheadDrafter(Drafter):
    def __init__(self, shape: Lookahead) -> None:
        self._shape = shape

    @classmethod
    def create(cls, context: DrafterContext) -> "LookaheadDrafter":
        assert context.flags.lanes
        return cls(context.flags.lanes)

    def extend(self, drafts: Sequence[Draft]) -> int:
        for draft in drafts:
            tokens = draft.history.tokens
            lanes = draft.sequence.private.get(_Lanes, self._shape, tokens)
            lanes.advance(draft.task.scratch_draws)
            for age, ngram in enumerate(reversed(lanes.pool.get(tokens[-1], ()))):
                draft.add_chain(draft.root, ((token, bands.POOLED(age)) for token in ngram))
            if draft.task.scratch_depth >= self._shape.depth:
                draft.scratch = lanes.tree(tokens[-1])
        return 0
