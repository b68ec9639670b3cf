"""Starting the server in this process, as `outrider serve` does, with workers on simulated devices."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.synthetic import Sizes, Synthetic
from benchmarks.gpu_common import LLAMA_8B
from benchmarks.simulated.clients import Clients, Fields, HttpClients, LocalClients
from benchmarks.simulated.device import Timeline
from benchmarks.simulated.workers import SimulatedWorker
from outrider.api.background import tune_interpreter
from outrider.api.engine import Engine, EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.server import serving_http
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import RawPrompt
from outrider.cluster.worker_client import Deadlines
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.cache_sizes import GPU_PREFILL_CHUNK
from outrider.startup.model_setup import ModelSetup
from outrider.startup.wiring import coordinate
from outrider.startup.worker_loading import load_workers

# As small as keeps the output known, so that emulation is quick. The vocabulary limits the length of an output.
_SHAPE = dict(zip(LLAMA_8B, (64, 64, 1, 1024, 1, 1), strict=True))
SIZES = Sizes(_SHAPE, _SHAPE, head_vocab=768, positions=512, batches=(1, 32, 256), prompt_tokens=8, output_tokens=352)


@dataclass(frozen=True)
class Server:
    engine: Engine
    workers: Sequence[SimulatedWorker]
    timeline: Timeline  # of the target's device
    clients: Clients


def engine_config(synthetic: Synthetic, drafter: str, batch: int, flags: Mapping[str, Any]) -> EngineConfig:
    """The workers compute on a CPU, so whatever would follow from a GPU is set here."""
    draft = {"eagle": synthetic.eagle_head, "model": synthetic.draft_model}.get(drafter)
    defaults: dict[str, Any] = {
        "model": synthetic.target(),
        "draft": draft() if draft else None,
        "max_num_seqs": batch,
        "kv_cache_tokens": batch * SIZES.positions,
        "prefill_chunk": GPU_PREFILL_CHUNK,
        "draft_quantization": "none",
        "draft_ahead": False,
        "draft_device": "shared",  # as on one GPU
        "threads": 1,
    }
    try:
        config = EngineConfig(**(defaults | dict(flags)))
    except TypeError as error:
        raise StartupError(f"a value in {dict(flags)} has the wrong type: {error}") from None
    if "cpu" in (config.device, config.draft_device):
        raise StartupError("every worker runs on a simulated GPU, so device and draft_device cannot be cpu")
    if max(config.tensor_parallel_size, config.data_parallel_size, config.draft_replicas) > 1:
        raise StartupError("only one target and one drafter are simulated, each of one rank")
    return config


@contextlib.asynccontextmanager
async def serving(config: EngineConfig, scale: float, http: bool, folder: Path) -> AsyncIterator[Server]:
    """The drafter shares the target's device, unless `draft_device` is cuda."""
    async with contextlib.AsyncExitStack() as running:
        setup, pools = ModelSetup.open(config), {}
        first, second = (running.enter_context(contextlib.closing(Timeline(folder / f"device-{n}"))) for n in (0, 1))
        for role in [role for role, count in setup.replica_counts.items() if count]:
            timeline = second if role == "draft" and config.draft_device == "cuda" else first
            pools[role] = [SimulatedWorker(setup.worker(role), timeline, scale)]
            running.callback(pools[role][0].kill)
        setup, hosts = await load_workers(setup, pools)
        engine = await running.enter_async_context(coordinate(setup, hosts, Deadlines(ping=60, stall=120)))

        clients: Clients = LocalClients(partial(_engine_stream, engine))
        if http:
            front_end = serving_http(EngineSlot(engine), Guard(None, None, None), "127.0.0.1", 0)
            host, port, *_ = await running.enter_async_context(front_end)
            clients = await running.enter_async_context(HttpClients.of(host, port))
        tune_interpreter()
        yield Server(engine, [worker for [worker] in pools.values()], first, clients)


async def _engine_stream(engine: Engine, prompt: str, fields: Fields) -> AsyncGenerator[str, None]:
    generation = await engine.generate(RawPrompt(prompt=prompt), RequestOptions.parse(fields))
    try:
        async for response in generation:
            yield response.text
    finally:
        generation.cancel()
