"""Measuring rounds in steady decoding: from a commit after every request has started, to one before any ends."""

import asyncio
import itertools
import time
from collections import Counter
from typing import Any, NamedTuple

import psutil

from benchmarks.gpu_check.synthetic import Synthetic
from benchmarks.simulated.clients import Fields
from benchmarks.simulated.server import Server
from outrider.errors import OutriderError

Totals = Counter[tuple[str, ...]]
"""The keys are ("server", name), ("coordinator", phase), ("process", role) and ("phase", phase, name)."""

_SETTLING_ROUNDS = 2  # after the last prefill, a drafter still has to catch up
_LEAST_ROUNDS = 12
_TORCH_ROUNDS = 4
_MOST_EMPTY_BATCHES = 3


class Case(NamedTuple):
    drafter: str
    batch: int
    draft_len: int | None  # with None the engine chooses

    def fields(self) -> Fields:
        fixed = {"speculation": {"draft_len": self.draft_len, "draft_width": 1}} if self.draft_len else {}
        return {"temperature": 0, **fixed}

    def __str__(self) -> str:
        drafts = {0: "", None: ", adaptive"}.get(self.draft_len, f", drafts of {self.draft_len}")
        return f"{self.drafter}, batch {self.batch}{drafts}"


class _Window:
    """Opens and closes at commits, so that it holds whole rounds."""

    def __init__(self, server: Server, seconds: float, rounds: int) -> None:
        """It closes once it has both `seconds` and `rounds`, or else when a request is about to end."""
        self._server, self._seconds, self._rounds = server, seconds, rounds
        self.news: set[str] = set()  # from the clients
        self.totals: Totals = Counter()
        self._before: Totals = Counter()
        self._round = -_SETTLING_ROUNDS - 1
        self._is_closed = False

    def after_commit(self) -> None:
        """Reading the counters holds up the server, so the clocks are read last at the start and first at the end."""
        if self._is_closed or "started" not in self.news:
            return
        self._round += 1
        if self._round == 0 and "ending" not in self.news:
            self._before = _counters(self._server)
            self._before.update(_clocks(self._server))
        elif self._before and ("ending" in self.news or self._is_full()):
            self.totals = _clocks(self._server)
            self.totals.update(_counters(self._server))
            self.totals.subtract(self._before)
            self.totals["server", "rounds"], self._is_closed = self._round, True
            self._server.clients.stop()

    def _is_full(self) -> bool:
        return self._round >= self._rounds and time.monotonic() - self._before["server", "seconds"] >= self._seconds


class Harness:
    def __init__(self, server: Server, synthetic: Synthetic) -> None:
        self._server, self._synthetic = server, synthetic
        self._seeds = itertools.count()  # so that no prompt is in the prefix cache
        self._window = _Window(server, 0, 0)
        commits: Any = server.engine.coordinator.metrics._phases["commit"]
        observe = commits.observe

        def observe_and_tell(seconds: float) -> None:
            observe(seconds)
            self._window.after_commit()

        commits.observe = observe_and_tell

    async def measure(self, case: Case, seconds: float) -> dict[tuple[str, ...], float]:
        """Returns the totals for one round, except for ("server", "rounds")."""
        await self._run_for(case, seconds / 3, _LEAST_ROUNDS)  # in which the coordinator learns the costs
        totals = await self._run_for(case, seconds, _LEAST_ROUNDS)
        for worker in self._server.workers:
            worker.count_torch_operations(True)
        counted = await self._run_for(case, 0, _TORCH_ROUNDS)  # apart, because counting slows the host
        for worker in self._server.workers:
            worker.count_torch_operations(False)
        rounds = totals["server", "rounds"]
        figures = {key: total / rounds for key, total in totals.items()}
        figures |= {key: total / counted["server", "rounds"] for key, total in counted.items() if key[-1] == "torch"}
        return figures | {("server", "rounds"): rounds}

    async def _run_for(self, case: Case, seconds: float, rounds: int) -> Totals:
        """Outputs are short, so it can take several batches."""
        totals: Totals = Counter()
        empty_batches = 0
        while totals["server", "seconds"] < seconds or totals["server", "rounds"] < rounds:
            left = seconds - totals["server", "seconds"], rounds - totals["server", "rounds"]
            self._window = _Window(self._server, *left)
            await self._run_batch(case)
            totals.update(self._window.totals)
            empty_batches += not self._window.totals
            if empty_batches == _MOST_EMPTY_BATCHES:
                raise OutriderError(f"{case}: the requests never all decode together, so there is nothing to measure")
        return totals

    async def _run_batch(self, case: Case) -> None:
        synthetic, engine = self._synthetic, self._server.engine
        prompts, outputs = zip(*(synthetic.prompt(next(self._seeds)) for _ in range(case.batch)), strict=True)
        fields = case.fields() | {"max_tokens": synthetic.sizes.output_tokens}
        texts = await self._server.clients.run(prompts, fields, self._window.news.add)
        for text, known in zip(texts, map(synthetic.text, outputs), strict=True):
            if not text or not known.startswith(text):
                raise OutriderError(f"{case}: the output is {text!r}, but the target was built to give {known!r}")
        if any(worker.restarts or worker.state != "ready" for worker in engine.status().workers):
            raise OutriderError(f"{case}: a worker has failed")
        while engine.status().running:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def _clocks(server: Server) -> Totals:
    now = time.monotonic()
    clocks: dict[str, Any] = {"seconds": now, "busy": server.timeline.busy_until(now), "cpu": time.process_time()}
    machine = psutil.cpu_times()
    clocks["machine cpu"] = machine.user + machine.nice + machine.system
    return Counter({("server", name): value for name, value in clocks.items()})


def _counters(server: Server) -> Totals:
    totals: Any = Counter()
    for worker in server.workers:
        counts, totals["process", worker.role] = worker.counts()
        for (phase, name), count in counts.items():
            totals["phase", phase, name] += count
            if name == "emulation":
                totals["process", worker.role] -= count
    for metric in server.engine.coordinator.metrics.registry.collect():
        for sample in metric.samples:
            if sample.name == "outrider:round_phase_seconds_sum":
                totals["coordinator", sample.labels["phase"]] = sample.value
            elif sample.name == "outrider:generation_tokens_total":
                totals["server", "tokens"] = sample.value
    return Counter(totals)
