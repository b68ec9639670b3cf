"""Linear layers: a norm, a matrix product with its bias and residual, and a gated activation.

The product is the vendor's, unless the weights are int8 or it has to be row-invariant. Ours never splits the inputs
among programs, so with one tile shape each output is summed in one order, whatever the batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.operations import LinearSpec
from outrider.kernels.weights import INT8_GROUP, WeightFormat

_FEW_ROWS = 32


class _Tile(NamedTuple):
    rows: int
    outputs: int
    num_warps: int
    num_stages: int


_NARROW = _Tile(16, 32, num_warps=2, num_stages=5)  # many programs, to keep memory busy
_WIDE = _Tile(64, 128, num_warps=8, num_stages=3)
_INVARIANT = _Tile(64, 64, num_warps=4, num_stages=3)


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    direction: tl.tensor,
    normed: tl.tensor,
    along: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row: its RMS norm if there is a `weight`, and its component along `direction` if there is one."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    if weight is not None:
        squares = tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            part = tl.load(x + row * WIDTH + start + lanes, start + lanes < WIDTH, 0).to(tl.float32)
            squares += part * part
        scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + lanes
        values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        if weight is not None:
            values *= scale * tl.load(weight + columns, columns < WIDTH, 0)
            tl.store(normed + row * WIDTH + columns, values, columns < WIDTH)
        if direction is not None:
            products += values * tl.load(direction + columns, columns < WIDTH, 0)
    if direction is not None:
        tl.store(along + row, tl.sum(products))


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    along: tl.tensor,
    correction: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """With `scales`, the weights are int8. Whole numbers are exact in 16 bits, so a group is scaled after its sum."""
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)
    is_row, is_output, lanes = rows < row_count, outputs < OUTPUTS, tl.arange(0, GROUP)
    x += rows[:, None] * INPUTS + lanes[None, :]
    weight += outputs[None, :] * PADDED + lanes[:, None]
    sums = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, PADDED, GROUP):
        left = tl.load(x + start, is_row[:, None] & (start + lanes < INPUTS)[None, :], 0)
        right = tl.load(weight + start, is_output[None, :] & (start + lanes < PADDED)[:, None], 0).to(left.dtype)
        if scales is not None:
            scale = tl.load(scales + start // GROUP * OUTPUTS + outputs, is_output, 0).to(tl.float32)
            sums += tl.dot(left, right, input_precision="ieee") * scale[None, :]
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")

    if scales is not None:
        sums += tl.load(along + rows, is_row, 0)[:, None] * tl.load(correction + outputs, is_output, 0)[None, :]
    if bias is not None:
        sums += tl.load(bias + outputs, is_output, 0).to(tl.float32)[None, :]
    places, inside = rows[:, None] * OUTPUTS + outputs[None, :], is_row[:, None] & is_output[None, :]
    if residual is not None:
        sums += tl.load(residual + places, inside, 0).to(tl.float32)
    tl.store(out + places, sums, inside)


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


class TritonLinear:
    def __init__(self, spec: LinearSpec, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self._outputs, self._inputs = spec.weight.values.shape
        self._gated, self._deterministic = bool(spec.gating), deterministic
        self._norm = None if spec.norm is None else spec.norm.weight.to(device, torch.float32, copy=True)
        self._eps = spec.norm.eps if spec.norm else 0.0
        self._bias = None if spec.bias is None else spec.bias.to(device, dtype, copy=True)
        self._scales = self._direction = self._correction = None
        if spec.weight.format is WeightFormat.INT8:
            steps, scales, self._correction = spec.weight.quantized(spec.direction().to(device))
            self._weight, self._scales = steps.flatten(1), scales[:, :, 0].T.contiguous()
            self._direction = spec.direction().to(device)
        else:
            self._weight = spec.weight.values.to(device, dtype, copy=True).contiguous()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        width = self._outputs // 2 if self._gated else self._outputs
        if not len(x):
            return x.new_empty((0, width))
        x, along = self._normed(x.contiguous())
        if not self._gated:
            return self._product(x, along, None if residual is None else residual.contiguous())
        out = x.new_empty((len(x), width))
        _gate[len(x), triton.cdiv(width, 1024)](self._product(x, along, None), out, width, 1024)
        return out if residual is None else out + residual

    def _normed(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        normed = x if self._norm is None else torch.empty_like(x)
        along = None if self._direction is None else x.new_empty(len(x), dtype=torch.float32)
        if self._norm is not None or along is not None:
            block = min(4096, triton.next_power_of_2(self._inputs))
            _norm[(len(x),)](x, self._norm, self._direction, normed, along, self._eps, self._inputs, block, num_warps=8)
        return normed, along

    def _product(self, x: Tensor, along: Tensor | None, residual: Tensor | None) -> Tensor:
        if self._scales is None and not self._deterministic:
            addends = [addend for addend in (residual, self._bias) if addend is not None]
            return torch.addmm(sum(addends[1:], addends[0]), x, self._weight.T) if addends else x @ self._weight.T
        tile = _INVARIANT if self._deterministic else _NARROW if len(x) <= _FEW_ROWS else _WIDE
        out = x.new_empty((len(x), self._outputs))
        _multiply[triton.cdiv(len(x), tile.rows), triton.cdiv(self._outputs, tile.outputs)](
            *(x, self._weight, self._scales, along, self._correction, self._bias, residual, out, len(x)),
            *(self._inputs, self._weight.shape[1], self._outputs, tile.rows, tile.outputs, INT8_GROUP),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        return out
