"""Tensor parallelism, applied from outside: each rank builds a narrower model from its own slices of the weights.

Heads, the MLP's width and the vocabulary are split. The two matrices of a layer that add to the residual stream then
give partial sums, which the ranks add up.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider.errors import StartupError
from outrider.kernels.interface import Step, StepSpec
from outrider.kernels.operations import Linear
from outrider.models.config import ModelConfig
from outrider.models.interface import Abilities
from outrider.models.loading.weights import Weights
from outrider.models.parallel.ranks import Ranks
from outrider.models.transformer import Transformer

_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head")
_BY_INPUTS = ("o_proj", "down_proj")


def shard_config(config: ModelConfig, size: int) -> ModelConfig:
    """Where there are fewer KV heads than ranks, several ranks hold the same one."""
    counts = {"attention heads": config.heads, "KV heads": config.kv_heads}
    for name, count in counts.items():
        if count % size and (name != "KV heads" or size % count):
            raise StartupError(f"--tensor-parallel-size {size} does not divide the model's {count} {name}")
    return replace(
        config,
        heads=config.heads // size,
        kv_heads=max(1, config.kv_heads // size),
        intermediate_size=-(-config.intermediate_size // size),
        vocab_size=-(-config.vocab_size // size),
    )


class _ShardWeights:
    """Reads only this rank's slice of a tensor, padded with zeros where a width does not divide."""

    def __init__(self, weights: Weights, config: ModelConfig, ranks: Ranks) -> None:
        self._weights, self._rank = weights, ranks.rank
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        inner, vocab = config.intermediate_size, config.vocab_size
        widths = (queries, keys, keys, inner, inner, vocab, vocab, queries, inner)
        self._widths = dict(zip(_BY_OUTPUTS + _BY_INPUTS, widths, strict=True))
        self._copies = max(1, ranks.size // config.kv_heads)

    def __contains__(self, name: str) -> bool:
        is_summed_bias = name.endswith(tuple(f"{matrix}.bias" for matrix in _BY_INPUTS))
        return name in self._weights and not (is_summed_bias and self._rank)

    def read(self, name: str, *shape: int) -> Tensor:
        matrix = name.split(".")[-2]
        axis = int(matrix in _BY_INPUTS)
        if matrix not in self._widths or axis == len(shape):
            return self._weights.read(name, *shape)
        width, whole = shape[axis], list(shape)
        whole[axis] = self._widths[matrix]
        start = min(width * (self._rank // self._copies if matrix in ("k_proj", "v_proj") else self._rank), whole[axis])
        part = self._weights.read(
            name, *whole, part=(*[slice(None)] * axis, slice(start, min(start + width, whole[axis])))
        )
        return functional.pad(part, [0, 0] * (len(shape) - 1 - axis) + [0, width - part.shape[axis]])


class _ShardKernels:
    def __init__(self, kernels: Any, ranks: Ranks) -> None:
        self._kernels, self._ranks = kernels, ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, spec: Any) -> Linear:
        local, ranks = self._kernels.linear(spec), self._ranks

        def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out: Tensor = local(x, None if ranks.rank else residual)
            return out if residual is None else ranks.sum(out)

        return linear

    def step(self, spec: StepSpec) -> Step:
        step: Step = self._kernels.step(replace(spec, agree=self._ranks.agree))
        return step


class Shard(Transformer):
    """All ranks must make the same calls in the same order, from construction on."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Any, ranks: Ranks, **options: Any) -> None:
        self._ranks = ranks
        sliced, summing = _ShardWeights(weights, config, ranks), _ShardKernels(kernels, ranks)
        super().__init__(shard_config(config, ranks.size), sliced, summing, **options)
        self._reports = ranks.exchange([kernels.name, *kernels.warnings])

    def abilities(self) -> Abilities:
        """Of the group: any rank's kernels may have fallen back."""
        runs_on = "; ".join(dict.fromkeys(name for name, *_ in self._reports))
        warnings = [f"rank {rank}: {text}" for rank, (_, *texts) in enumerate(self._reports) if rank for text in texts]
        own = super().abilities()
        return own._replace(runs_on=runs_on, warnings=[*own.warnings, *warnings], rank_pids=self._ranks.pids)

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        width = self.config.vocab_size
        is_ours = self._indices([token // width == self._ranks.rank for token in tokens])
        return self._ranks.sum(super()._embed([token % width for token in tokens]) * is_ours[:, None])

    def _logits(self, x: Tensor) -> Tensor:
        part = super()._logits(x)
        return torch.cat(self._ranks.gather(part), dim=1) if len(x) else part.repeat(1, self._ranks.size)
