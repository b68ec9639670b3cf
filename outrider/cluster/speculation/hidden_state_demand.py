"""Whose hidden states to fetch from the target for a draft head: only those of requests that are going to draft."""

from collections.abc import Collection, Iterable

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.scheduler import Plan, Work
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.wire.worker_pb2 import Features

_GRACE_ROUNDS = 16  # an adaptive length can fall to 0 for a moment, and a gap in its context costs a head acceptance


class HiddenStateDemand:
    def __init__(self, pool: DraftPool) -> None:
        self._pool = pool
        self._rounds_left: dict[DecoderState, int] = {}  # for which each is still wanted
        self._stale: set[DecoderState] = set()

    def update(self, plan: Plan, drafting: Collection[DecoderState], adaptive: Collection[DecoderState]) -> None:
        """One that is not `drafting` is dropped at once, or after a while if its length is `adaptive`."""
        for state in (work.state for work in plan):
            if state in drafting:
                self._rounds_left[state] = _GRACE_ROUNDS
            elif state in self._rounds_left:
                self._rounds_left[state] -= 1
                if state not in adaptive or not self._rounds_left[state]:
                    del self._rounds_left[state]
                    self._pool.of(state).hidden_states.forget(state)

    def features(self, works: Iterable[Work]) -> dict[Work, Features]:
        """What to ask for in one call. The prefill chunk, and the batch with its drafts, bound the reply."""
        features, asked = self._pool.info.features, {}
        for work in works:
            if work.state in self._rounds_left and (work.decodes or not features.newest_only):
                asked[work] = features
                self._stale.discard(work.state)
            else:
                self._stale.add(work.state)
        return asked

    def is_stale(self, state: DecoderState) -> bool:
        """Whether the head lacks its newest position, and so could guess nothing for it in this round."""
        return state in self._stale

    def forget(self, state: DecoderState) -> None:
        self._rounds_left.pop(state, None)
        self._stale.discard(state)
