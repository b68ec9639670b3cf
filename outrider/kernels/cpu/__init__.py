"""The tuned, row-invariant CPU back end: the Python side of the C in `csrc/`.

The C takes bare addresses, so this package checks every shape and index, and keeps alive every tensor that C refers to.
"""

import struct
from array import array
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.cpu.attention import CpuAttention, CpuMover
from outrider.kernels.cpu.delta_net import CpuDeltaNet
from outrider.kernels.cpu.elementwise import CpuAddNorm, CpuGate
from outrider.kernels.cpu.experts import CpuExperts
from outrider.kernels.cpu.linear import Arena, CpuLinear
from outrider.kernels.cpu.native import address
from outrider.kernels.cpu.step import CpuStep, runs_natively
from outrider.kernels.interface import DrawRule, Draws, Mover, Step, StepSpec
from outrider.kernels.operations import (
    AddNormSpec,
    Attention,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    LinearSpec,
)
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import WeightFormat

_DRAW_RULE = struct.Struct("<ffiQf")  # as in csrc/ops.h


class CpuKernels(ReferenceKernels):
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        available = _native.instruction_sets()
        self._set = available.index(instruction_set) if instruction_set else 0
        self._arena = Arena()
        self.name = f"cpu-{available[self._set]}"
        _native.grow_pool(threads)

    def bytes_per_weight(self, checkpoint: torch.dtype, format: WeightFormat) -> float:
        return format.bytes_per_weight(checkpoint)

    def linear(self, spec: LinearSpec) -> CpuLinear:
        return CpuLinear(spec, self._set, self._arena)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> CpuAttention:
        return CpuAttention(spec, self._set, shared)

    def experts(self, spec: ExpertsSpec) -> CpuExperts:
        return CpuExperts(spec, self._set, self._arena)

    def delta_net(self, spec: DeltaNetSpec) -> CpuDeltaNet:
        return CpuDeltaNet(spec, self._set)

    def add_norm(self, spec: AddNormSpec) -> CpuAddNorm:
        return CpuAddNorm(spec, self._set)

    def gate(self, spec: GateSpec) -> CpuGate:
        return CpuGate(spec, self._set)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        return CpuMover(cast(Sequence[CpuAttention], layers))

    def step(self, spec: StepSpec) -> Step:
        return CpuStep(spec, self._set) if runs_natively(spec) else spec.eagerly

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        rows, vocab = scores.shape
        if rows != len(rules) or scores.dtype is not torch.float32 or scores.stride(1) != 1:
            raise ValueError(f"expected {len(rules)} rows of float32 scores, got {scores.dtype} {list(scores.shape)}")
        packed_rules = array("B", b"".join(_DRAW_RULE.pack(*rule) for rule in rules))
        draws = Draws(torch.empty((rows, count), dtype=torch.int32), torch.empty((rows, count)))
        _native.draw(
            self._set,
            address(scores),
            rows,
            vocab,
            scores.stride(0),
            count,
            packed_rules.buffer_info()[0],
            address(draws.tokens),
            address(draws.confidences),
        )
        return draws
