"""Whose hidden states to fetch from the target for a draft head: only those of requests that are going to draft."""

from collections.abc import Collection, Iterable

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.scheduler import Plan, Work
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.wire.worker_pb2 import Features

# An adaptive length can fall to 0 for a moment, and a head guesses worse after a gap in its context.
_GRACE_ROUNDS = 16


class HiddenStateDemand:
    def __init__(self, pool: DraftPool) -> None:
        self._pool = pool
        self._rounds_left: dict[DecoderState, int] = {}  # for which each request's hidden states are still fetched
        self._stale: set[DecoderState] = set()

    def update(self, plan: Plan, drafting: Collection[DecoderState], adaptive: Collection[DecoderState]) -> None:
        """Fetching stops for a request that is not `drafting`: at once, or after a while if it is `adaptive`."""
        for state in (work.state for work in plan):
            if state in drafting:
                self._rounds_left[state] = _GRACE_ROUNDS
            elif state in self._rounds_left:
                self._rounds_left[state] -= 1
                if state not in adaptive or not self._rounds_left[state]:
                    del self._rounds_left[state]
                    self._pool.drafter_for(state).hidden_states.forget(state)

    def features(self, works: Iterable[Work]) -> dict[Work, Features]:
        """What to ask the target for in one call. The limits on a round's rows also bound the reply."""
        features = self._pool.info.features
        wanted = {}
        for work in works:
            if work.state in self._rounds_left and (work.decodes or not features.newest_only):
                wanted[work] = features
                self._stale.discard(work.state)
            else:
                self._stale.add(work.state)
        return wanted

    def is_stale(self, state: DecoderState) -> bool:
        """Whether the newest position's hidden state was not fetched, so that the head cannot guess in this round."""
        return state in self._stale

    def forget(self, state: DecoderState) -> None:
        self._rounds_left.pop(state, None)
        self._stale.discard(state)
