"""What all operations share on their way into C."""

from array import array
from collections.abc import Iterable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.layout import Layout
from outrider.kernels.operations import Norm

PANEL = 16
"""As in csrc/ops.h: how many columns are stored together."""

OPERANDS = ("x", "second", "residual", "layout")
"""What an operation can be called with, in the order of csrc/program.h."""


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def float_copy(tensor: Tensor, *shape: int) -> Tensor:
    """A contiguous float32 copy of a tensor that must have this shape."""
    if tensor.shape != shape:
        raise ValueError(f"expected a tensor of the shape {list(shape)}, got {list(tensor.shape)}")
    return torch.empty(shape, dtype=torch.float32).copy_(tensor)


def norm_weight(norm: Norm | None, width: int) -> Tensor | None:
    return None if norm is None else float_copy(norm.weight, width)


def check_rows(x: Tensor, rows: int, width: int) -> None:
    if x.shape != (rows, width) or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 [{rows}, {width}], got {x.dtype} {list(x.shape)}")


class NativeOperation:
    """An operation that C runs, alone or as an instruction of a pass. It keeps alive every tensor that C refers to."""

    parameters: ClassVar[tuple[str, ...]]  # the `OPERANDS` that its arguments are, in order

    def __init__(self, instruction_set: int, description: bytes, widths: Mapping[str, int], outputs: int) -> None:
        """`widths` has those of the operands that are tensors, but for the residual, which is as wide as the output."""
        self._set = instruction_set
        self.description = description
        self.widths = {**widths, "residual": outputs}
        self.outputs = outputs

    def _run(
        self, x: Tensor, second: Tensor | None = None, residual: Tensor | None = None, layout: Layout | None = None
    ) -> Tensor:
        addresses = None if layout is None else layout.addresses
        rows = x.shape[0] if addresses is None else addresses[0]
        check_rows(x, rows, self.widths["x"])
        if second is not None:
            check_rows(second, rows, self.widths["second"])
        if residual is not None:
            check_rows(residual, rows, self.outputs)
        out = x.new_empty((rows, self.outputs))
        _native.run_operation(
            self._set, self.description, rows, x.data_ptr(), address(second), address(residual), addresses, address(out)
        )
        return out


class OperationTable:
    """An array of operations as C reads it."""

    def __init__(self, operations: Iterable[NativeOperation]) -> None:
        self.operations = list(operations)
        self._words = array("Q", b"".join(operation.description for operation in self.operations))
        self.address = self._words.buffer_info()[0]

    def __len__(self) -> int:
        return len(self.operations)
