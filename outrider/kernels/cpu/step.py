"""A pass in one call: a model's instructions, translated for the interpreter in csrc/program.c."""

import itertools
from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.cpu.attention import CpuAttention, PageLimits
from outrider.kernels.cpu.delta_net import CpuDeltaNet, StateLimits
from outrider.kernels.cpu.elementwise import CpuColumns
from outrider.kernels.cpu.native import OPERANDS, NativeOperation, OperationTable, address, check_rows, round_up
from outrider.kernels.interface import Step, StepSpec
from outrider.kernels.layout import Layout
from outrider.kernels.operations import Columns
from outrider.kernels.program import HIDDEN, INPUT, Instruction, Operation, layout_name

_MOST_ROWS = 32
"""A longer pass gains nothing from being one call, and the worker must be able to report its progress by the layer."""

_ABSENT = -1


def runs_natively(spec: StepSpec) -> bool:
    """Not so for a shard, whose sums over the ranks only Python can run."""
    operations = [instruction.operation for layer in spec.layers for instruction in layer]
    return bool(operations) and all(isinstance(operation, NativeOperation | Columns) for operation in operations)


class _Value(NamedTuple):
    buffer: int
    width: int


class _Translation:
    """Replaces the names in instructions with the numbers of buffers and layouts, and checks every width."""

    def __init__(self, spec: StepSpec, instruction_set: int) -> None:
        self._set = instruction_set
        self._groups = {layout_name(group): group for group in range(len(spec.groups))}
        self.values = {INPUT: _Value(0, spec.width)}
        self.operations: list[NativeOperation] = []
        self.indices = array("i")
        self.limits: set[tuple[int, PageLimits | StateLimits]] = set()  # each with the group whose layout must obey it
        self.buffers = 1
        self.widest = spec.width

    def add(self, instruction: Instruction[Operation]) -> None:
        operation = self._native_operation(instruction)
        names = dict(zip(operation.parameters, instruction.inputs, strict=False))
        if len(names) < len(instruction.inputs) or not set(operation.parameters) <= {*names, "residual"}:
            raise ValueError(f"{type(operation).__name__} cannot be called with {instruction.inputs}")
        self.operations.append(operation)
        self.indices.extend(self._index(operation, operand, names.get(operand)) for operand in OPERANDS)
        if isinstance(operation, CpuAttention | CpuDeltaNet):
            self.limits.add((self._groups[names["layout"]], operation.limits))

        # The name's old value still holds its buffer here, so an output never overlaps an input.
        taken = {value.buffer for value in self.values.values()}
        buffer = next(buffer for buffer in itertools.count() if buffer not in taken)
        self.values[instruction.output] = _Value(buffer, operation.outputs)
        self.indices.append(buffer)
        self.buffers = max(self.buffers, buffer + 1)
        self.widest = max(self.widest, operation.outputs)

    def _native_operation(self, instruction: Instruction[Operation]) -> NativeOperation:
        if isinstance(instruction.operation, Columns):
            return CpuColumns(instruction.operation, self.values[instruction.inputs[0]].width, self._set)
        assert isinstance(instruction.operation, NativeOperation)
        return instruction.operation

    def _index(self, operation: NativeOperation, operand: str, name: str | None) -> int:
        if name is None:
            return _ABSENT
        if operand == "layout":
            return self._groups[name]
        value, expected = self.values[name], operation.widths[operand]
        if value.width != expected:
            raise ValueError(f"{type(operation).__name__} needs a width of {expected}, and '{name}' has {value.width}")
        return value.buffer


class CpuStep(Step):
    def __init__(self, spec: StepSpec, instruction_set: int) -> None:
        super().__init__(spec, torch.device("cpu"))
        self._set = instruction_set
        self._program = _Translation(spec, instruction_set)
        for instruction in itertools.chain.from_iterable(spec.layers):
            self._program.add(instruction)
        self._table = OperationTable(self._program.operations)

    def compute(self, x: Tensor, layouts: Sequence[Layout], taps: Collection[int] = ()) -> dict[int, Tensor]:
        spec, program, last = self.spec, self._program, len(self.spec.layers)
        rows = x.shape[0]
        if rows > _MOST_ROWS or any(tap < last for tap in taps):
            return spec.compute(x, layouts, taps)
        check_rows(x, len(layouts[0].masks), spec.width)
        for group, limits in program.limits:
            limits.check(layouts[group])

        buffers = x.new_empty((program.buffers, round_up(rows * program.widest, 16)))
        buffers[0, : x.numel()] = x.view(-1)
        _native.run_program(
            self._set,
            len(self._table),
            self._table.address,
            program.indices.buffer_info()[0],
            rows,
            [layout.addresses for layout in layouts],
            address(buffers),
            buffers.shape[1],
        )
        result = program.values[HIDDEN]
        return {last: buffers[result.buffer, : rows * result.width].view(rows, result.width)}
