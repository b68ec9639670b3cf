"""Worker processes whose back end is the simulated one."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu_check.workers import Child, SubprocessWorker, wrap
from benchmarks.simulated.device import Counts, Device, Timeline
from benchmarks.simulated.kernels import SimulatedKernels
from benchmarks.simulated.timings import DRAFT_MODEL, HOST_COSTS, TARGET
from outrider.workers.assembly import WorkerConfig
from outrider.workers.draft import DraftWorker
from outrider.workers.resident import NextDrafts, ResidentHead
from outrider.workers.target import TargetWorker

PHASES = [
    ("verify", TargetWorker, "verify"),
    ("draft", DraftWorker, "propose"),
    ("draft", ResidentHead, "trees"),
    ("draft", NextDrafts, "queue"),
    ("draft", NextDrafts, "collect"),
]
"""The methods that count under each phase. They may call each other. A process's host time does not depend on them."""

_ONLY_ALLOCATE = ("empty", "new_empty", "lift_fresh")


class SimulatedWorker(SubprocessWorker):
    child_module = __name__

    def __init__(self, config: WorkerConfig, timeline: Timeline, scale: float) -> None:
        super().__init__(config, gpu=False)
        self._timeline, self._scale = timeline, scale

    async def fetch(self) -> None:
        await super().fetch()
        await asyncio.to_thread(self._order, "simulate", self._config, self._timeline.path, self._scale)

    def counts(self) -> tuple[Counts, float]:
        """The device's counts, and the CPU time of the whole process."""
        counts, cpu = self._order("counts")
        return counts, cpu

    def count_torch_operations(self, enabled: bool) -> None:
        self._order("count_torch_operations", enabled)


class _TorchCounter(TorchDispatchMode):
    """Counts the eager operations that would launch something on a GPU, which views and allocations do not."""

    def __init__(self, device: Device) -> None:
        TorchDispatchMode.__init__(self)
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (self._device.is_emulating or func.is_view or func.__name__.startswith(_ONLY_ALLOCATE)):
            self._device.count("torch")
        return func(*args, **(kwargs or {}))


class _SimulatedChild(Child):
    _counter: _TorchCounter | None = None

    def simulate(self, config: WorkerConfig, timeline: Path, scale: float) -> None:
        self._device = Device(Timeline(timeline), HOST_COSTS, scale)
        model = TARGET if config.role == "target" else DRAFT_MODEL
        self._process._kernels = SimulatedKernels(self._device, model, config.graphs)
        for phase, owner, method in PHASES:
            wrap(owner, method, partial(self._in_phase, phase))

    def counts(self) -> tuple[Counts, float]:
        return self._device.counts(), time.process_time()

    def count_torch_operations(self, enabled: bool) -> None:
        self._counter = _TorchCounter(self._device) if enabled else None

    def _in_phase(self, phase: str, work: Callable[[], object]) -> object:
        """A dispatch mode belongs to a thread, so each call enters it, but only once."""
        counter = None if self._device.is_in_phase else self._counter
        with self._device.phase(phase), counter or contextlib.nullcontext():
            return work()


if __name__ == "__main__":
    _SimulatedChild(Connection(int(sys.argv[1]))).serve_orders()
