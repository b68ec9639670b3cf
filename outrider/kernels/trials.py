"""Small, awkward inputs on which a back end must agree with the reference. Each trial raises if it does not."""

import random
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from outrider.kernels.interface import DrawRule, Guesses, Kernels, RowEdit
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.operations import AttentionSpec, LinearSpec
from outrider.kernels.reference import ReferenceKernels
from outrider.pages import pages_for


class MismatchError(Exception):
    pass


def compare(actual: Tensor, expected: Tensor, tolerance: float | None = None) -> None:
    """Row by row, relative to the row's size, so that one wrong row cannot hide among many."""
    tolerance = (0.003 if expected.dtype == torch.float32 else 0.04) if tolerance is None else tolerance
    actual, expected = (tensor.float().nan_to_num(nan=7e4, posinf=8e4, neginf=-30) for tensor in (actual, expected))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    if errors.max() > tolerance:
        raise MismatchError(f"its results are off by {errors.max():.1%}")


def random_tensor(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def try_linear(kernels: Kernels, spec: LinearSpec, row_counts: tuple[int, ...]) -> None:
    """The reference computes only the first and last outputs: in full, it could take gigabytes."""
    device, dtype = kernels.device, kernels.activation_dtype(spec.weight.values.dtype)
    width = spec.outputs
    kept = sorted({*range(width)[:2048], *range(width)[-2048:]})
    sources = [*kept, *(width + output for output in kept if spec.gating)]
    sample = replace(
        spec,
        weight=replace(spec.weight, values=spec.weight.values[sources]),
        bias=None if spec.bias is None else spec.bias[sources],
    )
    ours, reference = kernels.linear(spec), ReferenceKernels(device).linear(sample)
    for rows in row_counts:
        x = random_tensor((rows, spec.inputs), device, dtype)
        compare((whole := ours(x))[:, kept], reference(x))
        if spec.norm is None and not spec.gating:
            residual = whole.flip(1)
            compare(ours(x, residual)[:, kept], reference(x, residual[:, kept]))


def try_attention(kernels: Kernels, spec: AttentionSpec, context: int) -> None:
    """A prefill, then a tree of two mask words beside a plain step, in a pool full of NaN."""
    depth = min(4, (spec.window or 5) - spec.sinks - 1)
    if spec.rotary is not None:  # which may be shorter than the trial
        spec = replace(spec, rotary=spec.rotary[torch.arange(context + 5) % len(spec.rotary)])
    if spec.q_norm and spec.k_norm:  # large weights would magnify honest rounding
        q_weight, k_weight = 1 + random_tensor((2, spec.head_dim), kernels.device) / 8
        spec = replace(spec, q_norm=replace(spec.q_norm, weight=q_weight), k_norm=replace(spec.k_norm, weight=k_weight))
    masks, rng = [1], random.Random(0)
    for node in range(1, 40 if depth > 0 else 1):
        masks.append(rng.choice([mask for mask in masks if mask.bit_count() <= depth]) | 1 << node)
    pages = pages_for(context + len(masks))
    spec, table = replace(spec, pages=pages + 1), rng.sample(range(1, pages + 1), pages)
    ours, reference = kernels.attention(spec), ReferenceKernels(kernels.device).attention(spec)
    for pool in (ours.keys, ours.values):
        pool.fill_(torch.nan)
    width, dtype = (spec.heads + 2 * spec.kv_heads) * spec.head_dim, kernels.activation_dtype(spec.dtype)
    for spans in ([Span(table, 0, context)], [Span([0], 0, 0, [1]), Span(table, context, 0, masks)]):
        layout = RowLayout.of(spans, kernels.device)
        qkv = random_tensor((len(layout.slots), width), kernels.device, dtype) / 2
        compare(ours(qkv.clone(), layout), reference(qkv, layout))


def try_mover(kernels: Kernels, spec: AttentionSpec) -> None:
    sources, destinations = torch.tensor([[17, 18, 3, 31], [16, 17, 31, 3]], device=kernels.device)
    results = []
    for back_end in (kernels, ReferenceKernels(kernels.device)):
        layers = [back_end.attention(replace(spec, pages=2)) for _ in range(2)]
        pools = [pool for layer in layers for pool in (layer.keys, layer.values)]
        for index, pool in enumerate(pools):
            pool.copy_(random_tensor(tuple(pool.shape), kernels.device) + index)
        back_end.mover(layers)(sources.clone(), destinations.clone())
        results.append(torch.stack(pools))
    compare(results[0], results[1], tolerance=0)


def try_process(kernels: Kernels, vocab: int) -> None:
    device, rng = kernels.device, np.random.default_rng(0)
    counts = random_tensor((2, vocab), device).round().clamp(min=0)
    penalised = RowEdit(
        random_tensor((vocab,), device), counts, (0, vocab - 1, 0), 1.3, 0.4, -0.7, rng.random(vocab) < 0.5
    )
    edits = [RowEdit(), penalised, RowEdit(allowed=rng.random(vocab) < 0.9)]
    columns = torch.arange(vocab, device=device).flip(0) - vocab // 2
    for dtype in {torch.float32, *map(kernels.activation_dtype, (torch.bfloat16, torch.float16))}:
        logits = random_tensor((len(edits), vocab + 5), device, dtype)
        for mapping in (None, columns.clamp(min=-1)):
            expected = ReferenceKernels(device).process(logits, edits, vocab, mapping)
            compare(kernels.process(logits, edits, vocab, mapping), expected, tolerance=1e-5)


def try_draw(kernels: Kernels, vocab: int) -> None:
    rules = [DrawRule(), DrawRule(1, noise_key=2**64 - 5), DrawRule(0.7, 0.9, 0, 3), DrawRule(1.5, 0.8, 20, 4, 0.02)]
    scores = 4 * random_tensor((len(rules), vocab), kernels.device)
    ours, expected = (back_end.draw(scores, rules, 3) for back_end in (kernels, ReferenceKernels(kernels.device)))
    compare(ours.confidences, expected.confidences)
    possible = expected.confidences > 0
    compare(ours.tokens * possible + 1, expected.tokens * possible + 1, tolerance=0)


def try_accept(kernels: Kernels) -> None:
    trees = [Guesses(0, (), ()), Guesses(1, (4, 5, 6, 7, 6), (0, 0, 1, 2, 2)), Guesses(7, (1,), (0,))]
    draws = torch.tensor([3, 5, 6, 6, 0, 0, 9, 2, 1], dtype=torch.int32, device=kernels.device)
    compare(kernels.accept(draws, trees, 2), ReferenceKernels(kernels.device).accept(draws, trees, 2), tolerance=0)
