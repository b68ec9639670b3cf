"""The tuned, row-invariant CPU back end: the Python face of the C in `csrc/`.

C takes bare addresses, so this file checks every shape, and keeps alive every tensor that C refers to.
"""

import contextlib
import mmap
import struct
from array import array
from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels import _native
from outrider.kernels.interface import DrawRule, Draws, Mover, Step, StepSpec
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.operations import Attention, AttentionSpec, LinearSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import INT8_GROUP, WeightFormat
from outrider.pages import PAGE_SIZE

# These mirror csrc/ops.h.
_PANEL = 16
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
_DRAW_RULE = struct.Struct("<ffiQf")

_ARENA_BYTES = 256 << 20
_MOST_FUSED_ROWS = 32


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _norm_weight(norm: Norm | None, width: int) -> Tensor | None:
    return None if norm is None else norm.weight.to(torch.float32, copy=True).reshape(width)


def _check(x: Tensor, rows: int, width: int) -> None:
    if x.shape != (rows, width) or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 [{rows}, {width}], got {x.dtype} {list(x.shape)}")


def _into_panels(rows: Tensor, gated: bool) -> Tensor:
    """[gate and up, or just one; panels; their share of a panel's rows; columns], padded to whole panels."""
    parts: Tensor = rows.unflatten(0, (2 if gated else 1, -1))
    per_panel = _PANEL // len(parts)
    if padding := -parts.shape[1] % per_panel:
        parts = functional.pad(parts, (0, 0, 0, padding))
    return torch.unflatten(parts, 1, (-1, per_panel))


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
        self.inputs = spec.weight.values.shape[1]
        self.outputs = spec.weight.values.shape[0] // (2 if spec.gating else 1)
        self._norm = _norm_weight(spec.norm, self.inputs)
        self._bias = None
        if spec.bias is not None:
            bias = spec.bias.to(torch.float32, copy=True).view(len(spec.weight.values), 1)
            self._bias = _into_panels(bias, bool(spec.gating)).transpose(0, 1).contiguous()

        source = _into_panels(spec.weight.values, bool(spec.gating)).flatten(0, 2).contiguous()
        if padding := -self.inputs % INT8_GROUP:
            source = functional.pad(source, (0, padding))
        stored = _FORMATS[torch.int8 if spec.weight.format is WeightFormat.INT8 else source.dtype]
        self._packed = arena.take(round(source.numel() * spec.weight.format.bytes_per_weight(source.dtype)))
        shape = (source.shape[0] // _PANEL, source.shape[1] // INT8_GROUP, bool(spec.gating))
        self._direction, self._correction = functional.pad(spec.direction(), (0, padding)), torch.zeros(len(source))
        packed, rank_one = self._packed.data_ptr(), (self._direction.data_ptr(), self._correction.data_ptr())
        _native.pack(self._set, source.data_ptr(), packed, _FORMATS[source.dtype], stored, *shape, *rank_one)
        self.description = _native.describe_linear(
            *(packed, _address(self._bias), *rank_one, stored, self.inputs, self.outputs, bool(spec.gating)),
            *(_address(self._norm), spec.norm.eps if spec.norm else 0.0),
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        _check(x, rows, self.inputs)
        if residual is not None:
            _check(residual, rows, self.outputs)
        out = x.new_empty((rows, self.outputs))
        _native.linear(self._set, self.description, x.data_ptr(), rows, _address(residual), out.data_ptr())
        return out


class CpuAttention:
    def __init__(self, spec: AttentionSpec, instruction_set: int) -> None:
        self._set = instruction_set
        self._rotary, self.pages = spec.rotary, spec.pages
        self.inputs, self.outputs = (spec.heads + 2 * spec.kv_heads) * spec.head_dim, spec.heads * spec.head_dim
        self.positions = 2**31 if spec.rotary is None else len(spec.rotary)
        if spec.rotary is not None:
            _check(spec.rotary.view(self.positions, -1), self.positions, spec.head_dim)
        self._norms = [_norm_weight(norm, spec.head_dim) for norm in (spec.q_norm, spec.k_norm)]
        # Keys are stored transposed, so that a page's 16 scores are 16 lanes.
        value_width = spec.head_dim + -spec.head_dim % _PANEL
        self.keys = torch.empty((spec.kv_heads, spec.pages, spec.head_dim, PAGE_SIZE), dtype=torch.float16)
        self.values = torch.empty((spec.kv_heads, spec.pages, PAGE_SIZE, value_width), dtype=torch.float16)
        self.description = _native.describe_attention(
            *map(_address, (self.keys, self.values)),
            *(spec.pages, spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.sinks),
            *map(_address, (spec.rotary, *self._norms)),
            spec.q_norm.eps if spec.q_norm else 0.0,
        )

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        rows = layout.addresses[0]
        _check(qkv, rows, self.inputs)
        self.check(layout)
        out = qkv.new_empty((rows, self.outputs))
        _native.attention(self._set, self.description, layout.addresses, qkv.data_ptr(), out.data_ptr())
        return out

    def check(self, layout: RowLayout) -> None:
        if layout.last_page >= self.pages or layout.last_position >= self.positions:
            raise ValueError(f"page {layout.last_page} or position {layout.last_position} is out of range")


class _CpuMover:
    def __init__(self, layers: Sequence[CpuAttention]) -> None:
        self._layers, self._table = layers, _table(layers)
        self._slots = min(layer.pages for layer in layers) * PAGE_SIZE

    def __call__(self, sources: Tensor, destinations: Tensor) -> None:
        slots = array("q", [*sources.tolist(), *destinations.tolist()])
        if len(slots) != 2 * len(sources) or not all(0 <= slot < self._slots for slot in slots):
            raise ValueError(f"expected as many destinations as sources, all below {self._slots}")
        first, count = slots.buffer_info()[0], len(sources)
        _native.move(self._table.buffer_info()[0], len(self._layers), first, first + count * slots.itemsize, count)


class _CpuStep:
    """All layers in one call. A long pass has nothing to gain from that, and must be seen to make progress."""

    def __init__(self, spec: StepSpec, operations: Sequence[CpuLinear | CpuAttention], instruction_set: int) -> None:
        self._spec, self._set, self._table = spec, instruction_set, _table(operations)
        for first in range(0, len(operations), 5):
            qkv, attention, output, gate_up, down = layer = operations[first : first + 5]
            kinds = [type(each) for each in layer] == [CpuLinear, CpuAttention, CpuLinear, CpuLinear, CpuLinear]
            outputs = [spec.width, qkv.outputs, attention.outputs, output.outputs, gate_up.outputs]
            if (
                not kinds
                or [each.inputs for each in layer] != outputs
                or {output.outputs, down.outputs} != {spec.width}
            ):
                raise ValueError("a layer is not as csrc/layers.c runs it")
        attentions = [each for each in operations if isinstance(each, CpuAttention)]
        self._strictest = {min(attentions, key=lambda a: a.pages), min(attentions, key=lambda a: a.positions)}

    def __call__(self, x: Tensor, spans: Sequence[Span], taps: Collection[int]) -> dict[int, Tensor]:
        count = len(self._spec.layers)
        if len(x) > _MOST_FUSED_ROWS or any(tap < count for tap in taps):
            return self._spec.eagerly(x, spans, taps)
        layout, x = RowLayout.of(spans, x.device), x.clone()
        _check(x, layout.addresses[0], self._spec.width)
        for attention in self._strictest:
            attention.check(layout)
        _native.layers(self._set, self._table.buffer_info()[0], count, layout.addresses, x.data_ptr())
        return {count: x}


def _table(operations: Sequence[CpuLinear | CpuAttention]) -> "array[int]":
    return array("Q", b"".join(operation.description for operation in operations))


class CpuKernels(ReferenceKernels):
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        available = _native.instruction_sets()
        self._set = available.index(instruction_set) if instruction_set else 0
        self._arena = _Arena()
        self.name = f"cpu-{available[self._set]}"
        _native.grow_pool(threads)

    def bytes_per_weight(self, checkpoint: torch.dtype, format: WeightFormat) -> float:
        return format.bytes_per_weight(checkpoint)

    def linear(self, spec: LinearSpec) -> CpuLinear:
        return CpuLinear(spec, self._set, self._arena)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> CpuAttention:
        return CpuAttention(spec, self._set)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        return _CpuMover(cast(Sequence[CpuAttention], layers))

    def step(self, spec: StepSpec) -> Step:
        """A shard wraps its matrices in sums over the ranks, which only Python can run."""
        operations = [operation for layer in spec.layers for operation, _, _ in layer]
        ours = [operation for operation in operations if isinstance(operation, CpuLinear | CpuAttention)]
        return _CpuStep(spec, ours, self._set) if ours and len(ours) == len(operations) else spec.eagerly

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        rows, vocab = scores.shape
        if rows != len(rules) or scores.dtype is not torch.float32 or scores.stride(1) != 1:
            raise ValueError(f"expected {len(rules)} rows of float32 scores, got {scores.dtype} {list(scores.shape)}")
        packed = array("B", b"".join(_DRAW_RULE.pack(*rule) for rule in rules))
        draws = Draws(torch.empty((rows, count), dtype=torch.int32), torch.empty((rows, count)))
        sizes = (rows, vocab, scores.stride(0), count)
        _native.draw(self._set, scores.data_ptr(), *sizes, packed.buffer_info()[0], *map(_address, draws))
        return draws
