"""Profiles of a stretch of rounds, as tables for the report."""

import cProfile
import math
import pstats
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch.profiler import ProfilerActivity

from benchmarks.gpu_check.traffic import Traffic

Row = tuple[str, int, float, float]  # a name, its calls, its own seconds, and its seconds with what it calls
Tables = dict[str, list[Row]]

_ROWS = 20


class Findings(NamedTuple):
    tables: Tables
    device_seconds: float = 0  # in which a kernel or a copy ran
    traffic: Traffic | None = None  # as CUDA saw it, if the profile looked


class Profile(Protocol):
    """It starts when it is made. All of it happens on one thread, which is all that the profilers see."""

    def run(self, work: Callable[[], object]) -> object: ...

    def finish(self) -> Findings: ...


class PythonProfile:
    """Time by Python function. It slows Python down, so its times are for comparing with each other."""

    def __init__(self) -> None:
        self.profiler = cProfile.Profile()

    def run(self, work: Callable[[], object]) -> object:
        return self.profiler.runcall(work)

    def finish(self) -> Findings:
        self.profiler.disable()
        stats: Any = pstats.Stats(self.profiler) if self.profiler.getstats() else pstats.Stats()
        rows = [
            (f"{'/'.join(Path(file).parts[-2:])}:{line} {name}" if line else name, calls, own, total)
            for (file, line, name), (_, calls, own, total, _) in stats.stats.items()
        ]
        return Findings({"host, Python functions": _largest(rows)})


class TorchProfile:
    """The kernels and copies on the GPU, and the operators and CUDA calls that start them."""

    def __init__(self) -> None:
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if torch.cuda.is_available() else [])]
        self._profiler = torch.profiler.profile(activities=activities, acc_events=True)
        self._profiler.start()

    def run(self, work: Callable[[], object]) -> object:
        return work()

    def finish(self) -> Findings:
        self._profiler.stop()
        host, device = [], []
        for event in self._profiler.key_averages():  # in microseconds
            if event.device_type.name == "CPU":
                host.append((event.key, event.count, event.self_cpu_time_total / 1e6, event.cpu_time_total / 1e6))
            else:
                device.append((event.key, event.count, event.device_time_total / 1e6, event.device_time_total / 1e6))
        tables = {"device": _largest(device), "host, torch operators and CUDA calls": _largest(host)}
        if not device:
            return Findings(tables)
        ranges = [event.time_range for event in self._profiler.events() or () if event.device_type.name != "CPU"]
        seconds = covered((each.start / 1e6, each.end / 1e6) for each in ranges)
        return Findings(tables, seconds, traffic_in([*host, *device]))


PROFILES: dict[str, Callable[[], Profile]] = {"python": PythonProfile, "torch": TorchProfile}


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Kernels of one graph can run side by side."""
    length, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        length += max(0, end - max(start, reached))
        reached = max(reached, end)
    return length


def traffic_in(rows: Sequence[Row]) -> Traffic:
    """Reading a tensor shows as a wait for the stream. Only the profiler itself waits for the whole device."""
    prefixes = ("cudaStreamSynchronize", "cudaEventSynchronize"), "Memcpy HtoD", "Memcpy DtoH", "cudaGraphLaunch"
    return Traffic(*(sum(calls for name, calls, _, _ in rows if name.startswith(each)) for each in prefixes))


def _largest(rows: Iterable[Row]) -> list[Row]:
    """The rows, preceded by one that has their sum."""
    ordered = sorted(rows, key=lambda row: -row[2])
    seconds = sum(row[2] for row in ordered)
    return [("all", sum(row[1] for row in ordered), seconds, seconds), *ordered[:_ROWS]] if ordered else []
