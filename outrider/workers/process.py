"""A worker's life in its own process: measure the device, load the model, serve."""

import contextlib
import ctypes

import torch

from outrider.kernels import select_kernels
from outrider.kernels.reference import ReferenceKernels
from outrider.workers.assembly import WorkerConfig, build_worker
from outrider.workers.memory import Footprint
from outrider.workers.resources import free_memory, usable_cores
from outrider.workers.service import WorkerServer


class WorkerProcess:
    def __init__(self, config: WorkerConfig, gpu: bool) -> None:
        self._config = config
        self._progress = 0.0
        self._threads = config.threads or usable_cores()
        self._kernels = select_kernels(torch.device("cuda" if gpu else "cpu"), self._threads)
        self._servers: dict[str, WorkerServer] = {}

    def footprint(self) -> Footprint:
        device = self._kernels.device
        return Footprint(
            device=f"GPU {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else "the CPU",
            free_bytes=free_memory(device),
            weight_bytes=self._config.weight_bytes(self._kernels),
            kv_bytes_per_token=self._config.kv_bytes_per_token,
        )

    def serve(self, pages: int) -> str:
        """Load the model, and return the address at which it answers."""
        # Beside native kernels, torch's own threads would only spin on their cores.
        on_torch = isinstance(self._kernels, ReferenceKernels) or self._config.is_generic
        torch.set_num_threads(self._threads if on_torch else 1)
        address = self.host(self._config, pages)
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what loading has freed
        return address

    def host(self, config: WorkerConfig, pages: int) -> str:
        """Serve a worker, in place of any other of its role. One without a model can lodge beside the target."""
        if config.role in self._servers:
            self._servers.pop(config.role).stop()
        worker = build_worker(config, self._kernels, pages, self._report)
        _ = worker.pipeline.matchers  # importing xgrammar takes a second, which must not stall a round
        self._servers[config.role] = WorkerServer(worker)
        return self._servers[config.role].address

    def progress(self) -> float:
        return self._progress

    def _report(self, progress: float) -> None:
        self._progress = progress
