"""Whose hidden states a draft head gets from the target: only those of requests that are going to draft."""

from collections.abc import Collection

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.scheduler import Plan
from outrider.wire.worker_pb2 import Features

# An adaptive length can fall to 0 for a moment, and a head guesses worse after a gap in its context.
_GRACE_ROUNDS = 16


class HiddenStateDemand:
    def __init__(self, features: Features) -> None:
        self._newest_only = features.newest_only
        self._rounds_left: dict[DecoderState, int] = {}  # for which each request's hidden states are still wanted
        self._stale: set[DecoderState] = set()

    def __contains__(self, state: object) -> bool:
        return state in self._rounds_left

    def update(
        self, plan: Plan, drafting: Collection[DecoderState], adaptive: Collection[DecoderState]
    ) -> list[DecoderState]:
        """A request that is not `drafting` stops: at once, or after a while if it is `adaptive`. Returns those."""
        stopped = []
        for state in [work.state for work in plan]:
            if state in drafting:
                self._rounds_left[state] = _GRACE_ROUNDS
            elif state in self._rounds_left:
                self._rounds_left[state] -= 1
                if state not in adaptive or not self._rounds_left[state]:
                    del self._rounds_left[state]
                    stopped.append(state)
        return stopped

    def extend(self, state: DecoderState, rounds: int) -> None:
        self._rounds_left[state] = rounds

    def wanted(self, works: Plan) -> list[int]:
        """The indices of those to ask the target for in one call. The limits on a round's rows bound their size."""
        indices = []
        for index, work in enumerate(works):
            if work.state in self._rounds_left and (work.decodes or not self._newest_only):
                indices.append(index)
                self._stale.discard(work.state)
            else:
                self._stale.add(work.state)
        return indices

    def is_stale(self, state: DecoderState) -> bool:
        """Whether the newest position's hidden state was not kept, so that the head cannot guess in this round."""
        return state in self._stale

    def forget(self, state: DecoderState) -> None:
        self._rounds_left.pop(state, None)
        self._stale.discard(state)
