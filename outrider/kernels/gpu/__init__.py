"""The GPU back end, in Triton. With TRITON_INTERPRET=1 it also runs on a CPU, slowly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.kernels.gpu import draw as draw_kernels
from outrider.kernels.gpu import logits as logits_kernels
from outrider.kernels.gpu.attention import TritonAttention
from outrider.kernels.gpu.delta_net import TritonDeltaNet
from outrider.kernels.gpu.experts import TritonExperts
from outrider.kernels.gpu.linear import TritonLinear
from outrider.kernels.gpu.rowwise import TritonAddNorm, TritonGate
from outrider.kernels.gpu.slots import TritonMover
from outrider.kernels.interface import Draws, Masks, Mover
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
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.sampling import SampledRows, SamplingTable


class TritonKernels(ReferenceKernels):
    """No operation reads more of a layout than its tensors and their shapes, so a CUDA graph can replay them all.

    It stores KV as the reference does, so that any one operation can fall back to that.
    """

    queues_work = True

    def __init__(self, device: torch.device, deterministic: bool = False) -> None:
        super().__init__(device)
        self.name = "triton-deterministic" if deterministic else "triton"
        self._deterministic = deterministic

    def linear(self, spec: LinearSpec) -> Linear:
        return TritonLinear(spec, self.device, self.activation_dtype(spec.weight.values.dtype), self._deterministic)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        return TritonAttention(spec, self.device, self.activation_dtype(spec.dtype), self._deterministic, shared)

    def experts(self, spec: ExpertsSpec) -> Experts:
        dtype = self.activation_dtype(spec.down[0].weight.values.dtype)
        return TritonExperts(spec, self.device, dtype, self._deterministic)

    def delta_net(self, spec: DeltaNetSpec) -> DeltaNet:
        return TritonDeltaNet(spec, self.device, self.activation_dtype(spec.convolution.dtype))

    def add_norm(self, spec: AddNormSpec) -> AddNorm:
        return TritonAddNorm(spec, self.device)

    def gate(self, spec: GateSpec) -> Gate:
        return TritonGate(spec)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        return TritonMover(layers)

    def process(
        self, logits: Tensor, rows: SampledRows, vocab: int, columns: Tensor | None = None, masks: Masks | None = None
    ) -> Tensor:
        return logits_kernels.process(logits, rows, vocab, columns, masks)

    def count(self, table: SamplingTable, slots: Tensor, tokens: Tensor) -> None:
        logits_kernels.count(table, slots, tokens)

    def draw(self, scores: Tensor, rows: SampledRows, count: int = 1) -> Draws:
        return draw_kernels.draw(scores, rows.table.entries, rows.slots, rows.keys, count, rows.filters)

    def accept(self, draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
        return logits_kernels.accept(draws, tokens, parents, bounds, length)
