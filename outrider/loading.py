"""Taking a set of started workers to the point where they serve: fetch, size the KV pools, load."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

from outrider.cluster.link import WorkerHost
from outrider.config import EngineConfig, Role
from outrider.coordination import GPU_PREFILL_CHUNK, Hosts
from outrider.model_setup import ModelSetup
from outrider.wire.transport import Endpoint
from outrider.workers.assembly import WorkerConfig
from outrider.workers.memory import Footprint, pool_pages

Report = Callable[[str], object]

_CPU_KV_TOKENS = 32768  # a CPU is too slow to keep a larger pool busy


class LoadableWorker(WorkerHost, Protocol):
    """One worker's processes, a rank each, which run a `workers.process.WorkerProcess`."""

    role: str

    async def fetch(self) -> None:
        """Wait for the processes, and for their host to have the checkpoint."""

    async def footprints(self) -> Sequence[Footprint]:
        """One for each rank."""

    async def serve(self, pages: int, on_progress: Callable[[float], object]) -> None:
        """Load the model and set `endpoint`. `on_progress` is told the share that has been loaded."""

    async def lodge(self, config: WorkerConfig) -> Endpoint:
        """Serve a draft worker that has no model in the process of rank 0."""


class Lodger:
    """A worker with no model, which is not worth a process and so lives in another's."""

    endpoint: Endpoint

    def __init__(self, host: LoadableWorker, config: WorkerConfig) -> None:
        self._host, self._config = host, config

    async def replace(self) -> None:
        self.endpoint = await self._host.lodge(self._config)


async def load_workers(
    setup: ModelSetup, pools: Mapping[Role, Sequence[LoadableWorker]], report: Report = lambda _: None
) -> Hosts:
    """The result is for `coordinate`. Without a draft method, `pools` needs no drafters."""
    workers = [worker for pool in pools.values() for worker in pool]
    await _together(worker.fetch() for worker in workers)
    pages = await _size_pools(setup, workers)
    await _load(setup.config, pages, report)
    if setup.config.has_drafter:
        return pools
    lodgers = [Lodger(target, setup.worker("draft")) for target in pools["target"]]  # for predictions
    await _together(lodger.replace() for lodger in lodgers)
    return {"target": pools["target"], "draft": lodgers}


async def _size_pools(setup: ModelSetup, workers: list[LoadableWorker]) -> dict[LoadableWorker, int]:
    """In pages. A drafter has as many as its share of the targets have together."""
    config = setup.config
    scale = {"target": 1, "draft": -(-config.data_parallel_size // config.draft_replicas)}
    footprints = [
        replace(footprint, kv_bytes_per_token=footprint.kv_bytes_per_token * scale[worker.role])
        for worker in workers
        for footprint in await worker.footprints()
    ]
    longest = config.window.size + 3 * GPU_PREFILL_CHUNK if config.window else setup.worker("target").max_len
    useful_tokens = min(
        longest * config.max_num_seqs, 2**31 if footprints[0].gpu_bytes else max(longest, _CPU_KV_TOKENS)
    )
    pages = pool_pages(footprints, config.kv_cache_tokens, useful_tokens, config.gpu_memory_utilization)
    return {worker: pages * scale[worker.role] for worker in workers}


async def _load(config: EngineConfig, pages: dict[LoadableWorker, int], report: Report) -> None:
    progress = dict.fromkeys(pages, 0.0)
    style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(desc=f"loading {config.model}", total=1, bar_format=style, disable=None) as bar:

        def advance(worker: LoadableWorker, share: float) -> None:
            progress[worker] = share
            bar.update(min(progress.values()) - bar.n)
            report(f"the model is still loading ({min(progress.values()):.0%})")

        await _together(worker.serve(count, partial(advance, worker)) for worker, count in pages.items())


async def _together(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first to fail ends the others."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
