"""Norms and gates. A program works within one row, so they are row-invariant."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.operations import AddNormSpec, GateSpec, Gating, Norm

_NORM_BLOCK = 4096
_GATE_BLOCK = 1024


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    directions: tl.tensor,
    choices: tl.tensor,
    along: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row. With a `weight`, `out` gets (norm(x) + residual) * scale.

    With `directions`, `along` gets the result's component along the one that `choices` names, or else the first.
    """
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    if weight is not None:
        squares = tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            part = tl.load(x + row * WIDTH + start + lanes, start + lanes < WIDTH, 0).to(tl.float32)
            squares += part * part
        inverse_rms = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    if choices is not None:
        directions += tl.maximum(tl.load(choices + row), 0) * WIDTH
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + lanes
        inside = columns < WIDTH
        values = tl.load(x + row * WIDTH + columns, inside, 0).to(tl.float32)
        if weight is not None:
            values *= inverse_rms * tl.load(weight + columns, inside, 0)
            if residual is not None:
                values += tl.load(residual + row * WIDTH + columns, inside, 0).to(tl.float32)
            values *= scale
            tl.store(out + row * WIDTH + columns, values, inside)
        if directions is not None:
            products += values * tl.load(directions + columns, inside, 0)
    if directions is not None:
        tl.store(along + row, tl.sum(products))


@triton.jit
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    GATING: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    up = tl.load(x + row * X_STRIDE + columns, inside, 0).to(tl.float32)
    if GATE_WIDTH == 1:
        gate = tl.load(gates + row * GATE_STRIDE).to(tl.float32)
    else:
        gate = tl.load(gates + row * GATE_STRIDE + columns, inside, 0).to(tl.float32)
    if GATING is None:
        result = up * tl.sigmoid(gate)
    else:
        gate = tl.minimum(gate, GATING.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -GATING.limit, GATING.limit, tl.PropagateNan.ALL)
        result = gate * tl.sigmoid(gate * (GATING.slope + GATING.cubic * gate * gate)) * (up + GATING.offset)
    result *= scale
    if residual is not None:
        result += tl.load(residual + row * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, result, inside)


def contiguous(residual: Tensor | None) -> Tensor | None:
    return None if residual is None else residual.contiguous()


def float32_norm(norm: Norm | None, device: torch.device) -> Norm | None:
    return norm and Norm(norm.weight.to(device, torch.float32, copy=True), norm.eps)


def normalize(
    x: Tensor,
    norm: Norm | None,
    *,
    residual: Tensor | None = None,
    scale: float = 1.0,
    directions: Tensor | None = None,
    choices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The rows after `norm`, if there is one, and their components along `directions`, if there are any."""
    x = x.contiguous()
    out = x if norm is None else torch.empty_like(x)
    along = None if directions is None else x.new_empty(len(x), dtype=torch.float32)
    if len(x) and (norm is not None or directions is not None):
        block = min(_NORM_BLOCK, triton.next_power_of_2(x.shape[1]))
        _norm[(len(x),)](
            x=x,
            weight=norm.weight if norm else None,
            residual=contiguous(residual),
            out=out,
            directions=directions,
            choices=None if directions is None else choices,
            along=along,
            eps=float(norm.eps if norm else 0),
            scale=float(scale),
            WIDTH=x.shape[1],
            BLOCK=block,
            num_warps=max(1, block // 512),
        )
    return out, along


def apply_gate(
    x: Tensor, gates: Tensor, gating: Gating | None, scale: float = 1.0, residual: Tensor | None = None
) -> Tensor:
    """`x` and `gates` may be slices of wider rows."""
    out = x.new_empty(x.shape)
    rows, width = x.shape
    if rows:
        _gate[rows, triton.cdiv(width, _GATE_BLOCK)](
            x=x,
            gates=gates,
            residual=contiguous(residual),
            out=out,
            scale=float(scale),
            GATING=gating and Gating(*map(float, gating)),
            X_STRIDE=x.stride(0),
            GATE_STRIDE=gates.stride(0),
            WIDTH=width,
            GATE_WIDTH=gates.shape[1],
            BLOCK=_GATE_BLOCK,
        )
    return out


class TritonAddNorm:
    def __init__(self, spec: AddNormSpec, device: torch.device) -> None:
        self._norm, self._scale = float32_norm(spec.norm, device), spec.scale

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out, _ = normalize(x, self._norm, residual=residual, scale=self._scale)
        return out


class TritonGate:
    def __init__(self, spec: GateSpec) -> None:
        self._gating = spec.gating

    def __call__(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        return apply_gate(x.contiguous(), gate.contiguous(), self._gating, residual=residual)
