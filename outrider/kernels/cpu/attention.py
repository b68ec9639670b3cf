"""Attention, and the KV cache in the form that csrc/attention.h reads."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.cpu.native import (
    PANEL,
    NativeOperation,
    OperationTable,
    address,
    check_rows,
    float_copy,
    norm_weight,
    round_up,
)
from outrider.kernels.layout import Layout, RowLayout
from outrider.kernels.operations import Attention, AttentionSpec
from outrider.pages import PAGE_SIZE


class PageLimits(NamedTuple):
    """The pages and positions that a layout may name."""

    pages: int
    positions: int

    def check(self, layout: Layout) -> None:
        if not isinstance(layout, RowLayout):
            raise TypeError("attention needs the layout of a cache group with pages")
        if layout.last_page >= self.pages or layout.last_position >= self.positions:
            raise ValueError(f"page {layout.last_page} or position {layout.last_position} is out of range")


def _check_spec(spec: AttentionSpec) -> None:
    if spec.fp8_cache:
        raise ValueError("the CPU back end keeps keys and values in float16, and has no FP8 cache")
    if spec.heads % spec.kv_heads:
        raise ValueError(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads")
    if not spec.score_scale > 0:
        raise ValueError(f"the scale of attention scores must be positive, and is {spec.score_scale}")
    if spec.rotary is not None:
        positions, pairs = len(spec.rotary), spec.rotary.shape[-1]
        check_rows(spec.rotary.view(positions, -1), positions, 2 * pairs)
        if not pairs <= spec.pair_distance <= spec.head_dim - pairs:
            raise ValueError(f"{pairs} rotary pairs, {spec.pair_distance} apart, do not fit a head of {spec.head_dim}")


def _cache(spec: AttentionSpec, shared: Attention | None) -> tuple[Tensor, Tensor]:
    # Keys are stored transposed, so that a page's 16 scores are 16 lanes.
    key_shape = (spec.kv_heads, spec.pages, spec.head_dim, PAGE_SIZE)
    value_shape = (spec.kv_heads, spec.pages, PAGE_SIZE, round_up(spec.head_dim, PANEL))
    if spec.kv_layer is None:
        return torch.empty(key_shape, dtype=torch.float16), torch.empty(value_shape, dtype=torch.float16)
    if not isinstance(shared, CpuAttention) or shared.keys.shape != key_shape:
        raise ValueError(f"layer {spec.kv_layer} has no cache of the shape that this layer reads")
    return shared.keys, shared.values


class CpuAttention(NativeOperation):
    parameters = ("x", "layout")
    keys: Tensor
    values: Tensor

    def __init__(self, spec: AttentionSpec, instruction_set: int, shared: Attention | None = None) -> None:
        _check_spec(spec)
        self.limits = PageLimits(spec.pages, 2**31 if spec.rotary is None else len(spec.rotary))
        self.keys, self.values = _cache(spec, shared)
        self._rotary = spec.rotary
        self._q_norm = norm_weight(spec.q_norm, spec.head_dim)
        self._k_norm = norm_weight(spec.k_norm, spec.head_dim)
        self._v_norm = norm_weight(spec.v_norm, spec.head_dim)
        self._sink_logits = None if spec.sink_logits is None else float_copy(spec.sink_logits, spec.heads)
        any_norm = spec.q_norm or spec.k_norm or spec.v_norm
        description = _native.describe(
            "attention",
            keys=address(self.keys),
            values=address(self.values),
            pages=spec.pages,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            shares_cache=spec.kv_layer is not None,
            window=spec.window or 0,
            sinks=spec.sinks,
            rotary=address(spec.rotary),
            pairs=0 if spec.rotary is None else spec.rotary.shape[-1],
            pair_distance=spec.pair_distance,
            q_norm=address(self._q_norm),
            k_norm=address(self._k_norm),
            v_norm=address(self._v_norm),
            sink_logits=address(self._sink_logits),
            eps=any_norm.eps if any_norm else 0.0,
            scale=spec.score_scale,
        )
        super().__init__(instruction_set, description, {"x": spec.inputs}, spec.heads * spec.head_dim)

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        self.limits.check(layout)
        return self._run(qkv, layout=layout)


class CpuMover:
    def __init__(self, layers: Sequence[CpuAttention]) -> None:
        by_cache = {address(layer.keys): layer for layer in layers}  # a cache that layers share must move only once
        self._table = OperationTable(by_cache.values())
        self._slots = min((layer.limits.pages * PAGE_SIZE for layer in layers), default=2**63)

    def __call__(self, sources: Tensor, destinations: Tensor) -> None:
        slots = array("q", [*sources.tolist(), *destinations.tolist()])
        if len(slots) != 2 * len(sources) or not all(0 <= slot < self._slots for slot in slots):
            raise ValueError(f"expected as many destinations as sources, all below {self._slots}")
        first, count = slots.buffer_info()[0], len(sources)
        _native.move(self._table.address, len(self._table), first, first + count * slots.itemsize, count)
