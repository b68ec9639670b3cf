"""The operations that layers are made of: for each, the spec from which a back end builds it, and how it is called.

`reference/` defines what they compute. All take and return [rows, width], and those that end with a `residual` add it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from outrider.kernels.layout import RowLayout, StateLayout
from outrider.kernels.weights import Weight


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    eps: float


class Gating(NamedTuple):
    """g * sigmoid(g * (slope + cubic * g²)) * (u + offset), where g = min(gate, limit) and u = clamp(up, ±limit).

    This one formula covers SiLU, the tanh approximation of GELU, and the clamped SwiGLU of gpt-oss.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Gating()
GELU_TANH = Gating(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class LinearSpec:
    """`norm`, then `weight` and `bias`, then `gating` of the second half by the first, then `scale`."""

    weight: Weight
    bias: Tensor | None = None
    norm: Norm | None = None
    gating: Gating | None = None
    scale: float = 1.0
    exact_for: Tensor | None = None  # [inputs]: an input whose rounding error int8 cancels, with a term of rank one

    @property
    def inputs(self) -> int:
        return self.weight.values.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.weight.values) // (2 if self.gating else 1)

    def direction(self) -> Tensor:
        """The direction in which the weights see `exact_for`: a unit vector, or zeros."""
        if self.exact_for is None:
            return torch.zeros(self.inputs)
        seen = self.exact_for.float().cpu() * (self.norm.weight.float().cpu() if self.norm else 1)
        return torch.nn.functional.normalize(seen.nan_to_num(0, 0, 0), dim=0)


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    pages: int
    dtype: torch.dtype  # of the checkpoint
    rotary: Tensor | None = None  # [positions, 2 (cosines, sines), pairs], float32, on the device
    window: int | None = None  # how many positions a token sees, counting its own
    sinks: int = 0  # how many of those are the sequence's first; no tree may be deeper than the rest
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None  # the three have the same eps
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    rotary_distance: int | None = None  # pair i is dimensions i and i + this, if it is not head_dim / 2
    sink_logits: Tensor | None = None  # [heads]: one more score in each softmax, not scaled, which has no value
    kv_layer: int | None = None  # an earlier layer whose keys and values it reads, having none of its own
    fp8_cache: bool = False  # keys and values are stored in float8 e4m3: clamped to 448, and not scaled

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim) if self.scale is None else self.scale

    @property
    def pair_distance(self) -> int:
        """Dimensions that are in no pair are not rotated."""
        return self.rotary_distance or self.head_dim // 2

    @property
    def inputs(self) -> int:
        return (self.heads + (2 * self.kv_heads if self.kv_layer is None else 0)) * self.head_dim


class Attention(Protocol):
    """One layer's attention, with that layer's paged KV cache in 16 bits or in 8."""

    keys: Tensor
    values: Tensor

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        """Norm and rotate, store each row's key and value in its slot, and attend.

        `qkv` holds the queries, keys and values, or only the queries if the cache is shared. It may be overwritten.
        """


@dataclass(frozen=True)
class ExpertsSpec:
    """Each row goes through the MLPs of its `top_k` best experts, and their results are mixed by a softmax.

    From one expert to the next, `gate_up` differs only in its weight and bias, and `down` in those and `exact_for`.
    """

    gate_up: Sequence[LinearSpec]
    down: Sequence[LinearSpec]  # with no norm, gating or scale
    top_k: int  # of two experts with the same score, the earlier is the better
    renormalize: bool  # the softmax is over the chosen experts, and not over all
    scales: Tensor  # [experts], float32: a factor for each expert's result
    counter: Tensor  # one int32 on the device, to which each call adds how many experts it used


class Experts(Protocol):
    def __call__(self, x: Tensor, scores: Tensor, layout: RowLayout, residual: Tensor | None = None) -> Tensor:
        """`scores` are the router's, [rows, experts]. The layout only tells which rows are padding."""


@dataclass(frozen=True)
class DeltaNetSpec:
    """Linear attention by the gated delta rule, from its convolution to its gated norm."""

    key_heads: int
    value_heads: int  # consecutive ones share a key head
    key_dim: int
    value_dim: int
    convolution: Tensor  # [channels, taps], the newest input's tap last
    decay_rates: Tensor  # [value_heads]: exp(A_log)
    decay_bias: Tensor  # [value_heads]: dt_bias
    norm: Norm  # [value_dim]
    slots: int  # how many states it holds
    max_nodes: int  # of a tree, counting its root

    @property
    def channels(self) -> int:
        """The queries, keys and values, which go through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def inputs(self) -> int:
        """Those channels, the output gate z, and b and a, which set each value head's step size and decay."""
        return self.channels + self.outputs + 2 * self.value_heads

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim


class DeltaNet(Protocol):
    """One layer's linear attention, with that layer's states in float32.

    A slot has a sequence's state before the root of its latest tree, and the inputs of that tree's nodes. A call first
    advances the state over the nodes that were accepted since, then over its own plain rows. Each node of its own tree
    is then computed by the same recurrence along the node's path, from that state, which stays as it is.
    """

    pools: Sequence[Tensor]  # all that it stores, each indexed by slot

    def __call__(self, x: Tensor, layout: StateLayout) -> Tensor: ...


@dataclass(frozen=True)
class AddNormSpec:
    """(norm(x) + residual) * scale, for models that norm a block's output."""

    norm: Norm
    scale: float = 1.0


class AddNorm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class GateSpec:
    """x * sigmoid(gate), or else `gating` with x as its `up`."""

    width: int
    gate_width: int  # the same, or 1
    gating: Gating | None = None


class Gate(Protocol):
    def __call__(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Columns:
    """A copy of some of the columns. It needs no back end, so it is its own spec."""

    start: int
    width: int

    def __call__(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.start + self.width].contiguous()
