"""How likely a drafted token is to be accepted, estimated from recent rounds."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.cluster.requests.decoder import DecoderState
from outrider.wire.bands import PRIORS
from outrider.wire.trees import Flags, Trees

PRIOR_ACCEPTANCE = 0.6
_EXTERNAL_PRIOR = 0.8  # for a request that brings its own draft


@dataclass
class _Rate:
    """A success rate in which older trials count for less and less."""

    hits: float = 0.0
    trials: float = 0.0

    def add(self, hits: int, trials: int, decay: float) -> None:
        self.hits = self.hits * decay + hits
        self.trials = self.trials * decay + trials

    def estimate(self, prior: float, weight: float) -> float:
        """The prior counts as `weight` trials."""
        return (self.hits + prior * weight) / (self.trials + weight)


class AcceptanceEstimates:
    """There are two kinds. A request's rate says beforehand whether drafting for it pays. The rate of a band of the
    drafter's confidence (`wire/bands.py`) says afterwards what each proposed node is worth."""

    def __init__(self) -> None:
        self.hit_rates = list(PRIORS)  # by band
        self._by_band = [_Rate() for _ in PRIORS]
        self._by_request: defaultdict[DecoderState, _Rate] = defaultdict(_Rate)
        self._overall = _Rate()
        self._prior = PRIOR_ACCEPTANCE  # for each request's rate, from the overall one

    def of(self, state: DecoderState) -> float:
        """The chance that the drafter's first choice after an accepted token is accepted too."""
        prior = _EXTERNAL_PRIOR if state.request.has_external_draft else self._prior
        return self._by_request[state].estimate(prior, weight=8) if state in self._by_request else prior

    def learn(
        self,
        states: Sequence[DecoderState | None],
        proposals: Trees,
        proposed: Container[DecoderState],
        committed: Sequence[Sequence[int]],
    ) -> None:
        """Compare each proposal with the tokens that its round committed. Nodes that were not verified count too.

        Only the `proposed` requests had a drafter's answer.
        """
        counts = self._score(proposals, committed) if proposals.data else ([0] * len(states), [0] * len(states))
        for state, hits, trials in zip(states, *counts, strict=True):
            if state:
                trials = trials or int(state in proposed)  # an empty proposal is a miss, because asking had a cost
                self._by_request[state].add(hits, trials, decay=0.95)  # also without a trial, so that old misses fade
                if trials and not state.request.has_external_draft:
                    self._overall.add(hits, trials, decay=0.97)
        self._prior = self._overall.estimate(PRIOR_ACCEPTANCE, weight=1)

    def forget(self, state: DecoderState) -> None:
        self._by_request.pop(state, None)

    def _score(self, proposals: Trees, committed: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """Update the bands' rates. Returns each tree's hits and trials of first children, as plans assume chains."""
        shape = proposals.shape
        # By tree and depth, the true token: -1 for the root, as in `Trees.tokens`, and -2 where it is not known.
        padding = [-2] * shape.deepest
        by_depth = itertools.chain.from_iterable([-1, *tokens, *padding][: shape.deepest + 1] for tokens in committed)
        true = np.array(list(by_depth))[shape.tree_of * (shape.deepest + 1) + shape.depths]
        is_right = shape.along_paths(np.logical_and, proposals.tokens == true)
        tried = (is_right[shape.above] & (true >= 0) & ~shape.is_scratch).nonzero()[0]
        right, tree_of = is_right[tried], shape.tree_of[tried]

        bands = proposals.nodes[tried - tree_of - 1, 2]
        for band, (hits, trials) in enumerate(zip(*_sums(bands, right, 0), strict=True)):
            if trials:
                self._by_band[band].add(hits, trials, decay=0.98**trials)
                self.hit_rates[band] = self._by_band[band].estimate(PRIORS[band], weight=3)
        if shape.has_branches:
            is_first = shape.is_first_child[tried]
            right, tree_of = right[is_first], tree_of[is_first]
        return _sums(tree_of, right, len(committed))


def _sums(keys: NDArray[Any], right: Flags, least_length: int) -> tuple[list[int], list[int]]:
    """The hits and the trials of each key."""
    trials = np.bincount(keys, minlength=least_length)
    return np.bincount(keys[right], minlength=len(trials)).tolist(), trials.tolist()
