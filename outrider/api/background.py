"""Keeping the work that grows with a request out of the way of the round loops, and of smaller requests."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from outrider.errors import OverloadedError

P = ParamSpec("P")
T = TypeVar("T")

SWITCH_INTERVAL = 0.0002
"""For `sys.setswitchinterval`. Beside a busy thread, the event loop waits this long after each of its system calls."""

_SMALL_BYTES, _MEDIUM_BYTES = 32 << 10, 512 << 10
_MAX_HELD_BYTES = 512 << 20
_SLICE, _REST = 0.004, 0.001  # seconds


class BackgroundExecutor:
    """A request's `size` is its `BodySize.parsed_bytes`."""

    def __init__(self) -> None:
        # Few threads, because they and the event loop take turns with the interpreter.
        self._small = ThreadPoolExecutor(2, "small-requests")
        self._medium = ThreadPoolExecutor(2, "medium-requests")
        self._large = ThreadPoolExecutor(1, "large-requests")
        self._held_bytes = 0
        self._slices = asyncio.Lock()

    async def run(self, size: int, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """In a thread, behind only those requests that are of a like size."""
        pool = self._small if size <= _SMALL_BYTES else self._medium if size <= _MEDIUM_BYTES else self._large
        return await asyncio.wrap_future(pool.submit(function, *arguments, **keywords))

    @contextmanager
    def track_memory(self) -> Iterator[Callable[[int], None]]:
        """Counts a request's memory while it is read and prepared. Call what this yields with its size so far."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._held_bytes, held = self._held_bytes + size - held, size
            if size > _SMALL_BYTES and self._held_bytes - held > _MAX_HELD_BYTES:
                raise OverloadedError("too many large requests are waiting to be tokenised")

        try:
            yield hold
        finally:
            self._held_bytes -= held

    def pacer(self) -> "Pacer":
        return Pacer(self._slices)


class Pacer:
    """Cuts one job on the event loop into slices. Long jobs take turns, with a rest before each slice."""

    def __init__(self, slices: asyncio.Lock) -> None:
        self._slices = slices
        self._busy_since: float | None = None  # None once the loop has run anything else

    async def step(self) -> None:
        """Call it between the job's small pieces. It waits only if the job has had the loop for a whole slice."""
        if self._busy_since is not None and time.monotonic() - self._busy_since > _SLICE:
            async with self._slices:
                await asyncio.sleep(_REST)
        if self._busy_since is None:
            self._busy_since = time.monotonic()
            asyncio.get_running_loop().call_soon(setattr, self, "_busy_since", None)
