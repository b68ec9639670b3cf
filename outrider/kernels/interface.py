"""What a back end provides. `reference.py` defines what each operation means.

A back end builds operations from weights, so it is free to store weights and KV as suits it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.layout import RowLayout, Span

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

    def direction(self) -> Tensor:
        """The direction in which the weights see `exact_for`: a unit vector, or zeros."""
        if self.exact_for is None:
            return torch.zeros(self.weight.shape[1])
        seen = self.exact_for.float().cpu() * (self.norm.weight.float().cpu() if self.norm else 1)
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


@dataclass(frozen=True)
class StepSpec:
    """A model's layers, as a function of [rows, width] that returns its output and the `taps` asked of it."""

    compute: Callable[[Tensor, RowLayout, Collection[int]], dict[int, Tensor]]
    width: int
    dtype: torch.dtype
    pages: int
    max_len: int
    taps: Collection[int] = ()  # those that will usually be asked for
    agree: Callable[[bool], bool] = bool  # whether something holds on every rank that runs it
    layers: Sequence[Sequence[object]] = ()  # what `compute` runs: of each, the operations in the order of a `Layer`

    def eagerly(self, x: Tensor, spans: Sequence[Span], taps: Collection[int]) -> dict[int, Tensor]:
        return self.compute(x, RowLayout.of(spans, x.device), taps)


class RowEdit(NamedTuple):
    """What the logits pipeline does to one row, in this order."""

    bias: Tensor | None = None  # [vocab], float32
    counts: Tensor | None = None  # [2 (in the prompt, in the output), vocab], float32; without them, no penalties
    path: Sequence[int] = ()  # drafted tokens, which count as output too
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    allowed: NDArray[np.bool_] | None = None  # [vocab]


class DrawRule(NamedTuple):
    temperature: float = 0.0  # 0 is greedy, and ignores the rest
    top_p: float = 1.0
    top_k: int = 0
    noise_key: int = 0
    min_p: float = 0.0


class Draws(NamedTuple):
    """[rows, count]: each row's draw, and then its runners-up."""

    tokens: Tensor  # int32
    confidences: Tensor  # softmax shares of the noisy scores; NaN if the scores allow no draw


class Guesses(NamedTuple):
    """The nodes of a tree that can be accepted. Node i + 1 has `tokens[i]` and hangs from `parents[i]`."""

    root: int  # node i's draw has the index root + i
    tokens: Sequence[int]
    parents: Sequence[int]


Step = Callable[[Tensor, Sequence[Span], Collection[int]], dict[int, Tensor]]
Mover = Callable[[Tensor, Tensor], None]
"""Copies keys and values from slots to slots. Every source is read before any slot is written."""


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


class Kernels(Protocol):
    """But for the reference's, no operation waits for the device."""

    name: str
    device: torch.device
    warnings: list[str]

    def activation_dtype(self, checkpoint: torch.dtype) -> torch.dtype: ...

    def bytes_per_weight(self, checkpoint: torch.dtype, int8: bool) -> float: ...

    def linear(self, spec: LinearSpec) -> Linear: ...

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def mover(self, layers: Sequence[Attention]) -> Mover: ...

    def step(self, spec: StepSpec) -> Step: ...

    def process(self, logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None = None) -> Tensor:
        """Float32 scores [rows, vocab]. For a reduced vocabulary, `columns` has each token's logit, or -1."""

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        """For each row: argmax(scores after temperature, top-k, top-p and min-p + keyed Gumbel noise)."""

    def accept(self, draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
        """[trees, depth + 1]: the nodes of each accepted path from the root, the last one repeated.

        A child is accepted when it is the token that was drawn at its parent.
        """
