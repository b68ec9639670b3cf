"""Matrix products, norms and gates."""

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.operations import AddNormSpec, GateSpec, Gating, LinearSpec, Norm
from outrider.kernels.weights import WeightFormat, dequantize


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def copy_norm(norm: Norm | None, device: torch.device) -> Norm | None:
    return norm and Norm(norm.weight.to(device, copy=True), norm.eps)


def gated(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    g, u = gate.float().clamp(max=gating.limit), up.float().clamp(-gating.limit, gating.limit)
    return (g * torch.sigmoid(g * (gating.slope + gating.cubic * g * g)) * (u + gating.offset)).to(up.dtype)


class ReferenceLinear:
    def __init__(self, spec: LinearSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._direction = spec.direction().to(device)
        self._weight = (
            spec.weight.quantized(self._direction)
            if spec.weight.format is WeightFormat.INT8
            else spec.weight.values.to(device, dtype, copy=True)
        )
        self._bias = None if spec.bias is None else spec.bias.to(device, dtype, copy=True)
        self._norm = copy_norm(spec.norm, device)
        self._gating, self._scale = spec.gating, spec.scale

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = functional.linear(rms_norm(x, self._norm), self._matrix().to(x.dtype), self._bias)
        if self._gating:
            gate, up = y.chunk(2, dim=1)
            y = gated(gate, up, self._gating)
        return y * self._scale if residual is None else y * self._scale + residual

    def _matrix(self) -> Tensor:
        if isinstance(self._weight, Tensor):
            return self._weight
        steps, scales, correction = self._weight
        return dequantize(steps, scales, len(self._direction)).addr_(correction, self._direction)


class ReferenceAddNorm:
    def __init__(self, spec: AddNormSpec, device: torch.device) -> None:
        self._norm, self._scale = copy_norm(spec.norm, device), spec.scale

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = rms_norm(x, self._norm)
        return (y if residual is None else y + residual) * self._scale


class ReferenceGate:
    def __init__(self, spec: GateSpec) -> None:
        self._gating = spec.gating

    def __call__(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        y = gated(gate, x, self._gating) if self._gating else x * torch.sigmoid(gate)
        return y if residual is None else y + residual
