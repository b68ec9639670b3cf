"""A step that runs the whole engine: the coordinator in this process, and each worker in one of its own."""

import argparse
import asyncio
import logging
import time
import traceback
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.cases import DRAFT_LEN, Case, Harness
from benchmarks.gpu_check.profiles import PROFILES
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.synthetic import REAL, TOY, Synthetic
from benchmarks.gpu_check.workers import SubprocessWorker
from outrider.api.engine import Engine
from outrider.cluster.worker_client import Deadlines
from outrider.config import GPU_MAX_NUM_SEQS, EngineConfig
from outrider.errors import OutriderError, first_line
from outrider.startup.model_setup import ModelSetup
from outrider.startup.wiring import Hosts, coordinate
from outrider.startup.worker_loading import load_workers

_CASE_SECONDS = 120
_DEADLINES = Deadlines(ping=60, stall=120)  # starting and stopping a profiler holds up a worker
_FLAGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "model": {},
    "eagle": {"draft_device": "shared"},
    "separate": {},
    "fp8": {"draft_device": "shared", "kv_cache_dtype": "fp8"},
    "deterministic": {"deterministic": True},
}


class EngineStep:
    def __init__(self, name: str, synthetic: Synthetic, results: Results) -> None:
        self._name, self._synthetic, self._results = name, synthetic, results
        self._on_gpu = torch.cuda.is_available()
        self._workers: list[SubprocessWorker] = []

    async def run(self) -> None:
        if self._name == "fp8" and not self._on_gpu:
            self._results.check("start", "the engine serves with an FP8 KV cache", None, "it needs a GPU")
            return
        try:
            setup, hosts = await self._start()
            async with coordinate(setup, hosts, _DEADLINES) as engine:
                self._check_kernels(engine, setup.config)
                self._check_batch(setup.config)
                harness = Harness(engine, self._workers, self._synthetic, self._results, self._on_gpu)
                shorter = {"separate": self._measure_fixed, "fp8": self._measure_fixed, "deterministic": self._compare}
                await shorter.get(self._name, self._measure)(harness)
        finally:
            self._kill_workers()

    async def _measure(self, harness: Harness) -> None:
        """The cheap cases come first, in case the deadline does, and the profilers last, since they leave overhead."""
        batches = _, medium, _ = self._synthetic.sizes.batches
        length = 0 if self._name == "plain" else DRAFT_LEN
        cases = [Case(batch, length, guided=guided) for batch in batches for guided in (False, True)]
        cases += [Case(batch, length, sampled=True) for batch in batches]
        if self._name != "model":  # a separate drafter needs the verdicts, so its rounds never overlap
            cases += [Case(batch, length, overlap=False) for batch in batches]
        if length:
            unfixed = [Case(batch, None) for batch in batches]
            await self._measure_each(harness, unfixed)
            harness.drop_schedule()
            cases += unfixed
        await self._measure_each(harness, sorted(cases, key=lambda case: case.batch))
        guided = Case(medium, length, guided=True)
        await self._profile_each(harness, [*(Case(batch, length) for batch in batches), guided])

    async def _measure_fixed(self, harness: Harness) -> None:
        """For a variant of the `eagle` step, which has the other cases."""
        small, medium, large = (Case(batch, DRAFT_LEN) for batch in self._synthetic.sizes.batches)
        cases = [small, medium, replace(medium, sampled=True), replace(medium, guided=True), large]
        await self._measure_each(harness, cases)
        await self._profile_each(harness, [small, large])

    async def _compare(self, harness: Harness) -> None:
        small, medium, _ = self._synthetic.sizes.batches
        await self._attempt("comparison with plain decoding", harness.compare_with_plain(Case(medium, DRAFT_LEN)))
        await self._measure_each(harness, [Case(small, DRAFT_LEN), Case(medium, DRAFT_LEN)])

    async def _measure_each(self, harness: Harness, cases: Sequence[Case]) -> None:
        for case in cases:
            await self._attempt(harness.name(case), harness.measure(case))

    async def _profile_each(self, harness: Harness, cases: Sequence[Case]) -> None:
        for kind in PROFILES:
            for case in cases:
                await self._attempt(f"{kind} profile of {harness.name(case)}", harness.profile(case, kind))

    async def _attempt(self, name: str, job: Awaitable[None]) -> None:
        print(name)
        try:
            async with asyncio.timeout(_CASE_SECONDS):
                await job
        except Exception as error:
            traceback.print_exc()
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._results.check(name, "runs to its end", False, repr(cause))

    async def _start(self) -> tuple[ModelSetup, Hosts]:
        synthetic, started = self._synthetic, time.monotonic()
        target, draft = synthetic.target(), None
        if self._name != "plain":
            draft = synthetic.draft_model() if self._name in ("model", "deterministic") else synthetic.eagle_head()
        self._note("writing the checkpoints", started)
        small, medium, large = synthetic.sizes.batches
        has_schedule = self._name in ("model", "eagle")
        config = EngineConfig(
            model=target,
            draft=draft,
            draft_len_schedule=f"{small}:{DRAFT_LEN},{medium}:{DRAFT_LEN // 2}" if has_schedule else None,
            draft_ahead=False,  # as on one GPU, whatever cores a toy run has
            threads=None if self._on_gpu else 1,
            **_FLAGS[self._name],
        ).placed(self._on_gpu)
        if synthetic.sizes is TOY:
            config = replace(config, max_num_seqs=large)
        try:
            return await self._load(config)
        except OutriderError as error:  # there is still much to learn if only the graphs are at fault
            self._results.check("start", "the workers start", False, first_line(error))
            self._kill_workers()
            print("trying again with --enforce-eager")
            return await self._load(replace(config, enforce_eager=True))

    async def _load(self, config: EngineConfig) -> tuple[ModelSetup, Hosts]:
        started, setup = time.monotonic(), ModelSetup.open(config)
        roles = [role for role, count in setup.replica_counts.items() if count]
        pools = {role: [SubprocessWorker(setup.worker(role), self._on_gpu)] for role in roles}
        self._workers = [worker for [worker] in pools.values()]
        setup, hosts = await load_workers(setup, pools)
        self._note("starting the workers" + (" with --enforce-eager" if config.enforce_eager else ""), started)
        return setup, hosts

    def _check_kernels(self, engine: Engine, config: EngineConfig) -> None:
        for worker in engine.status().workers:
            is_deterministic = config.deterministic and worker.role == "target"
            best = "triton-deterministic+graphs" if is_deterministic else "triton+graphs"
            holds = worker.kernels == best if self._on_gpu else None
            self._results.check(f"{worker.role} worker", f"it runs on {best}", holds, worker.kernels)
            text = f"the {worker.role} worker runs on {worker.kernels}, with KV for {worker.kv_tokens} tokens"
            self._results.add("note", text=text)

    def _check_batch(self, config: EngineConfig) -> None:
        """A default that does not fit in memory is lowered."""
        holds = config.max_num_seqs == GPU_MAX_NUM_SEQS if self._synthetic.sizes is REAL else None
        self._results.check("start", f"--max-num-seqs is {GPU_MAX_NUM_SEQS} by default", holds, config.max_num_seqs)

    def _note(self, what: str, started: float) -> None:
        print(text := f"{what} took {time.monotonic() - started:.1f} s")
        self._results.add("note", text=text)

    def _kill_workers(self) -> None:
        for worker in self._workers:
            worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=list(_FLAGS))
    parser.add_argument("results", type=Path, help="the file to append to")
    parser.add_argument("checkpoints", type=Path, help="the folder to write them to, or to find them in")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    sizes, results = TOY if args.toy else REAL, Results(args.results)
    results.add(
        "note", text=f"requests have {sizes.prompt_tokens} tokens of prompt and {sizes.output_tokens} of output"
    )
    asyncio.run(EngineStep(args.step, Synthetic(sizes, args.checkpoints), results).run())


if __name__ == "__main__":
    main()
