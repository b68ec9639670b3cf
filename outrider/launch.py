"""Starting an engine: its checkpoints, Ray, the workers in their seats, and the coordinator between them."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

import torch

from outrider.api.engine import Engine
from outrider.cluster.link import Deadlines
from outrider.cluster.placement.joined_ray import joined_ray
from outrider.cluster.placement.private_ray import private_ray
from outrider.config import EngineConfig, Role
from outrider.coordination import coordinate
from outrider.loading import Report, load_workers
from outrider.model_setup import ModelSetup
from outrider.wire.transport import Access
from outrider.workers.process import WorkerProcess

if TYPE_CHECKING:
    from outrider.cluster.placement.actors import WorkerActors

T = TypeVar("T")


@contextlib.asynccontextmanager
async def launch(config: EngineConfig, report: Report = lambda _: None) -> AsyncIterator[Engine]:
    """`report` is told what the start is waiting for."""
    setup = await _in_background(lambda: ModelSetup.open(config))
    deadlines = Deadlines(ping=config.worker_timeout, stall=3 * config.worker_timeout)
    async with joined_ray(config.ray_address) if config.ray_address else private_ray():
        from outrider.cluster.placement.watch import watch_ray  # Ray reads its settings when it is first imported

        pools = await _start_workers(setup, report)
        async with coordinate(setup, await load_workers(setup, pools, report), deadlines) as engine:
            workers = [worker for pool in pools.values() for worker in pool]
            watching = asyncio.create_task(
                watch_ray(lambda: [w.node_id for w in workers], deadlines.ping, engine.coordinator.set_cluster_fault)
            )
            try:
                yield engine
            finally:
                watching.cancel()


async def _start_workers(setup: ModelSetup, report: Report) -> dict[Role, list["WorkerActors"]]:
    from outrider.cluster.placement import actors, seats

    config = setup.config
    may_use_gpus = bool(config.ray_address) or torch.backends.cuda.is_built()
    reserved = await seats.reserve(config, setup.draft is not None, may_use_gpus, report)
    report("the workers are starting")
    access = Access(secrets.token_hex(32), config.worker_tls)
    return {
        role: [actors.WorkerActors(role, WorkerProcess, setup.worker(role), ranks, access) for ranks in replicas]
        for role, replicas in reserved.items()
    }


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
