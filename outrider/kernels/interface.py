"""What a back end provides. `reference/` defines what each operation means.

A back end builds operations from weights, so it is free to store weights and KV as suits it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.layout import Layout, Span, upload_layouts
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
from outrider.kernels.sampling import SampledRows, SamplingTable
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


class StagedPass(NamedTuple):
    """A pass whose layouts are on the device."""

    run: Callable[[Tensor], dict[int, Tensor]]  # from its input rows; the results last until the step's next pass
    extras: Sequence[Tensor]  # what was uploaded along with the layouts, which lasts as long


class Step:
    """Runs a model's layers. This one launches each operation from Python, and subclasses do better."""

    def __init__(self, spec: StepSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device

    def __call__(self, x: Tensor, spans: Sequence[Span], taps: Collection[int]) -> dict[int, Tensor]:
        return self.stage(spans, taps).run(x)

    def stage(self, spans: Sequence[Span], taps: Collection[int], extras: Sequence[NDArray[Any]] = ()) -> StagedPass:
        """`extras` are vectors and matrices of integers, which travel in the same transfer."""
        layouts, uploaded = upload_layouts(spans, self.spec.groups, self.device, extras)
        return StagedPass(lambda x: self.compute(x, layouts, taps), uploaded)

    def compute(self, x: Tensor, layouts: Sequence[Layout], taps: Collection[int] = ()) -> dict[int, Tensor]:
        return self.spec.compute(x, layouts, taps)


class Draws(NamedTuple):
    """[rows, count]: each row's draw, and then its runners-up."""

    tokens: Tensor  # int32
    confidences: Tensor  # softmax shares of the noisy scores; NaN if the scores allow no draw


Masks = Mapping[int, NDArray[np.bool_]]
"""By row, the tokens that are allowed, for the rows that do not allow all."""

Mover = Callable[[Tensor, Tensor], None]
"""Copies keys and values from slots to slots. Every source is read before any slot is written."""


class Kernels(Protocol):
    """No operation waits for the device, except in the reference back end."""

    name: str
    device: torch.device
    warnings: list[str]
    queues_work: bool  # its operations run while the host goes on, so a wait for a result is dear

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

    def graph(self, compute: Callable[[], Tensor], fill: Callable[[int], None]) -> Callable[[], Tensor]:
        """`compute` as one launch, if the back end can do that. Its result lasts until the next such launch.

        It may read only tensors that stay where they are. `fill` gives those the sample values of a seed, for a check.
        """

    def process(
        self, logits: Tensor, rows: SampledRows, vocab: int, columns: Tensor | None = None, masks: Masks | None = None
    ) -> Tensor:
        """Float32 scores [rows, vocab], after each row's bias, penalties and mask. They may share the logits' memory.

        For a reduced vocabulary, `columns` has each token's logit, or -1.
        """

    def count(self, table: SamplingTable, slots: Tensor, tokens: Tensor) -> None:
        """Count each token as output of the request in its slot, which must have penalties."""

    def draw(self, scores: Tensor, rows: SampledRows, count: int = 1) -> Draws:
        """For each row: argmax(scores after temperature, top-k, top-p and min-p + keyed Gumbel noise)."""

    def accept(self, draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
        """[trees, length]: the rows of each accepted path from the root, the last one repeated. All are int32.

        Tree t has the rows from `bounds[t]` to `bounds[t + 1]`, of which the first is its root. A row is accepted if
        its token is the one that was drawn at its parent. Parents count from the root, and -1 is never accepted.
        """
