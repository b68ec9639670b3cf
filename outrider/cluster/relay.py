"""What the drafter reads of the target's verdicts, kept until its next call. None of it is looked into."""

from collections import defaultdict, deque
from collections.abc import Sequence

from outrider.cluster.decoder import DecoderState
from outrider.wire.worker_pb2 import HiddenStates, ProposeTask, Verdict


class Relay:
    def __init__(self) -> None:
        self._states: defaultdict[DecoderState, deque[HiddenStates]] = defaultdict(deque)
        self._draws: dict[DecoderState, Sequence[int]] = {}

    def keep(self, state: DecoderState, verdict: Verdict, positions: int) -> None:
        """The oldest hidden states beyond so many positions are dropped, and the drafter will do without them."""
        if verdict.scratch_draws:
            self._draws[state] = list(verdict.scratch_draws)
        if verdict.HasField("hidden_states"):
            kept = self._states[state]
            kept.append(HiddenStates())
            kept[-1].CopyFrom(verdict.hidden_states)  # a view would keep the whole reply alive
            while len(kept) > 1 and self.backlog(state) > positions:
                kept.popleft()

    def backlog(self, state: DecoderState) -> int:
        """In positions."""
        return sum(states.positions for states in self._states.get(state, ()))

    def hand_over(self, state: DecoderState, task: ProposeTask) -> None:
        task.hidden_states.extend(self._states.pop(state, ()))
        task.scratch_draws.extend(self._draws.pop(state, ()))

    def forget(self, state: DecoderState) -> None:
        self._states.pop(state, None)
        self._draws.pop(state, None)
