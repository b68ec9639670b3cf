"""How likely a drafted token is to be accepted, estimated from recent rounds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.trees import follow
from outrider.wire.bands import PRIORS
from outrider.wire.worker_pb2 import Proposal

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
        self._overall = _Rate()  # the prior for each request's rate

    def of(self, state: DecoderState) -> float:
        """The chance that the drafter's first choice after an accepted token is accepted too."""
        prior = _EXTERNAL_PRIOR if _has_external_draft(state) else self._overall.estimate(PRIOR_ACCEPTANCE, weight=1)
        return self._by_request.get(state, _Rate()).estimate(prior, weight=8)

    def learn(self, state: DecoderState, proposal: Proposal | None, committed: Sequence[int]) -> None:
        """Compare a proposal with the tokens that its round committed. Nodes that were not verified count too."""
        hits, trials = self._score(proposal, committed) if proposal else (0, 0)
        self._by_request[state].add(hits, trials, decay=0.95)  # also without a trial, so that old misses fade
        if trials and not _has_external_draft(state):
            self._overall.add(hits, trials, decay=0.97)

    def forget(self, state: DecoderState) -> None:
        self._by_request.pop(state, None)

    def _score(self, proposal: Proposal, committed: Sequence[int]) -> tuple[int, int]:
        """Update the bands' rates, and return the hits and trials of first children, since plans assume chains."""
        path = follow(proposal.tree, committed)
        settled = [0, *path][: len(committed)]  # the nodes after which the true token is known
        first_children: dict[int, int] = {}
        for node, (parent, band) in enumerate(zip(proposal.tree.parents, proposal.bands, strict=False), 1):
            if parent in settled:
                self._by_band[band].add(int(node in path), 1, decay=0.98)
                self.hit_rates[band] = self._by_band[band].estimate(PRIORS[band], weight=3)
                first_children.setdefault(parent, node)
        hits = len(set(first_children.values()).intersection(path))
        return hits, max(1, len(first_children))  # an empty proposal is a miss, because asking for it had a cost


def _has_external_draft(state: DecoderState) -> bool:
    return bool(state.request.settings.external_draft.tokens)
