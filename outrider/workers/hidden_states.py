"""The target's hidden states on their way to a draft head in another process, which takes them from the target."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.wire.worker_pb2 import HiddenStates, TakeStatesReply, TakeStatesRequest


class StateRun(NamedTuple):
    """The hidden states of consecutive positions."""

    first_position: int
    states: Tensor  # [positions, layers * hidden]

    @classmethod
    def read(cls, message: HiddenStates) -> "StateRun":
        states = torch.frombuffer(bytearray(message.data), dtype=getattr(torch, message.dtype))
        return cls(message.first_position, states.view(message.positions, -1))

    @property
    def end(self) -> int:
        return self.first_position + self.states.shape[0]


class PackedRun(NamedTuple):
    """The same on the target's host."""

    first_position: int
    positions: int
    data: bytes
    dtype: str

    def message(self) -> HiddenStates:
        return HiddenStates(**self._asdict())


class KeptStates:
    """What a target holds for the heads. They take it from another thread than the one that verifies."""

    def __init__(self) -> None:
        self._runs: dict[int, deque[PackedRun]] = {}  # by sequence, oldest first
        self._lock = threading.Lock()

    def keep(self, sequence: int, run: PackedRun, most_positions: int) -> None:
        """The oldest beyond the limit are dropped, and the head will do without them."""
        with self._lock:
            runs = self._runs.setdefault(sequence, deque())
            runs.append(run)
            while len(runs) > 1 and run.first_position + run.positions - runs[0].first_position > most_positions:
                runs.popleft()

    def forget(self, sequences: Iterable[int] | None = None) -> None:
        """Without an argument, all of them."""
        if self._runs:
            with self._lock:
                for sequence in list(self._runs) if sequences is None else sequences:
                    self._runs.pop(sequence, None)

    def take(self, request: TakeStatesRequest) -> TakeStatesReply:
        taken: list[tuple[int, PackedRun]] = []
        with self._lock:
            for index, (sequence, end) in enumerate(zip(request.ids, request.ends, strict=True)):
                runs = self._runs.get(sequence)
                # A pass that the head has not been told of yet may have ended. It could not use all of that run.
                while runs and runs[0].first_position + runs[0].positions <= end:
                    taken.append((index, runs.popleft()))
        reply = TakeStatesReply(runs=[n for index, run in taken for n in (index, run.first_position, run.positions)])
        if taken:
            reply.states.positions, reply.states.dtype = sum(run.positions for _, run in taken), taken[0][1].dtype
            reply.states.data = b"".join([run.data for _, run in taken])
        return reply


def taken_runs(reply: TakeStatesReply) -> Iterator[tuple[int, StateRun]]:
    """Each with the index of its sequence in the request."""
    if runs := reply.runs[:]:
        parts = StateRun.read(reply.states).states.split_with_sizes(runs[2::3])
        yield from zip(runs[::3], map(StateRun, runs[1::3], parts), strict=True)
