"""Building a worker from its config. A new kind of model or draft method is registered here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.config import Role
from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span
from outrider.kernels.steps import StepLimits
from outrider.kernels.weights import WeightFormat
from outrider.models.config import GenericConfig, ModelConfig
from outrider.models.heads import Head
from outrider.models.heads.eagle import EagleConfig, EagleHead
from outrider.models.heads.medusa import MedusaConfig, MedusaHeads
from outrider.models.heads.redrafter import RedrafterHead
from outrider.models.interface import Model
from outrider.models.layers import Builder
from outrider.models.loading.hub import Source
from outrider.models.loading.inventory import check_tensors, tensor_warnings
from outrider.models.loading.weights import Weights
from outrider.models.parallel.ranks import Ranks
from outrider.models.parallel.sharding import Shard, shard_config
from outrider.models.transformer import EMBEDDING, Transformer
from outrider.pages import PAGE_SIZE, Window
from outrider.shapes import Choices, Lookahead
from outrider.text.vocabulary import Vocabulary
from outrider.workers.draft import DraftWorker
from outrider.workers.drafters.eagle import EagleDrafter
from outrider.workers.drafters.external import ExternalDrafter
from outrider.workers.drafters.interface import Drafter
from outrider.workers.drafters.lookahead import LookaheadDrafter
from outrider.workers.drafters.medusa import MedusaDrafter
from outrider.workers.drafters.model import ModelDrafter
from outrider.workers.drafters.ngram import NgramDrafter
from outrider.workers.drafters.redrafter import RedrafterDrafter
from outrider.workers.group import Leader
from outrider.workers.target import TargetWorker

Progress = Callable[[float], None]


@dataclass(frozen=True)
class LanguageModel:
    folder: Path
    config: ModelConfig | GenericConfig
    trusted: bool = False  # to run its own code


@dataclass(frozen=True)
class WorkerConfig:
    role: Role
    source: LanguageModel | Head | Lookahead | None  # None for a draft worker that only looks things up
    vocabulary: Vocabulary
    max_len: int
    window: Window | None = None
    int8: bool = False
    int8_on_cpu: bool = False  # whatever `int8` says
    threads: int | None = None
    ngram: bool = False
    medusa_choices: Choices = ()
    ranks: int = 1
    deterministic: bool = False
    graphs: StepLimits | None = None
    taps: tuple[int, ...] = ()  # the layers that a draft head reads
    origins: tuple[Source, ...] = ()  # of the folders in `source`, for a host that lacks them

    @property
    def is_generic(self) -> bool:
        return isinstance(self.source, LanguageModel) and isinstance(self.source.config, GenericConfig)

    @property
    def kv_bytes_per_token(self) -> int:
        """On each rank, as are the weights."""
        if isinstance(self.source, LanguageModel) and isinstance(self.source.config, ModelConfig):
            return shard_config(self.source.config, self.ranks).kv_bytes_per_token
        return self.source.config.kv_bytes_per_token if isinstance(self.source, LanguageModel | Head) else 0

    def weight_bytes(self, kernels: Kernels) -> int:
        match self.source:
            case LanguageModel(folder, ModelConfig() as config):
                matrices, dtype = shard_config(config, self.ranks).matrix_weights, Weights(folder).dtype(EMBEDDING)
            case LanguageModel(folder):
                weights = Weights(folder)
                return weights.count * kernels.activation_dtype(weights.main_dtype).itemsize
            case Head() as head:
                matrices, dtype = sum(map(math.prod, head.config.shapes().values())), head.tensors().dtype
            case _:
                return 0
        embedding = self.source.config.vocab_size * self.source.config.hidden_size * dtype.itemsize // self.ranks
        return (
            int(matrices * kernels.bytes_per_weight(dtype, WeightFormat.INT8 if self.int8 else WeightFormat.DENSE))
            + embedding
        )


def build_worker(
    config: WorkerConfig,
    kernels: Kernels,
    pages: int,
    on_progress: Progress = lambda _: None,
    ranks: Ranks | None = None,
) -> TargetWorker | DraftWorker:
    if config.role == "target":
        model = load_model(config, kernels, pages, on_progress, ranks)
        return TargetWorker(Leader(model, ranks) if ranks else model, config.vocabulary)
    pipeline = LogitsPipeline(kernels, config.vocabulary)
    drafters: list[Drafter] = [ExternalDrafter(), *[NgramDrafter()] * config.ngram]
    match config.source:
        case LanguageModel():
            drafters.append(ModelDrafter(load_model(config, kernels, pages, on_progress), pipeline))
        case Head() as head:
            drafters.append(_head_drafter(head, config, pipeline, pages))
        case Lookahead() as shape:
            drafters.append(LookaheadDrafter(shape))
    return DraftWorker(drafters, pipeline, config.max_len)


def load_model(
    config: WorkerConfig,
    kernels: Kernels,
    pages: int,
    on_progress: Progress = lambda _: None,
    ranks: Ranks | None = None,
) -> Model:
    assert isinstance(config.source, LanguageModel)
    folder, shape = config.source.folder, config.source.config
    weights = Weights(folder, on_progress)
    check_tensors(weights, shape)  # on a cluster, only this host may have them
    warnings = tensor_warnings(weights, shape)
    if isinstance(shape, GenericConfig):
        from outrider.models.generic import GenericModel  # native models need no transformers

        return GenericModel(
            shape,
            weights,
            kernels,
            pages=pages,
            max_len=config.max_len,
            trusted=config.source.trusted,
            warnings=warnings,
        )
    options: dict[str, Any] = {name: getattr(config, name) for name in ("max_len", "int8", "window", "taps")}
    options |= {"pages": pages, "warnings": warnings}
    model = (
        Shard(shape, weights, kernels, ranks, **options) if ranks else Transformer(shape, weights, kernels, **options)
    )
    model.forward([0], [Span([0], 0, 1)], [0])  # the first pass is slow, and would mislead the cost model
    return model


def _head_drafter(head: Head, config: WorkerConfig, pipeline: LogitsPipeline, pages: int) -> Drafter:
    shape, tensors = head.config, head.tensors()
    build = Builder(tensors, pipeline.kernels, config.int8, shape.norm_eps if isinstance(shape, EagleConfig) else 0)
    if isinstance(shape, EagleConfig):
        entries = min(config.max_len, config.window.size if config.window else config.max_len, pages * PAGE_SIZE)
        return EagleDrafter(EagleHead(shape, tensors, head.target, build, pages, entries), pipeline)
    if isinstance(shape, MedusaConfig):
        return MedusaDrafter(MedusaHeads(shape, tensors, head.target, build), pipeline, config.medusa_choices)
    return RedrafterDrafter(RedrafterHead(shape, tensors, head.target, build), pipeline)
