"""Proposals that a drafter made while the target was verifying, one for each verdict that it thought likely.

The next round uses the one whose verdict came, and the others are thrown away.
"""

from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.speculation.draft_settings import MOST_VERDICTS
from outrider.cluster.speculation.proposal_checks import Branches
from outrider.cluster.speculation.shared_drafter import DraftResult
from outrider.wire.trees import FlatTree, Trees

# The budget of verdicts grows by addition and shrinks by multiplication, as a TCP window does.
_INCREASE = 0.25  # for each request, after a round in which the proposals came in time
_DECREASE = 0.8  # after a round in which they were late
_RECOVERY = 0.02  # for each request, in a round for which the budget is too small to draft ahead at all
_TOLERANCE = 0.25  # of the time that drafting in turn takes, which a round may spend waiting for proposals made ahead


class _Prepared(NamedTuple):
    length: int  # of the sequence, before the verdict
    by_verdict: Branches


class DraftAhead:
    def __init__(self) -> None:
        self._budget = 6.0  # how many verdicts the drafter can prepare for while the target verifies once
        self._prepared: dict[DecoderState, _Prepared] = {}

    def verdicts(self, requests: int) -> int:
        """How many verdicts to prepare for, for each of so many requests."""
        self._budget = min(self._budget, MOST_VERDICTS * requests)
        if self._budget < requests:
            self._budget += _RECOVERY * requests
            return 0
        return int(self._budget / requests)

    def learn(self, requests: int, waited: float, in_turn: float) -> None:
        """A round `waited` so many seconds for proposals, which would have taken `in_turn` if not made ahead.

        The round is spared that call only if every request's verdict was foreseen, so a larger batch may wait less.
        """
        if waited <= _TOLERANCE * in_turn / requests:
            self._budget += _INCREASE * requests
        elif _DECREASE * self._budget >= requests:
            self._budget *= _DECREASE
        else:
            self._budget = 0.0

    def keep(self, result: DraftResult) -> None:
        for state, answer in result.answers.items():
            self._prepared[state] = _Prepared(answer.length, answer.branches)

    def take(self, state: DecoderState, max_len: int) -> FlatTree | None:
        """The proposal for the verdict that was in fact committed, if there is one and it is not too deep."""
        prepared = self._prepared.pop(state, None)
        if prepared is None:
            return None
        proposal = prepared.by_verdict.get(tuple(state.tokens[prepared.length :]))
        return proposal if proposal and 0 < Trees.join([proposal]).shape.deepest <= max_len else None

    def forget(self, state: DecoderState) -> None:
        self._prepared.pop(state, None)
