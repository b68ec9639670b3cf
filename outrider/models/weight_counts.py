"""How many bytes a native model's weights take, worked out from its config."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from outrider.kernels.interface import Kernels
from outrider.kernels.operations import ExpertsSpec, LinearSpec
from outrider.kernels.weights import WeightFormat
from outrider.models.config import ModelConfig
from outrider.models.interface import ExpertCounts
from outrider.models.outline import OutlineLoader


class WeightCounts(NamedTuple):
    total_bytes: int  # on each rank
    experts: ExpertCounts | None


def count_weights(
    config: ModelConfig, kernels: Kernels, dtype: torch.dtype, format: WeightFormat, ranks: int = 1
) -> WeightCounts:
    """`dtype` is the checkpoint's."""

    def size(matrices: Iterable[LinearSpec]) -> float:
        return sum(
            each.weight.values.numel() * kernels.bytes_per_weight(dtype, each.weight.format) for each in matrices
        )

    load = OutlineLoader.of(config.hidden_size, ranks=ranks, format=format, dtype=dtype)
    specs = [config.read_head(load), *(spec for layer in config.read_layers(load) for spec, _, _ in layer)]
    mixtures = [spec for spec in specs if isinstance(spec, ExpertsSpec)]
    expert_bytes = sum(size(spec.gate_up) + size(spec.down) for spec in mixtures)
    matrix_bytes = expert_bytes + size(spec for spec in specs if isinstance(spec, LinearSpec))
    embedding_bytes = sum(config.read_embedding(table, load).numel() for table in config.embeddings) * dtype.itemsize
    experts = ExpertCounts(
        total=sum(len(spec.down) for spec in mixtures),
        per_row=sum(spec.top_k for spec in mixtures),
        weight_share=expert_bytes / matrix_bytes,
    )
    return WeightCounts(int(matrix_bytes) + embedding_bytes, experts if mixtures else None)
