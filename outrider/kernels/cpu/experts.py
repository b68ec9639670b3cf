"""A mixture of experts, each of which is a pair of packed matrices."""

import torch
from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.cpu.linear import Arena, CpuLinear, InputVectors
from outrider.kernels.cpu.native import NativeOperation, OperationTable, address, float_copy
from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import ExpertsSpec


def _check_matrices(matrices: list[CpuLinear], count: int, inputs: int, outputs: int) -> None:
    shapes = {(matrix.widths["x"], matrix.outputs, matrix.stored_type) for matrix in matrices}
    if len(matrices) != count or shapes != {(inputs, outputs, matrices[0].stored_type)}:
        raise ValueError(f"expected {count} experts of one format, each with {inputs} inputs and {outputs} outputs")


class CpuExperts(NativeOperation):
    parameters = ("x", "second", "layout", "residual")

    def __init__(self, spec: ExpertsSpec, instruction_set: int, arena: Arena) -> None:
        count = len(spec.gate_up)
        if not 0 < spec.top_k <= count:
            raise ValueError(f"a row cannot choose {spec.top_k} of {count} experts")
        if spec.counter.dtype is not torch.int32 or spec.counter.numel() != 1:
            raise ValueError("the counter of used experts must be one int32")
        first = spec.gate_up[0]
        vectors = InputVectors.of(first)
        gate_up = [CpuLinear(expert, instruction_set, arena, vectors) for expert in spec.gate_up]
        down = [CpuLinear(expert, instruction_set, arena) for expert in spec.down]
        _check_matrices(gate_up, count, first.inputs, first.outputs)
        _check_matrices(down, count, first.outputs, first.inputs)

        self._gate_up, self._down = OperationTable(gate_up), OperationTable(down)
        self._scales, self._counter = float_copy(spec.scales, count), spec.counter
        description = _native.describe(
            "experts",
            gate_up=self._gate_up.address,
            down=self._down.address,
            experts=count,
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            scales=address(self._scales),
            counter=address(self._counter),
        )
        super().__init__(instruction_set, description, {"x": first.inputs, "second": count}, first.inputs)

    def __call__(self, x: Tensor, scores: Tensor, layout: RowLayout, residual: Tensor | None = None) -> Tensor:
        """A batch on a CPU has no padding, so the layout is not needed."""
        return self._run(x, scores, residual)
