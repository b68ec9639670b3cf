"""What a back end provides. `reference/` defines what each operation means.

A back end builds operations from weights, so it is free to store weights and KV as suits it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.layout import Layout, Span, layouts_of
from outrider.kernels.operations import (
    AddNorm,
    AddNormSpec,
    Attention,
    AttentionSpec,
    DeltaNet,
    DeltaNetSpec,
    Experts,
    ExpertsSpec,
    Gate,
    GateSpec,
    Linear,
    LinearSpec,
)
from outrider.kernels.program import Instruction, Operation
from outrider.kernels.weights import WeightFormat
from outrider.pages import CacheGroup


@dataclass(frozen=True)
class StepSpec:
    """A model's layers, as a function of [rows, width] that returns its output and the `taps` asked of it."""

    compute: Callable[[Tensor, Sequence[Layout], Collection[int]], dict[int, Tensor]]
    width: int
    dtype: torch.dtype
    groups: Sequence[CacheGroup]  # `compute` takes a layout for each
    max_len: int
    taps: Collection[int] = ()  # the hidden states that will usually be asked for
    agree: Callable[[bool], bool] = bool  # whether something holds on every rank that runs it
    # If given, the instructions that `compute` runs for each layer. Its output then has the key len(layers).
    layers: Sequence[Sequence[Instruction[Operation]]] = ()

    def eagerly(self, x: Tensor, spans: Sequence[Span], taps: Collection[int]) -> dict[int, Tensor]:
        return self.compute(x, layouts_of(spans, self.groups, x.device), taps)


class RowEdit(NamedTuple):
    """What the logits pipeline does to one row, in this order."""

    bias: Tensor | None = None  # [vocab], float32
    counts: Tensor | None = None  # [2 (in the prompt, in the output), vocab], float32; None for no penalties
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


class Kernels(Protocol):
    """No operation waits for the device, except in the reference back end."""

    name: str
    device: torch.device
    warnings: list[str]

    def activation_dtype(self, checkpoint: torch.dtype) -> torch.dtype: ...

    def bytes_per_weight(self, checkpoint: torch.dtype, format: WeightFormat) -> float: ...

    def linear(self, spec: LinearSpec) -> Linear: ...

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        """`shared` is the attention of `spec.kv_layer`."""

    def experts(self, spec: ExpertsSpec) -> Experts: ...

    def delta_net(self, spec: DeltaNetSpec) -> DeltaNet: ...

    def add_norm(self, spec: AddNormSpec) -> AddNorm: ...

    def gate(self, spec: GateSpec) -> Gate: ...

    def mover(self, layers: Sequence[Attention]) -> Mover:
        """For the layers of one cache group, whose heads may differ in number and size."""

    def step(self, spec: StepSpec) -> Step: ...

    def process(self, logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None = None) -> Tensor:
        """Float32 scores [rows, vocab]. For a reduced vocabulary, `columns` has each token's logit, or -1."""

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        """For each row: argmax(scores after temperature, top-k, top-p and min-p + keyed Gumbel noise)."""

    def accept(self, draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
        """[trees, depth + 1]: the nodes of each accepted path from the root, the last one repeated.

        A child is accepted when it is the token that was drawn at its parent.
        """
