"""Proposals that were made while the target verified, for verdicts that it might give. Any may be thrown away."""

from collections.abc import Mapping

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.speculation.draft_settings import MOST_VERDICTS
from outrider.cluster.speculation.shared_drafter import Delivery
from outrider.cluster.trees import depths
from outrider.wire.worker_pb2 import Proposal

_GROWTH, _CUT, _RECOVERY = 0.25, 0.8, 0.02
_TOLERANCE = 0.25  # of the time that drafting in turn takes, which a round may spend waiting for proposals made ahead


class DraftAhead:
    def __init__(self) -> None:
        self._budget = 6.0  # verdicts that the drafter can prepare for while the target verifies once
        self._prepared: dict[DecoderState, tuple[int, Mapping[tuple[int, ...], Proposal]]] = {}

    def verdicts(self, requests: int) -> int:
        """How many to prepare for, for each of so many requests."""
        self._budget = min(self._budget, MOST_VERDICTS * requests)
        if self._budget < requests:
            self._budget += _RECOVERY * requests
            return 0
        return int(self._budget / requests)

    def learn(self, requests: int, waited: float, in_turn: float) -> None:
        """A round spares the drafter's turn only if all its requests hit, so a larger one has less to wait for."""
        if waited <= _TOLERANCE * in_turn / requests:
            self._budget += _GROWTH * requests
        else:
            self._budget *= _CUT if _CUT * self._budget >= requests else 0

    def keep(self, delivery: Delivery) -> None:
        for state, (task, proposal) in delivery.proposals.items():
            self._prepared[state] = task.sequence.end, {tuple(b.tokens): b.proposal for b in proposal.branches}

    def take(self, state: DecoderState, max_len: int) -> Proposal | None:
        """The proposal for the verdict that was in fact committed, if there is one and it fits."""
        length, by_verdict = self._prepared.pop(state, (len(state.tokens), {}))
        proposal = by_verdict.get(tuple(state.tokens[length:]))
        return proposal if proposal and 0 < max(depths(proposal.tree)) <= max_len else None

    def forget(self, state: DecoderState) -> None:
        self._prepared.pop(state, None)
