"""Taking a set of started workers to the point where they serve: fetch, size the caches, load."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from outrider.cluster.worker_client import WorkerHost
from outrider.config import EngineConfig, Role
from outrider.startup.cache_sizes import fit_batch
from outrider.startup.model_setup import ModelSetup
from outrider.startup.wiring import Hosts
from outrider.wire.transport import Endpoint
from outrider.workers.assembly import CacheSizes, WorkerConfig
from outrider.workers.runtime.memory import Footprint

T = TypeVar("T")
Report = Callable[[str], object]

_ALL_LAYERS = 0.98  # of a checkpoint's tensors: a few, such as the output head, may be read later or never


class LoadableWorker(WorkerHost, Protocol):
    """One worker's processes, one for each rank. Each runs a `WorkerProcess`."""

    role: str

    async def fetch(self) -> None:
        """Wait for the processes, and for their host to have the checkpoint."""

    async def footprints(self) -> Sequence[Footprint]:
        """Measure the memory that each rank has and needs."""

    async def serve(self, sizes: CacheSizes, on_progress: Callable[[float], object]) -> None:
        """Load the model and set `endpoint`. `on_progress` is told the share that has been loaded."""

    async def serve_colocated(self, config: WorkerConfig) -> Endpoint:
        """Serve a draft worker that has no model in the process of rank 0."""


class ColocatedDrafter:
    """A draft worker without a model. It needs no process of its own, so it runs in a target's."""

    endpoint: Endpoint

    def __init__(self, host: LoadableWorker, config: WorkerConfig) -> None:
        self._host, self._config = host, config

    async def replace(self) -> None:
        self.endpoint = await self._host.serve_colocated(self._config)


async def load_workers(
    setup: ModelSetup, pools: Mapping[Role, Sequence[LoadableWorker]], report: Report = lambda _: None
) -> tuple[ModelSetup, Hosts]:
    """Returns what to pass to `coordinate`. If `pools` has no drafters, each target gets a colocated one."""
    workers = [worker for pool in pools.values() for worker in pool]
    report("starting the worker processes" + (", which download their models" if setup.config.ray_address else ""))
    await _together(worker.fetch() for worker in workers)
    report("measuring free memory, and compiling the first kernels of any GPU")
    footprints = dict(zip(workers, await _together(worker.footprints() for worker in workers), strict=True))
    on_gpu = any(rank.gpu_bytes for ranks in footprints.values() for rank in ranks)
    by_role = {role: [rank for worker in pool for rank in footprints[worker]] for role, pool in pools.items()}
    setup, sizes = fit_batch(setup, by_role)
    await _load(setup.config, {worker: sizes[role] for role in pools for worker in pools[role]}, on_gpu, report)
    if pools.get("draft") or setup.has_resident_head:
        return setup, {"draft": [], **pools}
    drafters = [ColocatedDrafter(target, setup.worker("draft")) for target in pools["target"]]
    await _together(drafter.replace() for drafter in drafters)
    return setup, {"target": pools["target"], "draft": drafters}


async def _load(config: EngineConfig, sizes: Mapping[LoadableWorker, CacheSizes], on_gpu: bool, report: Report) -> None:
    progress = dict.fromkeys(sizes, 0.0)
    report(_loading_phase(config, on_gpu, 0))
    style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(desc=f"loading {config.model}", total=1, bar_format=style, disable=None) as bar:

        def advance(worker: LoadableWorker, share: float) -> None:
            progress[worker] = share
            bar.update(min(progress.values()) - bar.n)
            report(_loading_phase(config, on_gpu, min(progress.values())))

        await _together(worker.serve(sizes[worker], partial(advance, worker)) for worker in sizes)


def _loading_phase(config: EngineConfig, on_gpu: bool, share: float) -> str:
    """A GPU compiles each layer's kernels as it loads the layer, and captures its graphs after the last."""
    if not on_gpu:
        return f"loading the weights ({share:.0%})"
    if share < _ALL_LAYERS or config.enforce_eager:
        return f"loading the weights and compiling GPU kernels ({share:.0%})"
    return "capturing CUDA graphs, and compiling their kernels"


async def _together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the jobs concurrently. The first to fail cancels the others, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as tasks:
            started = [tasks.create_task(job) for job in jobs]
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return [task.result() for task in started]
