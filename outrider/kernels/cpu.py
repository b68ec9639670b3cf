"""The tuned, row-invariant CPU back end: the Python face of the C in `csrc/`.

C takes bare addresses, so this file checks every shape, and keeps alive every tensor that C refers to.
"""

import contextlib
import mmap
import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels import _native
from outrider.kernels.interface import INT8_GROUP, AttentionSpec, DrawRule, Draws, LinearSpec, Norm
from outrider.kernels.layout import RowLayout
from outrider.kernels.reference import ReferenceKernels
from outrider.pages import PAGE_SIZE

# These mirror csrc/ops.h.
_PANEL = 16
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
_DRAW_RULE = struct.Struct("<ffiQf")

_ARENA_BYTES = 256 << 20


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _norm_weight(norm: Norm | None, width: int) -> Tensor | None:
    return None if norm is None else norm.weight.to(torch.float32, copy=True).reshape(width)


def _check(x: Tensor, rows: int, width: int) -> None:
    if x.shape != (rows, width) or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 [{rows}, {width}], got {x.dtype} {list(x.shape)}")


def _into_panels(rows: Tensor, gated: bool) -> Tensor:
    """Pad a matrix's rows to whole panels. A gated panel is half gate rows, half their up rows."""
    parts: Tensor = rows.unflatten(0, (2 if gated else 1, -1))
    per_panel = _PANEL // len(parts)
    if padding := -parts.shape[1] % per_panel:
        parts = functional.pad(parts, (0, 0, 0, padding))
    return torch.unflatten(parts, 1, (-1, per_panel)).transpose(0, 1).flatten(0, 2).contiguous()


class _Arena:
    """Memory on huge pages, where the system has them: streaming weights then rarely misses the TLB."""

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


class CpuLinear:
    def __init__(self, spec: LinearSpec, instruction_set: int, arena: _Arena) -> None:
        self._set = instruction_set
        self._inputs = spec.weight.shape[1]
        self._outputs = spec.weight.shape[0] // (2 if spec.gated else 1)
        self._norm = _norm_weight(spec.norm, self._inputs)
        self._norm_arguments = (_address(self._norm), spec.norm.eps if spec.norm else 0.0)
        self._bias = None
        if spec.bias is not None:
            self._bias = _into_panels(spec.bias.to(torch.float32, copy=True).view(len(spec.weight), 1), spec.gated)

        source = _into_panels(spec.weight, spec.gated)
        if padding := -self._inputs % INT8_GROUP:
            source = functional.pad(source, (0, padding))
        stored = _FORMATS[torch.int8 if spec.int8 else source.dtype]
        self._packed = arena.take(round(source.numel() * _bytes_per_weight(source.dtype, spec.int8)))
        shape = (source.shape[0] // _PANEL, source.shape[1] // INT8_GROUP)
        self._probe, self._correction = functional.pad(spec.probe(), (0, padding)), torch.zeros(len(source))
        packed, rank_one = self._packed.data_ptr(), (self._probe.data_ptr(), self._correction.data_ptr())
        _native.pack(self._set, source.data_ptr(), packed, _FORMATS[source.dtype], stored, *shape, *rank_one)
        self._matrix = (packed, _address(self._bias), *rank_one, stored, self._inputs, self._outputs, spec.gated)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        _check(x, rows, self._inputs)
        if residual is not None:
            _check(residual, rows, self._outputs)
        out = x.new_empty((rows, self._outputs))
        _native.linear(
            self._set, self._matrix, x.data_ptr(), rows, *self._norm_arguments, _address(residual), out.data_ptr()
        )
        return out


class CpuAttention:
    def __init__(self, spec: AttentionSpec, instruction_set: int) -> None:
        self._set = instruction_set
        self._spec = spec
        self._qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        self._positions = 2**31 if spec.rotary is None else len(spec.rotary)
        if spec.rotary is not None:
            _check(spec.rotary.view(self._positions, -1), self._positions, spec.head_dim)
        self._norms = [_norm_weight(norm, spec.head_dim) for norm in (spec.q_norm, spec.k_norm)]
        # Keys are stored transposed, so that a page's 16 scores are 16 lanes.
        value_width = spec.head_dim + -spec.head_dim % _PANEL
        self.keys = torch.empty((spec.kv_heads, spec.pages, spec.head_dim, PAGE_SIZE), dtype=torch.float16)
        self.values = torch.empty((spec.kv_heads, spec.pages, PAGE_SIZE, value_width), dtype=torch.float16)
        self._layer = (
            *map(_address, (self.keys, self.values)),
            *(spec.pages, spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.sinks),
            *map(_address, (spec.rotary, *self._norms)),
            spec.q_norm.eps if spec.q_norm else 0.0,
        )

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        spec, rows = self._spec, layout.addresses[0]
        _check(qkv, rows, self._qkv_width)
        if layout.last_page >= spec.pages or layout.last_position >= self._positions:
            raise ValueError(f"page {layout.last_page} or position {layout.last_position} is out of range")
        out = qkv.new_empty((rows, spec.heads * spec.head_dim))
        _native.attention(self._set, self._layer, layout.addresses, qkv.data_ptr(), out.data_ptr())
        return out

    def copy_slots(self, sources: Tensor, destinations: Tensor) -> None:
        for pool in (self.keys.transpose(2, 3), self.values):
            moved = pool[:, sources // PAGE_SIZE, sources % PAGE_SIZE]
            pool[:, destinations // PAGE_SIZE, destinations % PAGE_SIZE] = moved


def _bytes_per_weight(checkpoint: torch.dtype, int8: bool) -> float:
    return 1 + 2 / INT8_GROUP if int8 else checkpoint.itemsize


class CpuKernels(ReferenceKernels):
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        available = _native.instruction_sets()
        self._set = available.index(instruction_set) if instruction_set else 0
        self._arena = _Arena()
        self.name = f"cpu-{available[self._set]}"
        _native.grow_pool(threads)

    def bytes_per_weight(self, checkpoint: torch.dtype, int8: bool) -> float:
        return _bytes_per_weight(checkpoint, int8)

    def linear(self, spec: LinearSpec) -> CpuLinear:
        return CpuLinear(spec, self._set, self._arena)

    def attention(self, spec: AttentionSpec) -> CpuAttention:
        return CpuAttention(spec, self._set)

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        rows, vocab = scores.shape
        if rows != len(rules) or scores.dtype is not torch.float32 or scores.stride(1) != 1:
            raise ValueError(f"expected {len(rules)} rows of float32 scores, got {scores.dtype} {list(scores.shape)}")
        packed = array("B", b"".join(_DRAW_RULE.pack(*rule) for rule in rules))
        draws = Draws(torch.empty((rows, count), dtype=torch.int32), torch.empty((rows, count)))
        sizes = (rows, vocab, scores.stride(0), count)
        _native.draw(self._set, scores.data_ptr(), *sizes, packed.buffer_info()[0], *map(_address, draws))
        return draws
