"""The tuned, row-invariant CPU back end: the Python side of the C in `csrc/`.

The C takes bare addresses, so this package checks every shape and index, and keeps alive every tensor that C refers to.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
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
from outrider.kernels.interface import Draws, Mover, Step, StepSpec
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
from outrider.kernels.sampling import SampledRows
from outrider.kernels.weights import WeightFormat

_RULE_COLUMNS = np.array([0, 2, 1, 0, 0, 3])  # of a sampling table, for `draw_rule` in csrc/ops.h; the keys replace two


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
        return CpuStep(spec, self._set) if runs_natively(spec) else Step(spec, self.device)

    def draw(self, scores: Tensor, rows: SampledRows, count: int = 1) -> Draws:
        slots, (length, vocab) = rows.slots.numpy(), scores.shape
        if length != len(slots) or scores.dtype is not torch.float32 or scores.stride(1) != 1:
            raise ValueError(f"expected {len(slots)} rows of float32 scores, got {scores.dtype} {list(scores.shape)}")
        rules = rows.table.entries.numpy().take(slots, 0).take(_RULE_COLUMNS, 1)
        words = rules.view(np.int32)
        words[:, 2], words[:, 3:5] = rules[:, 2].copy(), rows.keys.numpy()
        draws = Draws(torch.empty((length, count), dtype=torch.int32), torch.empty((length, count)))
        _native.draw(
            self._set,
            address(scores),
            length,
            vocab,
            scores.stride(0),
            count,
            rules.ctypes.data,
            address(draws.tokens),
            address(draws.confidences),
        )
        return draws

    def accept(self, draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
        """Each row points to its accepted child, or else to itself, and all the trees follow those at once."""
        numbers, starts = parents.numpy(), bounds.numpy()
        above = np.repeat(starts[:-1], starts[1:] - starts[:-1]) + numbers
        accepted = ((numbers >= 0) & (tokens.numpy() == draws.numpy()[above])).nonzero()[0][::-1]
        following = np.arange(len(numbers), dtype=np.int32)
        following[above[accepted]] = accepted  # of equal siblings, the first is written last
        paths = np.empty((len(starts) - 1, length), np.int32)
        paths[:, 0] = starts[:-1]
        for depth in range(1, length):
            paths[:, depth] = following[paths[:, depth - 1]]
        return torch.from_numpy(paths)
