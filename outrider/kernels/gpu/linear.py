"""Linear layers: a norm, a matrix product with its bias and residual, and a gated activation.

The product is cuBLAS's, unless the weights are int8 or it has to be row-invariant. Ours never splits the inputs
among programs, so with one tile shape each output is summed in one order, whatever the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gpu.rowwise import apply_gate, contiguous, float32_norm, normalize
from outrider.kernels.operations import LinearSpec
from outrider.kernels.weights import INT8_GROUP, WeightFormat

_GROUP = tl.constexpr(INT8_GROUP)
_FEW_ROWS = 32


class Tile(NamedTuple):
    rows: int
    outputs: int
    num_warps: int
    num_stages: int


_NARROW = Tile(16, 32, num_warps=2, num_stages=5)  # many programs, to keep memory busy
_WIDE = Tile(64, 128, num_warps=8, num_stages=3)
_INVARIANT = Tile(64, 64, num_warps=4, num_stages=3)


def tile_for(rows: int, deterministic: bool) -> Tile:
    if deterministic:
        return _INVARIANT
    return _NARROW if rows <= _FEW_ROWS else _WIDE


class Matrices(NamedTuple):
    """The weights of linear layers of one shape, stacked. Each is indexed first by the layer."""

    weights: Tensor  # [outputs, inputs], where int8 pads the inputs to whole groups
    biases: Tensor | None = None  # [outputs]
    # These are for int8 only.
    scales: Tensor | None = None  # [groups, outputs]
    corrections: Tensor | None = None  # [outputs]
    directions: Tensor | None = None  # [inputs]

    @classmethod
    def of(cls, specs: Sequence[LinearSpec], device: torch.device, dtype: torch.dtype) -> "Matrices":
        """It copies one layer at a time, so that the device never holds all of them twice."""
        stacked: dict[str, Tensor] = {}
        for index, spec in enumerate(specs):
            if spec.weight.format is WeightFormat.INT8:
                direction = spec.direction().to(device)
                steps, scales, correction = spec.weight.quantized(direction)
                parts = {"weights": steps.flatten(1), "scales": scales[:, :, 0].T}
                parts |= {"corrections": correction, "directions": direction}
            else:
                parts = {"weights": spec.weight.values.to(dtype)}
            if spec.bias is not None:
                parts["biases"] = spec.bias.to(dtype)
            for name, part in parts.items():
                if index == 0:
                    stacked[name] = part.new_empty((len(specs), *part.shape), device=device)
                stacked[name][index] = part
        return cls(**stacked)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    along: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    matrices: tl.tensor,
    matrix: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Some rows of `x` times some outputs of one of the `Matrices`, plus its bias.

    Int8 steps are exact in 16-bit floats, so a group is scaled after it has been summed.
    """
    GROUPS: tl.constexpr = (INPUTS + _GROUP - 1) // _GROUP
    STRIDE: tl.constexpr = INPUTS if matrices.scales is None else GROUPS * _GROUP
    is_output, lanes = outputs < OUTPUTS, tl.arange(0, _GROUP)
    stacked_outputs = matrix * OUTPUTS + outputs
    x += rows[:, None] * INPUTS + lanes[None, :]
    weights = matrices.weights + stacked_outputs[None, :] * STRIDE + lanes[:, None]
    sums = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
    for group in range(GROUPS):
        start = group * _GROUP
        left = tl.load(x + start, is_row[:, None] & (start + lanes < INPUTS)[None, :], 0)
        right = tl.load(weights + start, is_output[None, :] & (start + lanes < STRIDE)[:, None], 0).to(left.dtype)
        if matrices.scales is not None:
            scales = tl.load(matrices.scales + (matrix * GROUPS + group) * OUTPUTS + outputs, is_output, 0)
            sums += tl.dot(left, right, input_precision="ieee") * scales.to(tl.float32)[None, :]
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")

    if matrices.scales is not None:
        corrections = tl.load(matrices.corrections + stacked_outputs, is_output, 0)
        sums += tl.load(along + rows, is_row, 0)[:, None] * corrections[None, :]
    if matrices.biases is not None:
        sums += tl.load(matrices.biases + stacked_outputs, is_output, 0).to(tl.float32)[None, :]
    return sums


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x: tl.tensor,
    along: tl.tensor,
    matrices: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    row_count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)
    is_row = rows < row_count
    sums = multiply_tile(x, along, rows, is_row, matrices, 0, outputs, INPUTS, OUTPUTS) * scale
    places, inside = rows[:, None] * OUTPUTS + outputs[None, :], is_row[:, None] & (outputs < OUTPUTS)[None, :]
    if residual is not None:
        sums += tl.load(residual + places, inside, 0).to(tl.float32)
    tl.store(out + places, sums, inside)


class TritonLinear:
    def __init__(self, spec: LinearSpec, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self._matrices = Matrices.of([spec], device, dtype)
        self._norm = float32_norm(spec.norm, device)
        self._gating, self._scale, self._outputs = spec.gating, float(spec.scale), spec.outputs
        self._deterministic = deterministic

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not len(x):
            return x.new_empty((0, self._outputs))
        x, along = normalize(x, self._norm, directions=self._matrices.directions)
        if not self._gating:
            return self._product(x, along, self._scale, residual)
        gate, up = self._product(x, along, 1.0, None).chunk(2, dim=1)
        return apply_gate(up, gate, self._gating, self._scale, residual)

    def _cublas_product(self, x: Tensor, scale: float, residual: Tensor | None) -> Tensor:
        weight, biases = self._matrices.weights[0].T, self._matrices.biases
        if residual is not None:
            addend = residual if biases is None else residual.add(biases[0], alpha=scale)
            return torch.addmm(addend, x, weight, alpha=scale)
        if biases is not None:
            return torch.addmm(biases[0], x, weight, beta=scale, alpha=scale)
        return x @ weight if scale == 1 else (x @ weight).mul_(scale)

    def _product(self, x: Tensor, along: Tensor | None, scale: float, residual: Tensor | None) -> Tensor:
        if self._matrices.scales is None and not self._deterministic:
            return self._cublas_product(x, scale, residual)
        tile, outputs = tile_for(len(x), self._deterministic), self._matrices.weights.shape[1]
        out = x.new_empty((len(x), outputs))
        _multiply[triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.outputs)](
            x=x,
            along=along,
            matrices=self._matrices,
            residual=contiguous(residual),
            out=out,
            scale=scale,
            row_count=len(x),
            INPUTS=x.shape[1],
            OUTPUTS=outputs,
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        return out
