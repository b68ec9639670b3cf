"""Building a worker from its config."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from outrider.config import EngineConfig, Role
from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span
from outrider.kernels.steps import StepLimits
from outrider.kernels.weights import WeightFormat
from outrider.models.config import GenericConfig, ModelConfig
from outrider.models.heads import Head, HeadConfig
from outrider.models.heads.builder import HeadBuilder
from outrider.models.heads.files import HeadTensors
from outrider.models.interface import Model
from outrider.models.loading.hub import Source
from outrider.models.loading.inventory import check_tensors, tensor_warnings
from outrider.models.loading.lora.adapter import Adapter, MergedWeights
from outrider.models.loading.weights import Weights
from outrider.models.parallel.ranks import Ranks
from outrider.models.parallel.sharding import Shard
from outrider.models.transformer import Transformer
from outrider.models.weight_counts import count_weights
from outrider.pages import PAGE_SIZE, CacheGroup, Window
from outrider.shapes import ADAPTIVE_WIDTH
from outrider.text.vocabulary import Vocabulary
from outrider.workers.draft import DraftWorker
from outrider.workers.drafters.device_search import DeviceSearch, SearchLimits
from outrider.workers.drafters.interface import Drafter, DrafterContext
from outrider.workers.group import Leader
from outrider.workers.proposer import Proposer
from outrider.workers.resident import ResidentHead
from outrider.workers.target import TargetWorker

Progress = Callable[[float], None]
CacheSizes = int | Sequence[int]
"""How many pages or states each cache group has. A single number gives every group that many pages, or a few states."""

_FEW_STATES = 4


@dataclass(frozen=True)
class LanguageModel:
    folder: Path
    config: ModelConfig | GenericConfig
    trusted: bool = False  # to run its own code
    adapter: Adapter | None = None


@dataclass(frozen=True)
class WorkerConfig:
    role: Role
    source: LanguageModel | Head[HeadConfig] | None  # None for a draft worker that has no weights
    vocabulary: Vocabulary
    max_len: int
    flags: EngineConfig
    window: Window | None = None
    format: WeightFormat = WeightFormat.DENSE
    cpu_format: WeightFormat | None = None  # on a CPU, in place of `format`
    max_nodes: int = 1  # of a tree, counting its root
    threads: int | None = None
    drafters: tuple[type[Drafter], ...] = ()  # of a draft worker, in order
    ranks: int = 1
    deterministic: bool = False
    graphs: StepLimits | None = None
    taps: tuple[int, ...] = ()  # the layers that a draft head reads
    origins: tuple[Source, ...] = ()  # of the folders in `source`, for a host that lacks them
    head: "WorkerConfig | None" = None  # of a target that runs its draft head in its own process

    @property
    def is_generic(self) -> bool:
        return isinstance(self.source, LanguageModel) and isinstance(self.source.config, GenericConfig)

    @cached_property
    def cache_groups(self) -> Sequence[CacheGroup]:
        """Those of a native language model, without their sizes. Any other worker has just one pool of pages."""
        if isinstance(self.source, LanguageModel) and isinstance(self.source.config, ModelConfig):
            is_fp8 = self.flags.has_fp8_cache and self.role == "target"
            return self.source.config.cache_groups(self.window, self.ranks, self.max_nodes, is_fp8)
        return ()

    @property
    def kv_bytes_per_token(self) -> int:
        """In the first cache group. Like the weights' bytes, they are those of one rank."""
        if self.source is None:
            return 0
        if isinstance(self.source.config, ModelConfig):
            return self.cache_groups[0].unit_bytes // PAGE_SIZE
        return self.source.config.kv_bytes_per_token

    def weight_bytes(self, kernels: Kernels) -> int:
        match self.source:
            case LanguageModel(folder, ModelConfig() as config):
                return count_weights(config, kernels, Weights(folder).main_dtype, self.format, self.ranks).total_bytes
            case LanguageModel(folder):
                weights = Weights(folder)
                return weights.count * kernels.activation_dtype(weights.main_dtype).itemsize
            case Head() as head:
                matrices, dtype = sum(map(math.prod, head.config.shapes().values())), head.tensors().dtype
                embedding = head.config.vocab_size * head.config.hidden_size * dtype.itemsize
                return int(matrices * kernels.bytes_per_weight(dtype, self.format) + embedding)
            case _:
                return 0


def build_worker(
    config: WorkerConfig,
    kernels: Kernels,
    sizes: CacheSizes,
    on_progress: Progress = lambda _: None,
    ranks: Ranks | None = None,
) -> TargetWorker | DraftWorker:
    if config.role == "target":
        model = load_model(config, kernels, sizes, on_progress, ranks)
        target = TargetWorker(Leader(model, ranks) if ranks else model, config.vocabulary, config.flags.max_num_seqs)
        if config.head:
            target.head = ResidentHead(_proposer(config.head, target.pipeline, sizes, on_progress, is_resident=True))
        return target
    sequences = config.flags.max_num_seqs * config.flags.data_parallel_size
    pipeline = LogitsPipeline(kernels, config.vocabulary, sequences)
    return DraftWorker(_proposer(config, pipeline, sizes, on_progress, is_resident=False))


def _proposer(
    config: WorkerConfig, pipeline: LogitsPipeline, sizes: CacheSizes, on_progress: Progress, is_resident: bool
) -> Proposer:
    flags, kernels = config.flags, pipeline.kernels

    def builder(tensors: HeadTensors) -> HeadBuilder:
        return HeadBuilder(tensors, kernels, config.format)

    context = DrafterContext(
        flags=flags,
        pipeline=pipeline,
        pages=_first_size(sizes),
        max_len=config.max_len,
        head=config.source if isinstance(config.source, Head) else None,
        builder=builder,
        load_model=lambda: load_model(config, kernels, sizes, on_progress),
    )
    drafters = [drafter.create(context) for drafter in config.drafters]
    width, max_nodes = flags.tree_shape
    sequences = flags.max_num_seqs * (1 if is_resident else flags.data_parallel_size)
    limits = SearchLimits(sequences, flags.longest_draft, max_nodes, width or ADAPTIVE_WIDTH)
    return Proposer(
        drafters, pipeline, config.max_len, DeviceSearch.create(drafters[-1], pipeline, limits, is_resident)
    )


def load_model(
    config: WorkerConfig,
    kernels: Kernels,
    sizes: CacheSizes,
    on_progress: Progress = lambda _: None,
    ranks: Ranks | None = None,
) -> Model:
    assert isinstance(config.source, LanguageModel)
    folder, shape = config.source.folder, config.source.config
    weights = Weights(folder, on_progress)
    check_tensors(weights, shape)  # on a cluster, only this host may have them
    warnings = tensor_warnings(weights, shape)
    if config.source.adapter:
        weights = MergedWeights(folder, config.source.adapter, on_progress)
    if isinstance(shape, GenericConfig):
        from outrider.models.generic import GenericModel  # native models need no transformers

        return GenericModel(
            shape,
            weights,
            kernels,
            pages=_first_size(sizes),
            max_len=config.max_len,
            trusted=config.source.trusted,
            warnings=warnings,
        )
    options: dict[str, Any] = {name: getattr(config, name) for name in ("max_len", "format", "taps")}
    options |= {"groups": _with_sizes(config.cache_groups, sizes), "dtype": weights.main_dtype, "warnings": warnings}
    model = (
        Shard(shape, weights, kernels, ranks, **options) if ranks else Transformer(shape, weights, kernels, **options)
    )
    model.forward([0], [Span([0], 0, 1)], [0])  # the first pass is slow, and would mislead the cost model
    return model


def _first_size(sizes: CacheSizes) -> int:
    return sizes if isinstance(sizes, int) else sizes[0]


def _with_sizes(groups: Sequence[CacheGroup], sizes: CacheSizes) -> list[CacheGroup]:
    if isinstance(sizes, int):
        return [group._replace(size=_FEW_STATES if group.kind == "recurrent" else sizes) for group in groups]
    return [group._replace(size=size) for group, size in zip(groups, sizes, strict=True)]
