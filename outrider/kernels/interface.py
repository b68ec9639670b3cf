"""What a back end provides. `reference.py` defines what each operation means.

A back end builds operations from weights, so it is free to store weights and KV as suits it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from outrider.kernels.layout import RowLayout

INT8_GROUP = 64
"""How many consecutive inputs share one int8 scale."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class LinearSpec:
    """`norm`, then `weight` and `bias`, then, if `gated`, SiLU(first half) * second half."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False
    int8: bool = False
    exact_for: Tensor | None = None  # [inputs]: an input whose rounding error int8 cancels, with a term of rank one

    def probe(self) -> Tensor:
        """The direction in which the weights see `exact_for`: a unit vector, or zeros."""
        if self.exact_for is None:
            return torch.zeros(self.weight.shape[1])
        seen = self.exact_for.float().cpu() * (self.norm.weight.float() if self.norm else 1)
        return torch.nn.functional.normalize(seen.nan_to_num(0, 0, 0), dim=0)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    pages: int
    dtype: torch.dtype  # of the checkpoint
    rotary: Tensor | None = None  # [positions, 2 (cosines, sines), head_dim / 2], float32, on the device
    window: int | None = None  # how many positions a token sees, counting its own
    sinks: int = 0  # how many of those are the sequence's first; no tree may be deeper than the rest
    q_norm: Norm | None = None
    k_norm: Norm | None = None


class DrawRule(NamedTuple):
    temperature: float = 0.0  # 0 is greedy, and ignores the rest
    top_p: float = 1.0
    top_k: int = 0
    noise_key: int = 0
    min_p: float = 0.0


class Draw(NamedTuple):
    token: int
    confidence: float  # the token's softmax share of the noisy scores; NaN if the logits allow no draw


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs], plus `residual`."""


class Attention(Protocol):
    """One layer's attention, with that layer's paged KV cache in 16 bits."""

    keys: Tensor
    values: Tensor

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        """Norm and rotate, store each row's key and value in its slot, and attend.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim] and may be overwritten.
        """

    def copy_slots(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy keys and values between slots. Every source is read before any slot is written."""


class Kernels(Protocol):
    name: str
    device: torch.device

    def activation_dtype(self, checkpoint: torch.dtype) -> torch.dtype: ...

    def bytes_per_weight(self, checkpoint: torch.dtype, int8: bool) -> float: ...

    def linear(self, spec: LinearSpec) -> Linear: ...

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def draw(self, logits: Tensor, rules: Sequence[DrawRule]) -> list[Draw]:
        """For each row: argmax(logits after temperature, top-k, top-p and min-p + keyed Gumbel noise)."""
