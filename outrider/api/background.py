"""Runs the work that grows with a request's size so that it delays neither the round loops nor smaller requests."""

import asyncio
import gc
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from outrider.errors import OverloadedError

P = ParamSpec("P")
T = TypeVar("T")

_SWITCH_INTERVAL = 0.0002  # while another thread is busy, the event loop waits this long after each system call
# The first is above what a round of 256 requests holds at once. Full collections come about as often as by default.
_GC_THRESHOLDS = 5000, 1, 5

_SMALL_BYTES, _MEDIUM_BYTES = 32 << 10, 512 << 10
_MAX_HELD_BYTES = 512 << 20
_SLICE, _REST = 0.004, 0.001  # seconds


def tune_interpreter() -> None:
    """For a process that does nothing but serve, once it has started."""
    # Finished requests are reference cycles, which only a full garbage collection frees. Freezing the objects that are
    # loaded by now makes full collections quick and frequent.
    gc.freeze()
    gc.collect()
    gc.set_threshold(*_GC_THRESHOLDS)
    sys.setswitchinterval(_SWITCH_INTERVAL)


class BackgroundExecutor:
    """Thread pools for parsing and tokenising, and a limit on the memory of the requests that wait for them.

    A request's `size` is always its `BodySize.parsed_bytes`.
    """

    def __init__(self) -> None:
        # The pools are small, because their threads compete with the event loop for the GIL.
        self._small = ThreadPoolExecutor(2, "small-requests")
        self._medium = ThreadPoolExecutor(2, "medium-requests")
        self._large = ThreadPoolExecutor(1, "large-requests")
        self._held_bytes = 0
        self._turns = _Turns()

    async def run(self, size: int, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Runs `function` in a thread, where it queues only behind requests of a similar size."""
        if size <= _SMALL_BYTES:
            pool = self._small
        elif size <= _MEDIUM_BYTES:
            pool = self._medium
        else:
            pool = self._large
        return await asyncio.wrap_future(pool.submit(function, *arguments, **keywords))

    @contextmanager
    def track_memory(self) -> Iterator[Callable[[int], None]]:
        """Counts a request's memory while it is read and prepared. Yields a function to call with the size so far."""
        held = 0

        def set_size(size: int) -> None:
            nonlocal held
            self._held_bytes += size - held
            held = size
            if size > _SMALL_BYTES and self._held_bytes - held > _MAX_HELD_BYTES:
                raise OverloadedError("too many large requests are waiting to be tokenised")

        try:
            yield set_size
        finally:
            self._held_bytes -= held

    def pacer(self) -> "Pacer":
        return Pacer(self._turns)


class _Turns:
    """What all pacers share. One callback in an iteration of the event loop tells every job that it has yielded."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()  # held by the long job whose turn is next
        self.busy_since: dict[Pacer, float] = {}  # emptied in the loop's next iteration


class Pacer:
    """Makes one long job on the event loop yield at intervals. Long jobs take turns, and sleep before each slice."""

    def __init__(self, turns: _Turns) -> None:
        self._turns = turns

    async def step(self) -> None:
        """Call this between small pieces of the job. It waits only if the job has held the loop for a whole slice."""
        busy_since = self._turns.busy_since
        if self in busy_since and time.monotonic() - busy_since[self] > _SLICE:
            async with self._turns.lock:
                await asyncio.sleep(_REST)
        if self not in busy_since:
            if not busy_since:
                asyncio.get_running_loop().call_soon(busy_since.clear)
            busy_since[self] = time.monotonic()
