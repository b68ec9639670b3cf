"""The parts of the target's verdicts that a drafter needs, kept until its next call.

Heads need hidden states, and Lookahead needs the draws after its scratch nodes. The coordinator reads neither.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.cluster.requests.decoder import DecoderState
from outrider.wire.worker_pb2 import HiddenStates, ProposeTask, Verdict


@dataclass
class _Backlog:
    """One request's hidden states, oldest first."""

    parts: deque[tuple[HiddenStates, int]] = field(default_factory=deque)  # each with its size in bytes
    positions: int = 0
    size: int = 0

    def append(self, states: HiddenStates) -> None:
        size = len(states.data)  # which copies the bytes, so it is taken only once
        self.parts.append((states, size))
        self.positions += states.positions
        self.size += size

    def drop_oldest(self) -> None:
        states, size = self.parts.popleft()
        self.positions -= states.positions
        self.size -= size


class HiddenStateBuffer:
    def __init__(self) -> None:
        self._backlogs: dict[DecoderState, _Backlog] = {}
        self._scratch_draws: dict[DecoderState, Sequence[int]] = {}

    def keep(self, state: DecoderState, verdict: Verdict, most_positions: int, most_bytes: int) -> None:
        """The oldest hidden states beyond either limit are dropped, and the drafter will do without them."""
        if verdict.scratch_draws:
            self._scratch_draws[state] = list(verdict.scratch_draws)
        if verdict.HasField("hidden_states"):
            states = HiddenStates()
            states.CopyFrom(verdict.hidden_states)  # a reference would keep the whole reply alive
            backlog = self._backlogs.setdefault(state, _Backlog())
            backlog.append(states)
            while len(backlog.parts) > 1 and (backlog.positions > most_positions or backlog.size > most_bytes):
                backlog.drop_oldest()

    def backlog(self, state: DecoderState) -> int:
        """How many positions' hidden states are buffered."""
        return self._backlogs[state].positions if state in self._backlogs else 0

    def backlog_bytes(self, state: DecoderState) -> int:
        return self._backlogs[state].size if state in self._backlogs else 0

    def move_into(self, task: ProposeTask, state: DecoderState) -> None:
        if backlog := self._backlogs.pop(state, None):
            task.hidden_states.extend(states for states, _ in backlog.parts)
        task.scratch_draws.extend(self._scratch_draws.pop(state, ()))

    def forget(self, state: DecoderState) -> None:
        self._backlogs.pop(state, None)
        self._scratch_draws.pop(state, None)
