"""One batch of requests through an engine: what it measures, and what must be true of its output."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import jsonschema

from benchmarks.gpu_check.profiles import Findings, PythonProfile
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.synthetic import ACCEPTANCE, SCHEMA, Synthetic
from benchmarks.gpu_check.traffic import Calls, total, usual
from benchmarks.gpu_check.workers import SubprocessWorker
from outrider.api.engine import Engine
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import RawPrompt
from outrider.results import Completion

DRAFT_LEN = 4

_MOST_TRANSFERS = 4  # in a round, unless the drafter has a process of its own
_PROFILED_ROUNDS = 8


@dataclass(frozen=True)
class Case:
    batch: int
    draft_len: int | None  # with None the engine chooses, by its schedule if it has one
    guided: bool = False
    sampled: bool = False
    draft_width: int = 1  # used only with a `draft_len`
    overlap: bool = True

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9} if self.sampled else {"temperature": 0}
        if self.guided:
            options["structured_outputs"] = {"json": SCHEMA}
        if self.draft_len is not None:
            options["speculation"] = {"draft_len": self.draft_len, "draft_width": self.draft_width}
        return options


@dataclass(frozen=True)
class Harness:
    """An engine, and where its results go."""

    engine: Engine
    workers: Sequence[SubprocessWorker]
    synthetic: Synthetic
    results: Results
    on_gpu: bool
    _seeds: Iterator[int] = field(default_factory=itertools.count)  # so that no prompt is in the prefix cache

    def name(self, case: Case) -> str:
        drafts = {0: "no drafts", None: "adaptive drafts"}.get(case.draft_len, f"drafts of {case.draft_len}")
        if (scheduled := self._scheduled(case)) is not None:
            drafts = f"drafts of {scheduled} by the schedule"
        traits = {"guided": case.guided, "top-p": case.sampled, "trees": case.draft_width > 1}
        traits["no overlap"] = not case.overlap
        return ", ".join([f"batch {case.batch}", drafts, *(trait for trait, has_it in traits.items() if has_it)])

    def drop_schedule(self) -> None:
        """From now on the engine chooses lengths itself. Starting another for that would take a minute."""
        object.__setattr__(self.engine.coordinator.drafters.settings, "schedule", None)

    async def measure(self, case: Case) -> None:
        """The figures cover the rounds from the last request's first token until a request ends."""
        before, started = self._restarts(), time.monotonic()
        await self._run(self._prompts(case)[0], case, contextlib.nullcontext(), rounds=2)
        warm_up = time.monotonic() - started

        (prompts, expected), window, calls = self._prompts(case), dict[str, float](), dict[str, Calls]()
        started = time.monotonic()
        completions = await self._run(prompts, case, self._counting(window, calls))
        overall = sum(len(completion.token_ids) for completion in completions) / (time.monotonic() - started)
        self.results.add(
            "case",
            name=self.name(case),
            window=window,
            traffic={role: usual(each)._asdict() for role, each in calls.items()},
            overall=overall,
            warm_up=warm_up,
            acceptance=None if case.draft_len == 0 else ACCEPTANCE,
            peak_gpu_bytes=sum(worker.counters().peak_gpu_bytes for worker in self.workers),
        )
        self._check_output(case, completions, expected)
        self._check_drafts(case, completions, expected, window)
        if self.workers and case.draft_len is not None:
            self._check_graphs(case, calls)
            if not case.guided:
                self._check_waits(case, calls)
        measured = window["rounds"] >= _PROFILED_ROUNDS if self.on_gpu else None
        self.results.check(self.name(case), "the whole batch decodes together", measured, f"{window['rounds']} rounds")
        restarts = self._restarts() - before
        self.results.check(self.name(case), "no worker is reset or restarted", not restarts, f"{restarts} times")

    async def profile(self, case: Case, kind: str) -> None:
        await self._run(self._prompts(case)[0], case, self._profiling(case, kind), _PROFILED_ROUNDS)

    async def compare_with_plain(self, case: Case) -> None:
        """The temperature is high, so that drafts often fail. Log probabilities show changes that tokens hide."""
        prompts, _ = self._prompts(case)
        hot, undrafted = {"temperature": 2, "seed": 1, "logprobs": 2, "ignore_eos": True}, replace(case, draft_len=0)
        plain = await self._run(prompts, undrafted, contextlib.nullcontext(), **hot)
        is_promised = "reference" not in self.engine.status().workers[0].kernels
        for variant in (case, replace(case, batch=1), replace(case, draft_width=3), replace(undrafted, overlap=False)):
            varied = await self._run(prompts[: variant.batch], variant, contextlib.nullcontext(), **hot)
            name, pairs = self.name(variant), list(zip(varied, plain, strict=False))
            if variant.draft_len:
                accepted = sum(completion.speculation.accepted for completion in varied)
                self.results.check(name, "sampled drafts are accepted", accepted > 0, f"{accepted} tokens")
            for part, what in {"token_ids": "tokens", "logprobs": "log probabilities, bit for bit,"}.items():
                differing = sum(getattr(ours, part) != getattr(theirs, part) for ours, theirs in pairs)
                holds = not differing if is_promised else None
                self.results.check(name, f"the {what} are those of plain decoding", holds, f"{differing} differ")

    def _prompts(self, case: Case) -> tuple[list[str], list[list[int]]]:
        """The prompts, and the output that each must give."""
        prompts = [self.synthetic.prompt(next(self._seeds)) for _ in range(case.batch)]
        outputs = [self.synthetic.guided_output if case.guided else output for _, output in prompts]
        return [text for text, _ in prompts], outputs

    async def _run(
        self,
        prompts: Sequence[str],
        case: Case,
        window: AbstractContextManager[object],
        rounds: int | None = None,
        **fields: Any,
    ) -> list[Completion]:
        """`window` is open while all are decoding. With `rounds`, they are cancelled after that many rounds."""
        for replica in self.engine.coordinator.replicas:  # as --no-overlap does, without another start
            replica._overlap = case.overlap
        options = RequestOptions.parse(case.options() | fields | {"max_tokens": self.synthetic.sizes.output_tokens})
        streams: list[list[Any]] = [[] for _ in prompts]
        unstarted, is_over, opened = len(prompts), False, contextlib.ExitStack()

        async def read(prompt: str, stream: list[Any]) -> None:
            nonlocal unstarted, is_over
            generation, is_last = await self.engine.generate(RawPrompt(prompt=prompt), options), False
            try:
                async for response in generation:
                    stream.append(response)
                    if len(stream) == 1:
                        unstarted -= 1
                        if is_last := not unstarted:
                            opened.enter_context(window)
                    if is_last and rounds and len(stream) > rounds:
                        is_over = True
                    if is_over:
                        break
                opened.close()
            finally:
                generation.cancel()

        with opened:
            async with asyncio.TaskGroup() as tasks:
                for prompt, stream in zip(prompts, streams, strict=True):
                    tasks.create_task(read(prompt, stream))
        return [] if rounds else [Completion.collect(stream) for stream in streams]

    @contextlib.contextmanager
    def _counting(self, increase: dict[str, float], calls: dict[str, Calls]) -> Iterator[None]:
        """`calls` gets each worker's steady calls."""
        earlier = [worker.counters().steady_calls for worker in self.workers]
        before = self._counts()
        yield
        increase.update({name: count - before[name] for name, count in self._counts().items()})
        for worker, old in zip(self.workers, earlier, strict=True):
            calls[worker.role] = worker.counters().steady_calls - old

    def _counts(self) -> dict[str, float]:
        counts: dict[str, float] = {}
        metrics, stats = self.engine.coordinator.metrics, self.engine.status().speculation
        for sample in (sample for metric in metrics.registry.collect() for sample in metric.samples):
            if sample.name == "outrider:round_phase_seconds_sum":
                counts[sample.labels["phase"]] = sample.value
            elif sample.name == "outrider:round_phase_seconds_count" and sample.labels["phase"] == "commit":
                counts["rounds"] = sample.value
            elif sample.name == "outrider:generation_tokens_total":
                counts["tokens"] = sample.value
        counts |= {"drafts": stats.rounds, "accepted": stats.accepted}
        return counts | {"seconds": time.monotonic(), "coordinator_cpu": time.process_time()}

    @contextlib.contextmanager
    def _profiling(self, case: Case, kind: str) -> Iterator[None]:
        for worker in self.workers:
            worker.start_profile(kind)
        own, first_round = PythonProfile(), self._counts()["rounds"]
        if kind == "python":  # the coordinator runs nothing else
            own.profiler.enable()
        try:
            yield
        finally:
            own_findings = own.finish()
            profiles = {f"{worker.role} worker": worker.finish_profile() for worker in self.workers}
        if kind == "python":
            self._record_profile(case, kind, "coordinator", own_findings, self._counts()["rounds"] - first_round)
        for process, (findings, calls) in profiles.items():
            self._record_profile(case, kind, process, findings, calls.total())
            if kind == "torch":
                seen, counted = findings.traffic, total(calls)
                holds = seen and seen.waits <= counted.waits and seen.transfers <= counted.transfers
                claim = "CUDA sees no more waits or transfers than were counted"
                self.results.check(f"{self.name(case)}, {process}", claim, holds, f"{seen}, for {counted}")

    def _record_profile(self, case: Case, kind: str, process: str, findings: Findings, rounds: float) -> None:
        name, (tables, seconds, _) = self.name(case), findings
        self.results.add("profile", name=name, process=process, rounds=rounds, tables=tables, device_seconds=seconds)
        empty = [title for title, rows in tables.items() if not rows and (self.on_gpu or title != "device")]
        claim = f"the {kind} profile of the {process} has events"
        self.results.check(name, claim, rounds > 0 and not empty, f"{rounds:.0f} rounds; empty tables: {empty}")

    def _check_output(self, case: Case, completions: Sequence[Completion], expected: Sequence[list[int]]) -> None:
        name = self.name(case)
        wrong = [(c.token_ids, known) for c, known in zip(completions, expected, strict=True) if c.token_ids != known]
        found = "{} differ, such as {} for {}".format(len(wrong), *wrong[0]) if wrong else ""
        self.results.check(name, "the tokens are those that the target was built to give", not wrong, found)
        if case.guided:
            invalid = [text for text in {completion.text for completion in completions} if not _fits_schema(text)]
            self.results.check(name, "the output fits the schema", not invalid, invalid[:1])

    def _check_drafts(
        self, case: Case, completions: Sequence[Completion], expected: Sequence[list[int]], window: dict[str, float]
    ) -> None:
        name, scheduled = self.name(case), self._scheduled(case)
        accepted = sum(completion.speculation.accepted for completion in completions)
        if case.draft_len:  # a grammar's forced tokens and the last draft's end can shift a few
            due = sum(self.synthetic.accepted(output, case.draft_len) for output in expected)
            claim = "drafts are accepted at the synthetic rate"
            self.results.check(name, claim, abs(accepted - due) <= 0.15 * due, f"{accepted} tokens, for {due}")
        elif scheduled:
            self.results.check(name, "drafts are accepted", accepted > 0, f"{accepted} tokens")
        elif scheduled == 0:
            found = "{drafts:.0f} drafts in {rounds:.0f} rounds".format(**window)
            self.results.check(name, "nothing is drafted", window["rounds"] > 0 and not window["drafts"], found)

    def _check_graphs(self, case: Case, calls: Mapping[str, Calls]) -> None:
        """A grammar's drafts take a graph for each step, so a guided case shows only the target's."""
        expected = {"target": (1, "the target's pass is one CUDA graph")}
        if case.draft_len and not case.guided:
            if "draft" in calls:
                expected["draft"] = 1, "a separate drafter's whole draft is one CUDA graph"
            else:
                expected["target"] = 2, "the target's pass and a resident head's whole draft are one CUDA graph each"
        for role, (graphs, claim) in expected.items():
            replays = usual(calls[role]).graph_replays
            has_steps = case.draft_len and case.guided and "draft" not in calls
            holds = replays >= graphs if has_steps else replays == graphs
            self.results.check(self.name(case), claim, holds if self.on_gpu else None, f"{replays} replays in a call")

    def _check_waits(self, case: Case, calls: Mapping[str, Calls]) -> None:
        """Of the worst steady call. A round has one call for each worker."""
        name, roles = self.name(case), list(calls) if case.draft_len else ["target"]
        waits = [max((each.waits for each in calls[role]), default=0) for role in roles]
        found = ", ".join(f"{count} in the {role} worker" for role, count in zip(roles, waits, strict=True))
        if "draft" in roles:
            self.results.check(name, "a round with a separate drafter has two waits", waits == [1, 1], found)
            return
        transfers = max((each.transfers for each in calls["target"]), default=0)
        kind = "with a resident head" if case.draft_len else "without drafts"
        claim = f"a round {kind} has one wait and at most {_MOST_TRANSFERS} transfers"
        holds = waits == [1] and transfers <= _MOST_TRANSFERS
        self.results.check(name, claim, holds, f"waits: {found}; transfers: {transfers}")

    def _scheduled(self, case: Case) -> int | None:
        schedule = self.engine.coordinator.drafters.settings.schedule
        return schedule(case.batch) if schedule and case.draft_len is None else None

    def _restarts(self) -> int:
        return sum(worker.restarts + (worker.state != "ready") for worker in self.engine.status().workers)


def _fits_schema(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True
