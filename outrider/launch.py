"""Putting an engine together: checkpoints, a private Ray, workers, and the coordinator between them."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

import torch
from tqdm import tqdm

from outrider.api.engine import Engine
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.draft_settings import DraftSettings
from outrider.cluster.drafting import Drafting
from outrider.cluster.link import Deadlines, WorkerHost, WorkerLink
from outrider.cluster.mirror import Eviction
from outrider.cluster.placement.devices import assign_devices
from outrider.cluster.placement.private_ray import private_ray
from outrider.cluster.scheduler import Limits
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.grammars.compiler import GrammarCompiler
from outrider.model_setup import ModelSetup, Role
from outrider.pages import PAGE_SIZE
from outrider.wire.worker_pb2 import CACHE_KIND_CHECKPOINTED, CACHE_KIND_PRIVATE
from outrider.workers.memory import pool_pages
from outrider.workers.process import WorkerProcess

log = logging.getLogger(__name__)
T = TypeVar("T")

_CPU_PREFILL_CHUNK = 66  # enough to saturate the kernels, and a stall of about a second for live streams
_GPU_PREFILL_CHUNK = 2048
_CPU_KV_TOKENS = 32768  # a CPU is too slow to keep a larger pool busy


@contextlib.asynccontextmanager
async def launch(config: EngineConfig) -> AsyncIterator[Engine]:
    setup = await _in_background(lambda: ModelSetup.open(config))
    async with private_ray(), coordinate(setup, await _start_workers(setup), Deadlines()) as engine:
        yield engine


async def _start_workers(setup: ModelSetup) -> Mapping[Role, WorkerHost]:
    from outrider.cluster.placement import actors  # Ray must first be imported by private_ray

    config = setup.config
    devices = assign_devices(config, actors.gpus() * torch.backends.cuda.is_built(), setup.draft is not None)
    ranks, draft_seat = await actors.reserve(devices)
    seats: dict[Role, list[actors.Seat]] = {"target": ranks}
    if config.has_drafter:
        seats["draft"] = [draft_seat]
    workers = {role: actors.WorkerActors(role, WorkerProcess, setup.worker(role), seats[role]) for role in seats}
    footprints = [footprint for worker in workers.values() for footprint in await worker.footprints()]
    longest = config.window.size + 3 * _GPU_PREFILL_CHUNK if config.window else setup.worker("target").max_len
    useful_tokens = min(longest * config.max_num_seqs, 2**31 if any(devices.ranks) else max(longest, _CPU_KV_TOKENS))
    pages = pool_pages(footprints, config.kv_cache_tokens, useful_tokens, config.gpu_memory_utilization)
    for role, worker in workers.items():
        style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
        name = config.model if role == "target" else config.draft or "ngram"
        with tqdm(desc=f"loading {name}", total=1, bar_format=style, disable=None) as bar:
            await worker.serve(pages, lambda progress: bar.update(progress - bar.n))
    if config.has_drafter:
        return workers
    lodger = actors.Lodger(workers["target"], setup.worker("draft"))  # for the callers' own drafts
    await lodger.replace()
    return {"target": workers["target"], "draft": lodger}


@contextlib.asynccontextmanager
async def coordinate(
    setup: ModelSetup, hosts: Mapping[Role, WorkerHost], deadlines: Deadlines
) -> AsyncIterator[Engine]:
    """Run a coordinator between workers that are already serving, wherever they are."""
    links = {role: WorkerLink(role, host, deadlines) for role, host in hosts.items()}
    for link in links.values():
        await link.connect()
    engine = _assemble(setup, links)

    owner = asyncio.current_task()
    assert owner
    rounds = asyncio.create_task(engine.coordinator.run())
    rounds.add_done_callback(lambda _: rounds.cancelled() or owner.cancel())  # a crash must not leave a husk serving
    await asyncio.sleep(0)  # a task that is cancelled before it starts would not close the links
    try:
        yield engine
    finally:
        rounds.cancel()
        await engine.grammars.close()
        with contextlib.suppress(asyncio.CancelledError):
            await rounds


def _assemble(setup: ModelSetup, links: Mapping[Role, WorkerLink]) -> Engine:
    config, info = setup.config, links["target"].info
    # A drafter with no pages and no features computes nothing, so its kernels are of no concern.
    computing = [link.info for link in links.values() if link.info.pages or link.info.features.layers]
    for warning in dict.fromkeys(warning for worker in computing for warning in worker.warnings):
        log.warning("%s", warning)
    if config.deterministic and "reference" in info.kernels:
        log.warning("--deterministic does not hold, because the target runs on %s", info.kernels)
    chunk = config.prefill_chunk or (_CPU_PREFILL_CHUNK if info.device == "cpu" else _GPU_PREFILL_CHUNK)
    settings = DraftSettings(
        *(config.longest_draft, config.schedule, 2 * chunk, *config.tree_shape),
        chains_only=any(link.info.cache in (CACHE_KIND_PRIVATE, CACHE_KIND_CHECKPOINTED) for link in links.values()),
        external_only=not config.has_drafter,
    )

    max_len, eviction = info.max_len, None
    if config.window:
        eviction = Eviction(config.window, max(settings.catch_up_chunk, settings.small_lag) + config.most_tree_rows)
        if info.pages < eviction.pages:
            raise StartupError(f"--attention-window needs --kv-cache-tokens {eviction.pages * PAGE_SIZE} or more")
    elif info.pages * PAGE_SIZE < max_len:
        max_len = info.pages * PAGE_SIZE
        log.warning("the KV cache holds %d tokens, which limits the context (--kv-cache-tokens)", max_len)

    drafting = Drafting(links["draft"], settings, len(setup.vocabulary), eviction)
    limits = Limits(config.max_num_seqs, config.max_waiting, chunk)
    coordinator = Coordinator(links["target"], drafting, limits, setup.vocabulary, eviction)
    return Engine(
        setup.served(max_len, f"{info.kernels} {info.device}"), coordinator, GrammarCompiler(setup.vocabulary)
    )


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
