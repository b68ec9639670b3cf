"""Matrices, packed into the panels that csrc/ops.h describes."""

import contextlib
import mmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels import _native
from outrider.kernels.cpu.native import PANEL, NativeOperation, address, float_copy, norm_weight
from outrider.kernels.operations import SILU, LinearSpec
from outrider.kernels.weights import INT8_GROUP, WeightFormat

_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}  # as in csrc/ops.h
_ARENA_BYTES = 256 << 20


class Arena:
    """Memory on huge pages, where the system has them, so that streaming the weights rarely misses the TLB."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            block = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(block, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken


class InputVectors(NamedTuple):
    """The vectors that a matrix applies to its input. The first matrices of all of a layer's experts share them."""

    norm: Tensor | None
    direction: Tensor  # padded to whole groups

    @classmethod
    def of(cls, spec: LinearSpec) -> "InputVectors":
        direction = functional.pad(float_copy(spec.direction(), spec.inputs), (0, -spec.inputs % INT8_GROUP))
        return cls(norm_weight(spec.norm, spec.inputs), direction)


def _into_panels(rows: Tensor, gated: bool) -> Tensor:
    """[gate and up, or just one; panels; their share of a panel's rows; columns], padded to whole panels."""
    parts: Tensor = rows.unflatten(0, (2 if gated else 1, -1))
    per_panel = PANEL // len(parts)
    if padding := -parts.shape[1] % per_panel:
        parts = functional.pad(parts, (0, 0, 0, padding))
    return torch.unflatten(parts, 1, (-1, per_panel))


class CpuLinear(NativeOperation):
    parameters = ("x", "residual")

    def __init__(
        self, spec: LinearSpec, instruction_set: int, arena: Arena, vectors: InputVectors | None = None
    ) -> None:
        """`vectors` are those of another matrix with the same inputs, norm and `exact_for`."""
        weight, gated = spec.weight.values, spec.gating is not None
        self.vectors = vectors or InputVectors.of(spec)
        self.stored_type = torch.int8 if spec.weight.format is WeightFormat.INT8 else weight.dtype
        self._bias = None
        if spec.bias is not None:
            bias = float_copy(spec.bias, len(weight))[:, None]
            self._bias = _into_panels(bias, gated).transpose(0, 1).contiguous()

        source = _into_panels(weight, gated).flatten(0, 2).contiguous()
        if padding := -spec.inputs % INT8_GROUP:
            source = functional.pad(source, (0, padding))
        if len(self.vectors.direction) != source.shape[1]:
            raise ValueError("matrices that share their norm must have the same inputs")
        self._packed = arena.take(round(source.numel() * spec.weight.format.bytes_per_weight(source.dtype)))
        self._correction = torch.zeros(len(source), dtype=torch.float32)
        _native.pack(
            instruction_set,
            address(source),
            address(self._packed),
            _FORMATS[source.dtype],
            _FORMATS[self.stored_type],
            source.shape[0] // PANEL,
            source.shape[1] // INT8_GROUP,
            gated,
            address(self.vectors.direction),
            address(self._correction),
        )
        description = _native.describe(
            "linear",
            weights=address(self._packed),
            bias=address(self._bias),
            direction=address(self.vectors.direction),
            correction=address(self._correction),
            format=_FORMATS[self.stored_type],
            inputs=spec.inputs,
            outputs=spec.outputs,
            norm=address(self.vectors.norm),
            eps=spec.norm.eps if spec.norm else 0.0,
            scale=spec.scale,
            gated=gated,
            gating=spec.gating or SILU,
        )
        super().__init__(instruction_set, description, {"x": spec.inputs}, spec.outputs)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(x, residual=residual)
