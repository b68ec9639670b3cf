"""What the drafter reads of the target's verdicts, kept until its next call. None of it is looked into."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.cluster.requests.decoder import DecoderState
from outrider.wire.worker_pb2 import HiddenStates, ProposeTask, Verdict


@dataclass
class _Backlog:
    """One request's hidden states, oldest first, each with its size in bytes."""

    parts: deque[tuple[HiddenStates, int]] = field(default_factory=deque)
    positions: int = 0
    size: int = 0


class HiddenStateBuffer:
    def __init__(self) -> None:
        self._backlogs: dict[DecoderState, _Backlog] = {}
        self._draws: dict[DecoderState, Sequence[int]] = {}

    def keep(self, state: DecoderState, verdict: Verdict, most_positions: int, most_bytes: int) -> None:
        """The oldest hidden states beyond either limit are dropped, and the drafter will do without them."""
        if verdict.scratch_draws:
            self._draws[state] = list(verdict.scratch_draws)
        if verdict.HasField("hidden_states"):
            backlog, states = self._backlogs.setdefault(state, _Backlog()), HiddenStates()
            states.CopyFrom(verdict.hidden_states)  # a view would keep the whole reply alive
            backlog.parts.append((states, size := len(states.data)))
            backlog.positions, backlog.size = backlog.positions + states.positions, backlog.size + size
            while len(backlog.parts) > 1 and (backlog.positions > most_positions or backlog.size > most_bytes):
                states, size = backlog.parts.popleft()
                backlog.positions, backlog.size = backlog.positions - states.positions, backlog.size - size

    def backlog(self, state: DecoderState) -> int:
        """In positions."""
        return self._backlogs[state].positions if state in self._backlogs else 0

    def backlog_bytes(self, state: DecoderState) -> int:
        return self._backlogs[state].size if state in self._backlogs else 0

    def hand_over(self, state: DecoderState, task: ProposeTask) -> None:
        if backlog := self._backlogs.pop(state, None):
            task.hidden_states.extend(states for states, _ in backlog.parts)
        task.scratch_draws.extend(self._draws.pop(state, ()))

    def forget(self, state: DecoderState) -> None:
        self._backlogs.pop(state, None)
        self._draws.pop(state, None)
