"""The operations that have no matrix and no cache."""

from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.cpu.native import NativeOperation, address, float_copy
from outrider.kernels.operations import SILU, AddNormSpec, Columns, GateSpec


class CpuAddNorm(NativeOperation):
    parameters = ("x", "residual")

    def __init__(self, spec: AddNormSpec, instruction_set: int) -> None:
        width = len(spec.norm.weight)
        self._norm = float_copy(spec.norm.weight, width)
        description = _native.describe(
            "add_norm", width=width, norm=address(self._norm), eps=spec.norm.eps, scale=spec.scale
        )
        super().__init__(instruction_set, description, {"x": width}, width)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(x, residual=residual)


class CpuGate(NativeOperation):
    parameters = ("x", "second", "residual")

    def __init__(self, spec: GateSpec, instruction_set: int) -> None:
        if spec.gate_width not in (1, spec.width):
            raise ValueError(f"a gate of width {spec.gate_width} cannot gate rows of width {spec.width}")
        description = _native.describe(
            "gate",
            width=spec.width,
            gate_width=spec.gate_width,
            has_gating=spec.gating is not None,
            gating=spec.gating or SILU,
        )
        super().__init__(instruction_set, description, {"x": spec.width, "second": spec.gate_width}, spec.width)

    def __call__(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(x, gate, residual)


class CpuColumns(NativeOperation):
    """`Columns` as an instruction of a pass, in which the width of its input is known."""

    parameters = ("x",)

    def __init__(self, columns: Columns, inputs: int, instruction_set: int) -> None:
        if not 0 <= columns.start < columns.start + columns.width <= inputs:
            raise ValueError(f"{columns} is out of range for rows of width {inputs}")
        description = _native.describe("columns", inputs=inputs, start=columns.start, width=columns.width)
        super().__init__(instruction_set, description, {"x": inputs}, columns.width)
