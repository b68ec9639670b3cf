"""The back end that says what each operation means: plain torch, on any device, and slow.

It is not row-invariant, because torch picks its summation order by shape.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.interface import INT8_GROUP, AttentionSpec, Draw, DrawRule, LinearSpec, Norm
from outrider.kernels.layout import RowLayout
from outrider.kernels.noise import gumbel_noise
from outrider.pages import PAGE_SIZE


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 steps [outputs, groups, INT8_GROUP] and their bfloat16 scales [outputs, groups, 1]."""
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
    exact = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=2.0**-100)
    scales = (exact.view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32)  # rounded up
    return (groups / scales).round().to(torch.int8), scales.bfloat16()


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def _moved(norm: Norm | None, device: torch.device) -> Norm | None:
    return norm and Norm(norm.weight.to(device, copy=True), norm.eps)


class ReferenceLinear:
    def __init__(self, spec: LinearSpec, device: torch.device, dtype: torch.dtype) -> None:
        weight = spec.weight.to(device)
        self._int8 = spec.int8
        if spec.int8:
            self._weight, self._scales = quantize(weight)
            self._probe = spec.probe().to(device)
            self._correction = (weight - self._dequantized()) @ self._probe
        else:
            self._weight = weight.to(dtype, copy=True)
        self._bias = None if spec.bias is None else spec.bias.to(device, dtype, copy=True)
        self._norm = _moved(spec.norm, device)
        self._gated = spec.gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight = self._dequantized().addr(self._correction, self._probe) if self._int8 else self._weight
        y = functional.linear(rms_norm(x, self._norm), weight.to(x.dtype), self._bias)
        if self._gated:
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        return y if residual is None else y + residual

    def _dequantized(self) -> Tensor:
        return (self._weight * self._scales.float()).flatten(1)[:, : len(self._probe)]


class ReferenceAttention:
    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = spec
        self._q_norm, self._k_norm = _moved(spec.q_norm, device), _moved(spec.k_norm, device)
        stored = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
        shape = (spec.pages * PAGE_SIZE, spec.kv_heads, spec.head_dim)
        self.keys = torch.empty(shape, dtype=stored, device=device)
        self.values = torch.empty(shape, dtype=stored, device=device)

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        spec = self._spec
        q, k, v = qkv.unflatten(1, (-1, spec.head_dim)).split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        q = rms_norm(q, self._q_norm)
        k = self._rotate(rms_norm(k, self._k_norm), layout.positions)
        largest = torch.finfo(self.keys.dtype).max
        self.keys[layout.slots] = k.clamp(-largest, largest).to(self.keys.dtype)
        self.values[layout.slots] = v.clamp(-largest, largest).to(self.values.dtype)

        outputs = []
        first = 0
        for table, span in zip(layout.page_tables, layout.spans, strict=True):
            count = span.rows
            rows = slice(first, first + count)
            entries = torch.arange(span.start + count, device=q.device)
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
            weights = (scores / spec.head_dim**0.5).masked_fill(~visible[:, seen], -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hre,ehd->rhd", weights.to(q.dtype), values).flatten(1))
            first += count
        return torch.cat(outputs)

    def copy_slots(self, sources: Tensor, destinations: Tensor) -> None:
        self.keys[destinations] = self.keys[sources]
        self.values[destinations] = self.values[sources]

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        if self._spec.rotary is None:
            return x
        cosines, sines = self._spec.rotary[positions, None].unbind(2)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=-1).to(x.dtype)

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


def filtered_scores(logits: Tensor, rule: DrawRule) -> Tensor:
    """One row's logits after temperature, which must not be 0, and the filters."""
    scores = (logits - logits.max()) / rule.temperature
    if 0 < rule.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(rule.top_k).values[-1], -torch.inf)
    if rule.top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(0).cumsum(0) < rule.top_p).sum().clamp(max=len(scores) - 1)
        scores = scores.masked_fill(scores < ranked[last], -torch.inf)
    if rule.min_p > 0:
        scores = scores.masked_fill(scores < math.log(rule.min_p), -torch.inf)
    return scores


def _noisy_scores(logits: Tensor, rule: DrawRule) -> Tensor:
    if rule.temperature == 0:
        return logits
    return filtered_scores(logits, rule) + gumbel_noise(rule.noise_key, torch.arange(len(logits), device=logits.device))


class ReferenceKernels:
    name = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def activation_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else checkpoint

    def bytes_per_weight(self, checkpoint: torch.dtype, int8: bool) -> float:
        return 1 + 2 / INT8_GROUP if int8 else self.activation_dtype(checkpoint).itemsize

    def linear(self, spec: LinearSpec) -> ReferenceLinear:
        return ReferenceLinear(spec, self.device, self.activation_dtype(spec.weight.dtype))

    def attention(self, spec: AttentionSpec) -> ReferenceAttention:
        return ReferenceAttention(spec, self.device, self.activation_dtype(spec.dtype))

    def draw(self, logits: Tensor, rules: Sequence[DrawRule]) -> list[Draw]:
        if not rules:
            return []
        scores = torch.stack([_noisy_scores(row, rule) for row, rule in zip(logits.float(), rules, strict=True)])
        return list(map(Draw, scores.argmax(1).tolist(), scores.softmax(1).amax(1).tolist()))
