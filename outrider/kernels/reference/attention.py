"""Paged attention over trees."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import Attention, AttentionSpec
from outrider.kernels.reference.linear import copy_norm, rms_norm
from outrider.pages import PAGE_SIZE


def rotate(x: Tensor, rotary: Tensor, distance: int | None = None) -> Tensor:
    """`rotary` is [..., 2 (cosines, sines), pairs], and pair i is dimensions i and i + `distance`."""
    (cosines, sines), pairs = rotary.unbind(-2), rotary.shape[-1]
    distance = distance or x.shape[-1] // 2
    low, between, high, rest = x.tensor_split([pairs, distance, distance + pairs], dim=-1)
    return torch.cat([low * cosines - high * sines, between, high * cosines + low * sines, rest], dim=-1)


class ReferenceAttention:
    keys: Tensor
    values: Tensor

    def __init__(
        self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype, shared: Attention | None = None
    ) -> None:
        self._spec = spec
        self._q_norm, self._k_norm, self._v_norm = (
            copy_norm(norm, device) for norm in (spec.q_norm, spec.k_norm, spec.v_norm)
        )
        self._sink_logits = None if spec.sink_logits is None else spec.sink_logits.to(device, torch.float32, copy=True)
        stored = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
        if spec.fp8_cache:
            stored = torch.float8_e4m3fn
        shape = (spec.pages * PAGE_SIZE, spec.kv_heads, spec.head_dim)
        self.keys = shared.keys if shared else torch.empty(shape, dtype=stored, device=device)
        self.values = shared.values if shared else torch.empty(shape, dtype=stored, device=device)

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        spec, heads = self._spec, qkv.unflatten(1, (-1, self._spec.head_dim))
        q = rms_norm(heads[:, : spec.heads], self._q_norm)
        if spec.kv_layer is None:
            k, v = heads[:, spec.heads :].chunk(2, dim=1)
            k, v = self._rotate(rms_norm(k, self._k_norm), layout.positions), rms_norm(v, self._v_norm)
            largest = torch.finfo(self.keys.dtype).max
            self.keys[layout.slots] = k.clamp(-largest, largest).to(self.keys.dtype)
            self.values[layout.slots] = v.clamp(-largest, largest).to(self.values.dtype)

        outputs = []
        for table, (first, end) in zip(layout.page_tables, itertools.pairwise(layout.row_starts.tolist()), strict=True):
            rows = slice(first, end)
            reach = int(layout.contexts[rows].max()) + 32 * layout.masks.shape[1]
            entries = torch.arange(min(reach, len(table) * PAGE_SIZE), device=q.device)
            visible = self._visible(layout, rows, entries)
            seen = visible.any(0)  # the pages of the others may be evicted
            slots = (table[entries // PAGE_SIZE] * PAGE_SIZE + entries % PAGE_SIZE)[seen]
            keys, values = (
                pool[slots].to(q.dtype).repeat_interleave(spec.heads // spec.kv_heads, dim=1)
                for pool in (self.keys, self.values)
            )
            positions = layout.positions[rows]
            scores = torch.einsum("rhd,ehd->hre", self._rotate(q[rows], positions), keys).float()
            if spec.window and spec.sinks:  # they seem to sit just before the window
                shifted = self._rotate(q[rows], positions.clamp(max=spec.window - 1))
                scores[..., : spec.sinks] = torch.einsum("rhd,ehd->hre", shifted, keys[: spec.sinks])
            weights = self._softmax((scores * spec.score_scale).masked_fill(~visible[:, seen], -torch.inf))
            outputs.append(torch.einsum("hre,ehd->rhd", weights.to(q.dtype), values).flatten(1))
        return torch.cat(outputs)

    def _softmax(self, scores: Tensor) -> Tensor:
        """`scores` is [heads, rows, entries]."""
        if self._sink_logits is None:
            return scores.softmax(-1)
        sinks = self._sink_logits[:, None, None].expand(-1, scores.shape[1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        if self._spec.rotary is None:
            return x
        return rotate(x, self._spec.rotary[positions, None], self._spec.pair_distance).to(x.dtype)

    def _visible(self, layout: RowLayout, rows: slice, entries: Tensor) -> Tensor:
        """[rows, entries]: whether a row sees an entry."""
        nodes = entries - layout.contexts[rows, None]
        masks = functional.pad(layout.masks[rows], (0, 1))  # a last word of zeros, for entries past the tree
        words = masks.gather(1, (nodes // 32).clamp(0, masks.shape[1] - 1))
        visible = (nodes < 0) | (words >> nodes % 32 & 1).bool()
        if self._spec.window is not None:
            positions = visible.cumsum(1) - 1
            recent = self._spec.window - self._spec.sinks
            visible &= (positions < self._spec.sinks) | (positions > layout.positions[rows, None] - recent)
        return visible
