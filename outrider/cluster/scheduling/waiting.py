"""The sequences that wait for one target, in the order in which it will admit them."""

import heapq
from collections.abc import Iterator

from outrider.cluster.requests.decoder import DecoderState

_Key = tuple[int, int, int]


def _key(state: DecoderState) -> _Key:
    return (*state.group.rank, state.id)


class WaitingQueue:
    """A priority queue. A sequence's place depends only on its request, so it keeps that place when it is preempted
    or moves to another target.

    Removal is lazy: the key stays in the heap until it reaches the top, or until most keys are stale.
    """

    def __init__(self) -> None:
        self._states: dict[_Key, DecoderState] = {}
        self._heap: list[_Key] = []

    def __len__(self) -> int:
        return len(self._states)

    def __contains__(self, state: DecoderState) -> bool:
        return _key(state) in self._states

    def __iter__(self) -> Iterator[DecoderState]:
        """Yield the sequences in order, without sorting them all. The queue must not change meanwhile."""
        heap, previous = self._heap, None
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            key, index = heapq.heappop(frontier)
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))
            if key != previous and key in self._states:  # a sequence that left and came back has its key twice
                yield self._states[key]
            previous = key

    @property
    def first(self) -> DecoderState | None:
        return self._states[self._heap[0]] if self._states else None

    def add(self, state: DecoderState) -> None:
        key = _key(state)
        self._states[key] = state
        heapq.heappush(self._heap, key)

    def discard(self, state: DecoderState) -> None:
        self._states.pop(_key(state), None)
        if len(self._heap) > 2 * len(self._states):
            self._heap = sorted(self._states)
        while self._heap and self._heap[0] not in self._states:
            heapq.heappop(self._heap)

    def clear(self) -> None:
        self._states, self._heap = {}, []
