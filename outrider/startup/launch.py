"""Starting an engine: its checkpoints, Ray, the workers, and the coordinator between them.

Slow imports are made only after the log has announced them, and Ray is imported only after its settings are made.
"""

import asyncio
import contextlib
import importlib
import secrets
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from outrider.cluster.placement.joined_ray import joined_ray
from outrider.cluster.placement.private_ray import private_ray
from outrider.cluster.worker_client import Deadlines
from outrider.config import EngineConfig, Role
from outrider.startup.start_log import StartLog
from outrider.wire.transport import Access

if TYPE_CHECKING:
    from outrider.api.engine import Engine
    from outrider.cluster.placement.actors import WorkerActors
    from outrider.startup.model_setup import ModelSetup
    from outrider.startup.worker_loading import Report

T = TypeVar("T")


@contextlib.asynccontextmanager
async def launch(config: EngineConfig, report: "Report" = lambda _: None) -> AsyncIterator["Engine"]:
    """Each phase of the start is sent to `report`, and to the logger `outrider.start` at the level INFO."""
    async with contextlib.AsyncExitStack() as running:
        report(phase := "importing torch and transformers")
        with StartLog(phase) as start_log:

            def report_and_log(phase: str) -> None:
                report(phase)
                start_log.report(phase)

            await asyncio.to_thread(importlib.import_module, "outrider.startup.worker_loading")
            engine = await _start(config, running, report_and_log)
        yield engine


async def _start(config: EngineConfig, running: contextlib.AsyncExitStack, report: "Report") -> "Engine":
    """Everything that must be stopped at shutdown is pushed onto `running`."""
    from outrider.startup.model_setup import ModelSetup
    from outrider.startup.wiring import coordinate
    from outrider.startup.worker_loading import load_workers

    report(f"reading {' and '.join(filter(None, [config.model, config.draft]))}, and downloading what is missing")
    setup = await _in_background(lambda: ModelSetup.open(config))

    report(f"joining the Ray cluster at {config.ray_address}" if config.ray_address else "starting Ray")
    await running.enter_async_context(joined_ray(config.ray_address) if config.ray_address else private_ray())
    from outrider.cluster.placement.watch import watch_ray

    setup, pools = await _start_workers(setup, report)
    setup, hosts = await load_workers(setup, pools, report)

    report("connecting to the workers")
    deadlines = Deadlines(ping=config.worker_timeout, stall=3 * config.worker_timeout)
    engine = await running.enter_async_context(coordinate(setup, hosts, deadlines))
    workers = [worker for pool in pools.values() for worker in pool]
    watching = watch_ray(lambda: [w.node_id for w in workers], deadlines.ping, engine.coordinator.set_cluster_fault)
    running.callback(asyncio.create_task(watching).cancel)
    return engine


async def _start_workers(
    setup: "ModelSetup", report: "Report"
) -> tuple["ModelSetup", dict[Role, list["WorkerActors"]]]:
    """Returns the setup with the defaults for the target's device, and the workers."""
    from outrider.cluster.placement import actors, slots
    from outrider.workers.runtime.cuda import cuda_obstacle
    from outrider.workers.runtime.process import WorkerProcess

    config = setup.config
    report("placing the workers")
    # On a cluster the GPUs are other hosts', and each worker checks its own.
    obstacle = (lambda: None) if config.ray_address else cuda_obstacle
    reserved = await slots.reserve(config, setup.draft is not None, obstacle, report, setup.head_may_reside)
    if setup.head_may_reside and not reserved["draft"]:
        config = replace(config, draft_device="shared")
    setup = replace(setup, config=config.placed(target_on_gpu=reserved["target"][0][0].gpu_share > 0))
    access = Access(secrets.token_hex(32), config.worker_tls)
    return setup, {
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
