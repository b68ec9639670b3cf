"""A weight matrix, with the format in which a back end stores it and the way it is split across ranks."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

INT8_GROUP = 64
"""How many consecutive inputs share one int8 scale."""


class WeightFormat(enum.Enum):
    """The values are those of `--quantization`."""

    DENSE = "none"
    INT8 = "int8"

    def bytes_per_weight(self, dense: torch.dtype) -> float:
        return 1 + 2 / INT8_GROUP if self is WeightFormat.INT8 else dense.itemsize


class Split(enum.Enum):
    """Which part of a matrix each rank of a tensor-parallel group holds."""

    WHOLE = enum.auto()
    OUTPUTS = enum.auto()
    INPUTS = enum.auto()  # each rank then computes a partial sum, and the ranks add those up


class Int8Weight(NamedTuple):
    steps: Tensor  # int8 [outputs, groups, INT8_GROUP]
    scales: Tensor  # bfloat16 [outputs, groups, 1]
    correction: Tensor  # float32 [outputs]: each output's rounding error along a chosen direction of the inputs


@dataclass(frozen=True)
class Weight:
    values: Tensor  # [outputs, inputs]: this rank's part, in the checkpoint's type
    format: WeightFormat = WeightFormat.DENSE
    split: Split = Split.WHOLE

    def quantized(self, direction: Tensor) -> Int8Weight:
        """On the device of `direction`. It works in slices, so that there is never a whole float32 copy."""
        parts = []
        for rows in self.values.split(4096):
            exact = rows.to(direction.device)
            steps, scales = quantize(exact)
            parts.append((steps, scales, (exact - dequantize(steps, scales, len(direction))) @ direction))
        return Int8Weight(*map(torch.cat, zip(*parts, strict=True)))


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """The steps and scales of an `Int8Weight`."""
    groups = functional.pad(values.float(), (0, -values.shape[1] % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
    exact = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=2.0**-100)
    scales = (exact.view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32)  # rounded up to bfloat16
    return (groups / scales).round().to(torch.int8), scales.bfloat16()


def dequantize(steps: Tensor, scales: Tensor, inputs: int) -> Tensor:
    return (steps * scales.float()).flatten(1)[:, :inputs]
