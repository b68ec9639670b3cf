"""A worker's life in its own process: measure the device, load the model, serve."""

import contextlib
import ctypes
import gc
import logging
import os
import socket
import tempfile
import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from outrider.errors import StartupError
from outrider.kernels import select_kernels
from outrider.kernels.interface import Kernels
from outrider.models.interface import Model
from outrider.models.parallel.ranks import Membership, Ranks
from outrider.wire.transport import Access, Endpoint
from outrider.workers.assembly import CacheSizes, WorkerConfig, build_worker, load_model
from outrider.workers.draft import DraftWorker
from outrider.workers.group import follow
from outrider.workers.runtime.cuda import cuda_obstacle
from outrider.workers.runtime.files import with_local_files
from outrider.workers.runtime.memory import Footprint
from outrider.workers.runtime.resources import free_memory, hardware_name, usable_cores
from outrider.workers.runtime.service import WorkerServer
from outrider.workers.target import TargetWorker

log = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 30  # on a GPU, for the graphs and the scores of a resident head


class WorkerProcess:
    def __init__(self, config: WorkerConfig, gpu: bool, processes_on_host: int) -> None:
        """`processes_on_host` counts those of this role, this one included. They divide the host's cores."""
        self._config = replace(config, format=config.cpu_format) if config.cpu_format and not gpu else config
        self._progress = 0.0
        self._device = torch.device("cuda", 0) if gpu else torch.device("cpu")  # Ray hides the other GPUs
        self._threads = config.threads or max(1, usable_cores() // processes_on_host)
        self._servers: dict[type, WorkerServer] = {}  # by the class of the worker

    @cached_property
    def _kernels(self) -> Kernels:
        config = self._config
        if self._device.type == "cuda" and (obstacle := cuda_obstacle()):
            raise StartupError(f"the GPU of {socket.gethostname()} cannot be used: {obstacle}")
        _make_current(self._device)
        return select_kernels(self._device, self._threads, len(config.vocabulary), config.deterministic, config.graphs)

    def set_visible_gpus(self, gpus: Sequence[str], own: int) -> None:
        """Call before a rank uses CUDA, since NCCL checks for peer access only between GPUs that it can see."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._device = torch.device("cuda", own)

    def fetch(self) -> None:
        head = self._config.head
        self._config = replace(with_local_files(self._config), head=head and with_local_files(head))

    def footprint(self) -> Footprint:
        config, kernels = self._config, self._kernels
        configs = [config, config.head] if config.head else [config]
        gpu = self._device.type == "cuda" and torch.cuda.get_device_properties(self._device)
        return Footprint(
            device=hardware_name(self._device),
            weight_bytes=sum(each.weight_bytes(kernels) for each in configs)
            + (_HEAD_BYTES if config.head and gpu else 0),
            free_bytes=free_memory(self._device),
            kv_bytes_per_token=sum(each.kv_bytes_per_token for each in configs),
            gpu_bytes=gpu.total_memory if gpu else 0,
            vocab_size=len(config.vocabulary),
        )

    def meeting_file(self) -> str:
        """A new path for the rendezvous file through which the ranks find each other."""
        return os.path.join(tempfile.gettempdir(), f"outrider-ranks-{uuid.uuid4().hex}")

    def serve(self, sizes: CacheSizes, rank: int, meeting_file: str, access: Access) -> Endpoint | None:
        """Loads the model and starts serving. Rank 0 returns its gRPC endpoint, and the other ranks None."""
        config, ranks, endpoint = self._config, None, None
        # Beside native kernels, torch's own threads would only spin on their cores.
        torch.set_num_threads(self._threads if self._kernels.name == "reference" or config.is_generic else 1)
        _make_current(self._device)
        if config.ranks > 1:
            ordered = config.deterministic or self._device.type == "cpu"
            ranks = Ranks(Membership(rank, config.ranks, meeting_file), self._device, ordered)
        if ranks and rank > 0:
            shard = load_model(config, self._kernels, sizes, self._report, ranks)
            threading.Thread(target=_follow_or_exit, args=(shard, ranks), daemon=True).start()
        else:
            endpoint = self._listen(build_worker(config, self._kernels, sizes, self._report, ranks), access)
        gc.collect()
        gc.freeze()  # or each full collection would stall a round to walk all of torch
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what loading has freed
        return endpoint

    def serve_colocated(self, config: WorkerConfig, access: Access) -> Endpoint:
        """Serve a draft worker that has no model beside the target, on the CPU."""
        return self._listen(
            build_worker(config, select_kernels(torch.device("cpu"), 1, len(config.vocabulary)), 0), access
        )

    def progress(self) -> float:
        return self._progress

    def _listen(self, worker: TargetWorker | DraftWorker, access: Access) -> Endpoint:
        _ = worker.pipeline.matchers  # importing xgrammar takes a second, which must not stall a round
        if earlier := self._servers.get(type(worker)):
            earlier.stop()
        core_share = self._threads * self._config.ranks / usable_cores()
        server = self._servers[type(worker)] = WorkerServer(worker, access, core_share)
        return server.endpoint

    def _report(self, progress: float) -> None:
        self._progress = progress


def _make_current(device: torch.device) -> None:
    """Triton, NCCL and graphs use the current GPU, which each thread has to set. Rank 0's is the default."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _follow_or_exit(shard: Model, ranks: Ranks) -> None:
    """A rank that fails exits, which closes its connections, so that the other ranks do not wait for it."""
    try:
        _make_current(shard.kernels.device)
        follow(shard, ranks)
    except Exception:
        log.exception("rank %d failed", ranks.rank)
    os._exit(1)
