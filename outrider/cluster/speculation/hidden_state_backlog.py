"""How many hidden states the targets are keeping for one draft head. The head takes them itself, in its next call."""

from collections.abc import Iterable
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.wire.transport import Endpoint
from outrider.wire.worker_pb2 import StateSource


class _Kept(NamedTuple):
    positions: int
    target: Endpoint


class HiddenStateBacklog:
    def __init__(self, most_positions: int) -> None:
        """A target drops a request's oldest hidden states beyond `most_positions`."""
        self._most_positions = most_positions
        self._kept: dict[DecoderState, _Kept] = {}

    def add(self, state: DecoderState, positions: int, target: Endpoint) -> None:
        self._kept[state] = _Kept(min(self.positions(state) + positions, self._most_positions), target)

    def positions(self, state: DecoderState) -> int:
        return self._kept[state].positions if state in self._kept else 0

    def take(self, states: Iterable[DecoderState]) -> list[StateSource]:
        """Where the head finds those of a call's sequences."""
        by_address: dict[str, tuple[Endpoint, list[int]]] = {}
        for index, state in enumerate(states if self._kept else ()):
            if kept := self._kept.pop(state, None):
                by_address.setdefault(kept.target.address, (kept.target, []))[1].append(index)
        return [
            StateSource(address=target.address, certificate=target.certificate, sequences=indices)
            for target, indices in by_address.values()
        ]

    def forget(self, state: DecoderState) -> None:
        self._kept.pop(state, None)
