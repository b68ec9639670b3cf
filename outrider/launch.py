"""Starting an engine: its checkpoints, Ray, the workers in their seats, and the coordinator between them."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from tqdm import tqdm

from outrider.api.engine import Engine
from outrider.cluster.link import Deadlines
from outrider.cluster.placement.joined_ray import joined_ray
from outrider.cluster.placement.private_ray import private_ray
from outrider.config import EngineConfig
from outrider.coordination import GPU_PREFILL_CHUNK, Hosts, coordinate
from outrider.model_setup import ModelSetup
from outrider.wire.transport import Access
from outrider.workers.memory import pool_pages
from outrider.workers.process import WorkerProcess

if TYPE_CHECKING:
    from outrider.cluster.placement.actors import WorkerActors

T = TypeVar("T")
Report = Callable[[str], object]

_CPU_KV_TOKENS = 32768  # a CPU is too slow to keep a larger pool busy


@contextlib.asynccontextmanager
async def launch(config: EngineConfig, report: Report = lambda _: None) -> AsyncIterator[Engine]:
    """`report` is told what the start is waiting for."""
    setup = await _in_background(lambda: ModelSetup.open(config))
    deadlines = Deadlines(ping=config.worker_timeout, stall=3 * config.worker_timeout)
    async with (
        joined_ray(config.ray_address) if config.ray_address else private_ray(),
        coordinate(setup, await _start_workers(setup, report), deadlines) as engine,
    ):
        yield engine


async def _start_workers(setup: ModelSetup, report: Report) -> Hosts:
    from outrider.cluster.placement import actors, seats  # Ray reads its settings when it is first imported

    config = setup.config
    may_use_gpus = bool(config.ray_address) or torch.backends.cuda.is_built()
    reserved = await seats.reserve(config, setup.draft is not None, may_use_gpus, report)
    report("the workers are starting")
    access = Access(secrets.token_hex(32), config.worker_tls)
    pools = {
        role: [actors.WorkerActors(role, WorkerProcess, setup.worker(role), ranks, access) for ranks in replicas]
        for role, replicas in reserved.items()
    }
    workers = [worker for pool in pools.values() for worker in pool]
    await _together(worker.fetch() for worker in workers)
    pages = await _size_pools(setup, workers)
    await _load(config, pages, report)
    if config.has_drafter:
        return pools
    lodgers = [actors.Lodger(target, setup.worker("draft")) for target in pools["target"]]  # for predictions
    await _together(lodger.replace() for lodger in lodgers)
    return {"target": pools["target"], "draft": lodgers}


async def _size_pools(setup: ModelSetup, workers: list["WorkerActors"]) -> dict["WorkerActors", int]:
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


async def _load(config: EngineConfig, pages: dict["WorkerActors", int], report: Report) -> None:
    progress = dict.fromkeys(pages, 0.0)
    style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(desc=f"loading {config.model}", total=1, bar_format=style, disable=None) as bar:

        def advance(worker: "WorkerActors", share: float) -> None:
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


async def _in_background(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C need not wait for a download to end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
