"""A simulated device: an asynchronous queue whose operations take stated times. It knows nothing of Outrider.

The results of an operation are computed at once, on the CPU. That is emulation, which a host with a real device would
not do, so each process keeps a virtual clock that stands still meanwhile. A wait sleeps until the queue ends, and the
virtual clock then catches up with the real one. If the real clock is already past that moment, emulation has delayed
the process, and the delay is counted as overrun.
"""

import fcntl
import mmap
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

Counts = dict[tuple[str, str], float]  # by phase and name

NO_PHASE = "other"

_STATE = struct.Struct("dd")  # when the queue ends, and the seconds of all operations that were ever queued
_SPIN = 200e-6  # a sleep overshoots by up to about this much


class Clock:
    """The monotonic clock is the same for all processes of a host."""

    def now(self) -> float:
        return time.monotonic()

    def cpu(self) -> float:
        return time.thread_time()

    def work(self, seconds: float) -> None:
        """In CPU time, so that a process which is preempted meanwhile still pays in full."""
        done = time.thread_time() + seconds
        while time.thread_time() < done:
            pass

    def sleep_until(self, moment: float) -> None:
        if (seconds := moment - _SPIN - time.monotonic()) > 0:
            time.sleep(seconds)
        while time.monotonic() < moment:
            pass


class Timeline:
    """One device's queue, in a file that the processes which share the device map into memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("a+b")
        self._file.truncate(_STATE.size)
        self._memory = mmap.mmap(self._file.fileno(), _STATE.size)

    def add(self, queued: float, seconds: float, earliest_end: float) -> float:
        """Queues an operation, and returns when it ends."""
        with self._locked():
            end, busy = _STATE.unpack(self._memory)
            end = max(max(end, queued) + seconds, earliest_end)
            _STATE.pack_into(self._memory, 0, end, busy + seconds)
        return float(end)

    def busy_until(self, now: float) -> float:
        """The seconds for which the device has worked. What is still ahead in the queue does not count."""
        with self._locked():
            end, busy = _STATE.unpack(self._memory)
        return float(busy - max(0, end - now))

    def close(self) -> None:
        self._memory.close()
        self._file.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


class _Thread(threading.local):
    phase = NO_PHASE
    phase_started = 0.0  # in the thread's CPU time
    operation_seconds: float | None = None  # of the operation that it is emulating, with those nested in it so far


class Device:
    """One process's stream on a device.

    Besides each kind of launch, it counts the seconds of `device` time, of `cpu` time, of the `emulation` within
    that, and of `overrun`.
    """

    def __init__(
        self, timeline: Timeline, host_costs: Mapping[str, float], scale: float = 1.0, clock: Clock | None = None
    ) -> None:
        """`host_costs` has the seconds of each kind of launch, and of `waits`. `scale` multiplies all stated times."""
        self._timeline, self._host_costs, self._scale, self._clock = timeline, host_costs, scale, clock or Clock()
        self._thread = _Thread()
        self._counts: Counts = defaultdict(float)
        self._lag = 0.0  # how far the virtual clock is behind the real one
        self.queue_end = 0.0  # of this process's operations
        self.queued_seconds = 0.0  # of all of those so far

    @property
    def is_emulating(self) -> bool:
        return self._thread.operation_seconds is not None

    @property
    def is_in_phase(self) -> bool:
        return self._thread.phase != NO_PHASE

    def counts(self) -> Counts:
        return dict(self._counts)

    def count(self, name: str, amount: float = 1) -> None:
        self._counts[self._thread.phase, name] += amount

    def launch(self, kind: str, launches: int = 1) -> None:
        """Counts launches, and makes the host work for their cost. Those inside an operation are part of it."""
        if launches and not self.is_emulating:
            self.count(kind, launches)
            self._clock.work(launches * self._host_costs[kind] * self._scale)

    @contextmanager
    def operation(self, seconds: float = 0.0, kind: str = "", launches: int = 1) -> Iterator[None]:
        """The block emulates an operation, which takes `launches` of a `kind` to queue, or none without a kind.

        It starts after its first launch, and cannot end before its last. A nested operation only adds its time.
        """
        thread, clock = self._thread, self._clock
        if thread.operation_seconds is not None:
            thread.operation_seconds += seconds
            yield
            return
        self.launch(kind, 1 if kind else 0)
        queued = clock.now() - self._lag
        self.launch(kind, launches - 1 if kind else 0)
        started, cpu, thread.operation_seconds = clock.now(), clock.cpu(), seconds
        try:
            yield
        finally:
            seconds, thread.operation_seconds = thread.operation_seconds * self._scale, None
            self.queue_end = self._timeline.add(queued, seconds, earliest_end=started - self._lag)
            self.queued_seconds += seconds
            self.count("device", seconds)
            self.count("emulation", clock.cpu() - cpu)
            self._lag += clock.now() - started

    def wait(self, until: float | None = None) -> None:
        """Waits for all that this process has queued, or as for an event, `until` an earlier `queue_end`."""
        if self.is_emulating:
            raise RuntimeError("an operation on the device cannot wait for the device")
        self.launch("waits")
        clock, cpu = self._clock, self._clock.cpu()
        due = max(self.queue_end if until is None else until, clock.now() - self._lag)
        clock.sleep_until(due)
        self._lag = 0.0
        self.count("overrun", clock.now() - due)
        self.count("emulation", clock.cpu() - cpu)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """What this thread does in the block counts under `name`, and not under the phase around it.

        The outermost phase is a call from another process, so the virtual clock must not be behind when it begins.
        """
        outer = self._thread.phase
        if not self.is_in_phase:
            self.count("overrun", self._lag)
            self._lag = 0.0
        self._enter(name)
        try:
            yield
        finally:
            self._enter(outer)

    def _enter(self, phase: str) -> None:
        thread, cpu = self._thread, self._clock.cpu()
        if self.is_in_phase:
            self.count("cpu", cpu - thread.phase_started)
        thread.phase, thread.phase_started = phase, cpu
