"""Putting an engine together: checkpoints, a private Ray, workers, and the coordinator between them."""

import asyncio
import contextlib
import hashlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, TypeVar

import jinja2
import torch
from tqdm import tqdm
from transformers.utils.chat_template_utils import _compile_jinja_template

from outrider.api.engine import Engine
from outrider.api.served_model import ServedModel
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.drafting import Drafting, DraftSettings
from outrider.cluster.link import Deadlines, WorkerHost, WorkerLink
from outrider.cluster.placement.private_ray import private_ray
from outrider.cluster.scheduler import Limits
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.pages import PAGE_SIZE
from outrider.version import __version__
from outrider.workers.memory import pool_pages
from outrider.workers.process import WorkerConfig, WorkerProcess

log = logging.getLogger(__name__)
T = TypeVar("T")
Role = Literal["draft", "target"]

_CPU_PREFILL_CHUNK = 66  # enough to saturate the kernels, and a stall of about a second for live streams
_GPU_PREFILL_CHUNK = 2048
_CPU_KV_TOKENS = 32768  # a CPU is too slow to keep a larger pool busy


@contextlib.asynccontextmanager
async def launch(config: EngineConfig) -> AsyncIterator[Engine]:
    checkpoints = await _in_background(lambda: open_checkpoints(config))
    async with private_ray():
        hosts = await _start_workers(config, checkpoints)
        async with coordinate(config, checkpoints["target"], hosts, Deadlines()) as engine:
            yield engine


def open_checkpoints(config: EngineConfig) -> dict[Role, Checkpoint]:
    """Check all that can be checked before the long downloads."""
    target = Checkpoint.open(config.model, config.revision)
    checkpoints: dict[Role, Checkpoint] = {"target": target}
    if (config.max_model_len or 0) > target.config.max_positions:
        raise StartupError(f"--max-model-len is above the {target.config.max_positions} positions of {config.model}")
    if config.chat_template:
        target.tokenizer.chat_template = _chat_template(config.chat_template)
    if config.draft:
        checkpoints["draft"] = Checkpoint.open(config.draft)
        checkpoints["draft"].check_drafts_for(target)
    for checkpoint in checkpoints.values():
        checkpoint.download_weights()
    return checkpoints


def worker_config(config: EngineConfig, role: Role, checkpoints: Mapping[Role, Checkpoint]) -> WorkerConfig:
    own, target = checkpoints[role], checkpoints["target"]
    quantization = config.quantization if role == "target" else config.draft_quantization or config.quantization
    return WorkerConfig(
        role=role,
        folder=own.folder,
        model=own.config,
        vocab_size=target.vocab_size,
        max_len=min(own.config.max_positions, config.max_model_len or target.config.max_positions),
        int8=quantization == "int8",
        threads=config.threads,
    )


async def _start_workers(config: EngineConfig, checkpoints: Mapping[Role, Checkpoint]) -> Mapping[Role, WorkerHost]:
    from outrider.cluster.placement import actors  # Ray must first be imported by private_ray

    gpus = 0 if config.device == "cpu" or not torch.backends.cuda.is_built() else actors.gpus()
    if config.device == "cuda" and not gpus:
        raise StartupError("--device cuda needs a GPU and a CUDA build of torch")
    workers = {
        role: actors.WorkerActor(role, WorkerProcess, worker_config(config, role, checkpoints), share)
        for role, share in zip(checkpoints, actors.gpu_shares(gpus, len(checkpoints)), strict=True)
    }
    footprints = [await worker.footprint() for worker in workers.values()]
    max_len = worker_config(config, "target", checkpoints).max_len
    useful_tokens = min(max_len * config.max_num_seqs, 2**31 if gpus else max(max_len, _CPU_KV_TOKENS))
    pages = pool_pages(footprints, config.kv_cache_tokens, useful_tokens)
    for role, worker in workers.items():
        style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
        with tqdm(desc=f"loading {checkpoints[role].name}", total=1, bar_format=style, disable=None) as bar:
            await worker.serve(pages, lambda progress: bar.update(progress - bar.n))
    return workers


@contextlib.asynccontextmanager
async def coordinate(
    config: EngineConfig, target: Checkpoint, hosts: Mapping[Role, WorkerHost], deadlines: Deadlines
) -> AsyncIterator[Engine]:
    """Run a coordinator between workers that are already serving, wherever they are."""
    links = {role: WorkerLink(role, host, deadlines) for role, host in hosts.items()}
    for link in links.values():
        await link.connect()
    info = links["target"].info
    if info.device == "cpu" and info.kernels == "reference":
        log.warning("the CPU kernels are not built, so this will be slow: install a C compiler, then reinstall")
    if info.pages * PAGE_SIZE < info.max_len:
        log.warning(
            "the KV cache holds %d tokens, which limits the context (--kv-cache-tokens)", info.pages * PAGE_SIZE
        )

    chunk = config.prefill_chunk or (_CPU_PREFILL_CHUNK if info.device == "cpu" else _GPU_PREFILL_CHUNK)
    identity = (__version__, target.digest(), config.quantization, info.kernels, info.device)
    model = ServedModel(
        name=config.served_model_name or config.model,
        tokenizer=target.tokenizer,
        vocab_size=target.vocab_size,
        eos_token_ids=target.eos_token_ids,
        generation_defaults=target.generation,
        max_model_len=min(info.max_len, info.pages * PAGE_SIZE),
        max_draft_len=config.longest_draft,
        fingerprint="fp_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:12],
    )
    drafting = None
    if "draft" in links:
        settings = DraftSettings(config.longest_draft, config.schedule, catch_up_chunk=2 * chunk)
        drafting = Drafting(links["draft"], settings, target.vocab_size)
    limits = Limits(config.max_num_seqs, config.max_waiting, chunk)
    coordinator = Coordinator(links["target"], drafting, limits, model.decode)

    owner = asyncio.current_task()
    assert owner
    rounds = asyncio.create_task(coordinator.run())
    rounds.add_done_callback(lambda _: rounds.cancelled() or owner.cancel())  # a crash must not leave a husk serving
    await asyncio.sleep(0)  # a task that is cancelled before it starts would not close the links
    try:
        yield Engine(model, coordinator)
    finally:
        rounds.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await rounds


def _chat_template(file_or_text: str) -> str:
    try:
        text = file_or_text if "{" in file_or_text else Path(file_or_text).read_text(encoding="utf-8-sig")
        _compile_jinja_template(text)
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        raise StartupError(f"cannot use --chat-template: {error}") from error
    return text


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
