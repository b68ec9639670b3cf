"""A worker's life in its own process: measure the device, load the model, serve."""

import contextlib
import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from outrider.kernels import select_kernels
from outrider.kernels.layout import Span
from outrider.kernels.reference import ReferenceKernels
from outrider.models.config import ModelConfig
from outrider.models.transformer import EMBEDDING, Transformer
from outrider.models.weights import Weights
from outrider.pages import Window
from outrider.text.vocabulary import Vocabulary
from outrider.workers.draft import DraftWorker
from outrider.workers.drafters.model import ModelDrafter
from outrider.workers.memory import Footprint
from outrider.workers.resources import free_memory, usable_cores
from outrider.workers.service import WorkerServer
from outrider.workers.target import TargetWorker


@dataclass(frozen=True)
class WorkerConfig:
    role: Literal["draft", "target"]
    folder: Path
    model: ModelConfig
    vocabulary: Vocabulary
    window: Window | None
    max_len: int
    int8: bool
    threads: int | None


class WorkerProcess:
    def __init__(self, config: WorkerConfig, gpu: bool) -> None:
        self._config = config
        self._progress = 0.0
        self._threads = config.threads or usable_cores()
        self._kernels = select_kernels(torch.device("cuda" if gpu else "cpu"), self._threads)

    def footprint(self) -> Footprint:
        model, device = self._config.model, self._kernels.device
        dtype = Weights(self._config.folder).dtype(EMBEDDING)
        matrices = model.matrix_weights * self._kernels.bytes_per_weight(dtype, self._config.int8)
        return Footprint(
            device=f"GPU {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else "the CPU",
            free_bytes=free_memory(device),
            weight_bytes=int(matrices) + model.vocab_size * model.hidden_size * dtype.itemsize,
            kv_bytes_per_token=model.kv_bytes_per_token,
        )

    def serve(self, pages: int) -> str:
        """Load the model, and return the address at which it answers."""
        config = self._config
        # Beside native kernels, torch's own threads would only spin on their cores.
        torch.set_num_threads(self._threads if isinstance(self._kernels, ReferenceKernels) else 1)
        weights = Weights(config.folder, self._report)
        model = Transformer(
            config.model,
            weights,
            self._kernels,
            pages=pages,
            max_len=config.max_len,
            int8=config.int8,
            window=config.window,
        )
        model.forward([0], [Span([0], 0, 1)], [0])  # the first pass is slow, and would mislead the cost model
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what loading has freed
        worker: TargetWorker | DraftWorker
        if config.role == "target":
            worker = TargetWorker(model, config.vocabulary)
        else:
            worker = DraftWorker(ModelDrafter(model, config.vocabulary))
        _ = worker.pipeline.matchers  # importing xgrammar takes a second, which must not stall a round
        self._server = WorkerServer(worker)
        return self._server.address

    def progress(self) -> float:
        return self._progress

    def _report(self, progress: float) -> None:
        self._progress = progress
