"""The back end that says what each operation means: plain torch, on any device, and slow.

It is not row-invariant, because torch picks its summation order by shape.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.interface import (
    INT8_GROUP,
    Attention,
    AttentionSpec,
    DrawRule,
    Draws,
    Guesses,
    Linear,
    LinearSpec,
    Mover,
    Norm,
    RowEdit,
    Step,
    StepSpec,
)
from outrider.kernels.layout import RowLayout
from outrider.kernels.noise import gumbel_noise
from outrider.kernels.transfer import upload
from outrider.pages import PAGE_SIZE


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 steps [outputs, groups, INT8_GROUP] and their bfloat16 scales [outputs, groups, 1]."""
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
    exact = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=2.0**-100)
    scales = (exact.view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32)  # rounded up
    return (groups / scales).round().to(torch.int8), scales.bfloat16()


def quantize_on(device: torch.device, spec: LinearSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Steps, scales, and each output's error along the direction. In slices, so that no float copy is ever whole."""
    direction, parts = spec.direction().to(device), []
    for rows in spec.weight.split(4096):
        steps, scales = quantize(weight := rows.to(device))
        parts.append((steps, scales, (weight - _dequantized(steps, scales, len(direction))) @ direction))
    steps, scales, errors = map(torch.cat, zip(*parts, strict=True))
    return steps, scales, errors


def _dequantized(steps: Tensor, scales: Tensor, inputs: int) -> Tensor:
    return (steps * scales.float()).flatten(1)[:, :inputs]


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """`rotary` is [..., 2 (cosines, sines), head_dim / 2]."""
    (cosines, sines), (low, high) = rotary.unbind(-2), x.chunk(2, dim=-1)
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=-1)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def _moved(norm: Norm | None, device: torch.device) -> Norm | None:
    return norm and Norm(norm.weight.to(device, copy=True), norm.eps)


class ReferenceLinear:
    def __init__(self, spec: LinearSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._int8 = spec.int8
        if spec.int8:
            self._weight, self._scales, self._correction = quantize_on(device, spec)
            self._direction = spec.direction().to(device)
        else:
            self._weight = spec.weight.to(device, dtype, copy=True)
        self._bias = None if spec.bias is None else spec.bias.to(device, dtype, copy=True)
        self._norm = _moved(spec.norm, device)
        self._gated = spec.gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight = self._weight
        if self._int8:
            weight = _dequantized(weight, self._scales, len(self._direction)).addr_(self._correction, self._direction)
        y = functional.linear(rms_norm(x, self._norm), weight.to(x.dtype), self._bias)
        if self._gated:
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        return y if residual is None else y + residual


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

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        if self._spec.rotary is None:
            return x
        return rotate(x, self._spec.rotary[positions, None]).to(x.dtype)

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
        scores = scores.masked_fill(scores < ranked.gather(0, last[None]), -torch.inf)
    if rule.min_p > 0:
        scores = scores.masked_fill(scores < math.log(rule.min_p), -torch.inf)
    return scores


def _noisy_scores(logits: Tensor, rule: DrawRule) -> Tensor:
    if rule.temperature == 0:
        return logits
    return filtered_scores(logits, rule) + gumbel_noise(rule.noise_key, torch.arange(len(logits), device=logits.device))


def _edit(scores: Tensor, edit: RowEdit) -> None:
    if edit.bias is not None:
        scores += edit.bias
    if edit.counts is not None:
        path = upload(edit.path, scores.device)
        in_output = edit.counts[1].index_add(0, path, scores.new_ones(len(path)))
        lowered = torch.where(scores < 0, scores * edit.repetition, scores / edit.repetition)
        scores.copy_(torch.where(edit.counts[0] + in_output > 0, lowered, scores))
        scores -= in_output * edit.frequency + in_output.sign() * edit.presence
    if edit.allowed is not None:
        scores.masked_fill_(upload(~edit.allowed, scores.device, bool), -math.inf)


class ReferenceKernels:
    """Also the base of the other back ends, which replace what they do better."""

    def __init__(self, device: torch.device) -> None:
        self.name, self.device = "reference", device
        self.warnings: list[str] = []

    def activation_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else checkpoint

    def bytes_per_weight(self, checkpoint: torch.dtype, int8: bool) -> float:
        return 1 + 2 / INT8_GROUP if int8 else self.activation_dtype(checkpoint).itemsize

    def linear(self, spec: LinearSpec) -> Linear:
        return ReferenceLinear(spec, self.device, self.activation_dtype(spec.weight.dtype))

    def attention(self, spec: AttentionSpec) -> Attention:
        return ReferenceAttention(spec, self.device, self.activation_dtype(spec.dtype))

    def mover(self, layers: Sequence[Attention]) -> Mover:
        def move(sources: Tensor, destinations: Tensor) -> None:
            for layer in layers:
                layer.keys[destinations] = layer.keys[sources]
                layer.values[destinations] = layer.values[sources]

        return move

    def step(self, spec: StepSpec) -> Step:
        return spec.eagerly

    def process(self, logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            scores = logits[:, :vocab].to(torch.float32, copy=True)
        else:
            padded = functional.pad(logits.float(), (1, 0), value=-math.inf)
            scores = padded.gather(1, (columns[:vocab] + 1).expand(len(logits), -1))
        for row, edit in zip(scores, edits, strict=True):
            _edit(row, edit)
        return scores

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        noisy = torch.stack([*map(_noisy_scores, scores, rules)]) if rules else scores.clone()
        shares, tokens, confidences = noisy.softmax(1), [], []
        for _ in range(count):
            tokens.append(best := noisy.argmax(1, keepdim=True))
            confidences.append(shares.gather(1, best))
            noisy.scatter_(1, best, -math.inf)
            shares.scatter_(1, best, confidences[-1] * 0)
        return Draws(torch.cat(tokens, 1).int(), torch.cat(confidences, 1))

    def accept(self, draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
        drawn, paths = draws.tolist(), []
        for root, tokens, parents in trees:
            path = [0]
            for node, (token, parent) in enumerate(zip(tokens, parents, strict=True), 1):
                if parent == path[-1] and token == drawn[root + parent]:
                    path.append(node)
            paths.append(path + path[-1:] * (depth + 1 - len(path)))
        return upload(paths, draws.device).view(len(trees), depth + 1)
