"""Small, awkward inputs on which a back end must agree with the reference. Each trial raises if it does not."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from outrider.kernels.interface import Kernels, StepSpec
from outrider.kernels.layout import RowLayout, Span, StateLayout, StateUse
from outrider.kernels.operations import (
    AddNormSpec,
    Attention,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    LinearSpec,
    Norm,
)
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.sampling import SampledRows, Sampling, SamplingTable
from outrider.kernels.steps import Bucket
from outrider.kernels.transfer import upload_packed
from outrider.pages import CacheGroup, pages_for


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


def _activation_dtypes(kernels: Kernels) -> set[torch.dtype]:
    return {kernels.activation_dtype(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)}


def _with_mild_weight(norm: Norm | None, device: torch.device) -> Norm | None:
    """Large weights would magnify ordinary rounding errors."""
    return norm and replace(norm, weight=1 + random_tensor(tuple(norm.weight.shape), device) / 8)


def _random_tree(nodes: int, depth: int) -> list[int]:
    """Its masks. With a depth of 0 it has only its root."""
    masks, rng = [1], random.Random(0)
    for node in range(1, nodes if depth > 0 else 1):
        masks.append(rng.choice([mask for mask in masks if mask.bit_count() <= depth]) | 1 << node)
    return masks


def try_linear(kernels: Kernels, spec: LinearSpec, row_counts: Sequence[int]) -> None:
    """The reference computes only the first and last outputs: in full, it could take gigabytes."""
    device, dtype = kernels.device, kernels.activation_dtype(spec.weight.values.dtype)
    kept = sorted({*range(spec.outputs)[:2048], *range(spec.outputs)[-2048:]})
    sources = [*kept, *(spec.outputs + output for output in kept)] if spec.gating else kept
    sample = replace(
        spec,
        weight=replace(spec.weight, values=spec.weight.values[sources]),
        bias=None if spec.bias is None else spec.bias[sources],
    )
    ours, reference = kernels.linear(spec), ReferenceKernels(device).linear(sample)
    for rows in row_counts:
        x = random_tensor((rows, spec.inputs), device, dtype)
        whole = ours(x)
        compare(whole[:, kept], reference(x))
        if spec.norm is None and not spec.gating:  # a block's last product
            residual = whole.flip(1) / 2
            compare(ours(x, residual)[:, kept], reference(x, residual[:, kept]))


def try_add_norm(kernels: Kernels, spec: AddNormSpec) -> None:
    dtype = kernels.activation_dtype(spec.norm.weight.dtype)
    x, residual = random_tensor((2, 3, len(spec.norm.weight)), kernels.device, dtype)
    ours, reference = kernels.add_norm(spec), ReferenceKernels(kernels.device).add_norm(spec)
    compare(ours(x), reference(x))
    compare(ours(x, residual), reference(x, residual))


def try_gate(kernels: Kernels, spec: GateSpec) -> None:
    ours, reference = kernels.gate(spec), ReferenceKernels(kernels.device).gate(spec)
    for dtype in _activation_dtypes(kernels):
        x, residual = 4 * random_tensor((2, 3, spec.width), kernels.device, dtype)
        gate = 2 * random_tensor((3, spec.gate_width), kernels.device, dtype)
        compare(ours(x, gate), reference(x, gate))
        compare(ours(x, gate, residual), reference(x, gate, residual))


def try_attention(kernels: Kernels, spec: AttentionSpec, context: int) -> None:
    """A long prefill beside a short one, then a tree of two mask words beside a plain step, in a pool full of NaN."""
    device, dtype = kernels.device, kernels.activation_dtype(spec.dtype)
    masks = _random_tree(40, depth=min(4, (spec.window or 5) - spec.sinks - 1))
    pages = pages_for(context + len(masks))
    table = random.Random(0).sample(range(1, pages + 1), pages)
    spec = replace(
        spec,
        pages=pages + 1,
        # The model's own table may be shorter than the trial.
        rotary=None if spec.rotary is None else spec.rotary[torch.arange(context + 5) % len(spec.rotary)],
        q_norm=_with_mild_weight(spec.q_norm, device),
        k_norm=_with_mild_weight(spec.k_norm, device),
    )
    if spec.q_norm and spec.score_scale > spec.head_dim**-0.5:  # so would scores that are far apart
        calmer = spec.q_norm.weight * spec.head_dim**-0.5 / spec.score_scale
        spec = replace(spec, q_norm=replace(spec.q_norm, weight=calmer))

    # A layer that shares a cache comes after one that fills it.
    specs = [spec] if spec.kv_layer is None else [replace(spec, kv_layer=None), spec]
    ours: list[Attention] = []
    references: list[Attention] = []
    for back_end, layers in ((kernels, ours), (ReferenceKernels(device), references)):
        for each in specs:
            layers.append(back_end.attention(each, layers[0] if layers else None))
    for pool in (ours[0].keys, ours[0].values):
        pool.fill_(torch.nan)
    prefills = [Span(table, 0, context), Span([0], 0, 2)]
    for spans in (prefills, [Span([0], 0, 0, [1]), Span(table, context, 0, masks)]):
        layout = RowLayout.of(spans, device)
        for each, layer, reference in zip(specs, ours, references, strict=True):
            qkv = random_tensor((len(layout.slots), each.inputs), device, dtype) / 2
            actual, expected = layer(qkv.clone(), layout), reference(qkv, layout)
            if each.fp8_cache:
                # The two may round an element to neighbouring values, an eighth apart. So the caches need only be that
                # close, and the result has to be right for ours.
                for pool, wanted in ((layer.keys, reference.keys), (layer.values, reference.values)):
                    compare(pool[layout.slots].flatten(1), wanted[layout.slots].flatten(1), tolerance=0.125)
                reader = ReferenceKernels(device).attention(replace(each, kv_layer=0), layer)
                expected = reader(qkv[:, : each.heads * each.head_dim], layout)
            compare(actual, expected)


def try_experts(kernels: Kernels, spec: ExpertsSpec, row_counts: Sequence[int]) -> None:
    """The scores have many ties, and favour the last expert so that it fills several tiles."""
    device, dtype = kernels.device, kernels.activation_dtype(spec.down[0].weight.values.dtype)
    counters = [torch.zeros_like(spec.counter) for _ in range(2)]
    ours = kernels.experts(replace(spec, counter=counters[0]))
    reference = ReferenceKernels(device).experts(replace(spec, counter=counters[1]))
    for rows in row_counts:
        x = random_tensor((rows, spec.down[0].outputs), device, dtype)
        scores = (2 * random_tensor((rows, len(spec.down)), device, dtype)).round() / 2
        scores[:, -1] += 2
        layout = RowLayout.of([Span(range(pages_for(rows)), 0, rows)], device)
        mixed = ours(x, scores, layout)
        compare(mixed, reference(x, scores, layout))
        residual = mixed.flip(1) / 2
        compare(ours(x, scores, layout, residual), reference(x, scores, layout, residual))
    compare(counters[0].view(1), counters[1].view(1), tolerance=0)


def try_delta_net(kernels: Kernels, spec: DeltaNetSpec, context: int) -> None:
    """A prefill with a checkpoint, a tree in two passes, then its accepted branch beside a start from the checkpoint.

    The pools begin full of NaN.
    """
    device, dtype = kernels.device, kernels.activation_dtype(spec.convolution.dtype)
    spec, group = replace(spec, slots=3), CacheGroup("recurrent", 3, max_nodes=spec.max_nodes)
    ours, reference = kernels.delta_net(spec), ReferenceKernels(device).delta_net(spec)
    for pool in ours.pools:
        pool.fill_(torch.nan)
    masks = _random_tree(min(spec.max_nodes, 40, context), depth=4)
    half = (len(masks) + 1) // 2
    branch = [node for node in range(len(masks)) if masks[-1] >> node & 1]
    passes = [
        [Span((), 0, context, masks[:half], state=StateUse(2, checkpoint_slot=0, checkpoint_at=context - 1))],
        [Span((), 0, 0, [1], state=StateUse(1)), Span((), context + half, 0, masks[half:], half, state=StateUse(2))],
        [
            Span((), context + len(branch), 0, masks[:2], state=StateUse(2, accepted=branch)),
            Span((), context - 1, 2, state=StateUse(0)),
        ],
    ]
    for spans in passes:
        layout = StateLayout.of(spans, device, group)
        x = random_tensor((len(layout.masks), spec.inputs), device, dtype)
        compare(ours(x, layout), reference(x, layout))


def try_mover(kernels: Kernels, shapes: Sequence[tuple[int, int]], fp8_cache: bool = False) -> None:
    """`shapes` has the KV heads and the head size of each layer. Some slots are both sources and destinations."""
    sources, destinations = torch.tensor([[17, 18, 3, 31], [16, 17, 31, 3]], device=kernels.device)
    specs = [AttentionSpec(heads, heads, size, 2, torch.bfloat16, fp8_cache=fp8_cache) for heads, size in shapes]
    results = []
    for back_end in (kernels, ReferenceKernels(kernels.device)):
        layers = [back_end.attention(spec) for spec in specs]
        pools = [pool for layer in layers for pool in (layer.keys, layer.values)]
        for index, pool in enumerate(pools):
            pool.copy_(random_tensor(tuple(pool.shape), kernels.device) + index)
        back_end.mover(layers)(sources.clone(), destinations.clone())
        results.append(torch.cat([pool.float().flatten(1) for pool in pools], dim=1))
    compare(results[0], results[1], tolerance=0)


def try_replay(bucket: Bucket, spec: StepSpec) -> None:
    """The bucket was captured with nothing but padding, so any value that its graph baked in shows on real spans.

    The first pass starts its sequences afresh, which lets the passes be repeated although they change recurrent state.
    """
    nodes = min(2, len(bucket.x), *(group.max_nodes for group in spec.groups if group.kind == "recurrent"))
    last = min(group.size for group in spec.groups) - 1  # a page, and a state, that every group has
    first = [Span([last], 0, 0, [1, 3][:nodes], state=StateUse(last))]
    second = [Span([last], nodes, 0, [1], state=StateUse(last, accepted=range(nodes)))]
    if last > 0 and bucket.requests > 1 and len(bucket.x) > nodes:
        first.append(Span([0], 0, 0, [1]))

    def outputs_of(run: Callable[[], dict[int, Tensor]]) -> list[Tensor]:
        outputs = []
        for spans in (first, second):
            rows = sum(span.rows for span in spans)
            bucket.fill(spans)
            bucket.x[:rows] = random_tensor((rows, spec.width), bucket.x.device, spec.dtype)
            outputs += [output[:rows].clone() for output in run().values()]
        return outputs

    for replayed, computed in zip(outputs_of(bucket.run), outputs_of(bucket.compute), strict=True):
        compare(replayed, computed)


def try_process(kernels: Kernels, vocab: int) -> None:
    device, rng = kernels.device, np.random.default_rng(0)
    masks = {1: rng.random(vocab) < 0.5, 2: rng.random(vocab) < 0.9}
    columns = (torch.arange(vocab, device=device).flip(0) - vocab // 2).clamp(min=-1)

    def scores_of(back_end: Kernels) -> Tensor:
        bias, counts = random_tensor((vocab,), device), random_tensor((2, vocab), device).round().clamp(min=0)
        penalised = Sampling(repetition=1.3, frequency=0.4, presence=-0.7, bias=bias, counts=counts)
        table = SamplingTable(device, vocab)
        rows = SampledRows.of(table, [Sampling(), penalised, Sampling()], paths=[(), (0, vocab - 1, 0), (0,)])
        back_end.count(table, *upload_packed([np.array(table.slots([penalised] * 2)), np.full(2, vocab // 2)], device))
        logits = [random_tensor((3, vocab + 5), device, dtype) for dtype in _activation_dtypes(kernels)]
        return torch.cat([back_end.process(x, rows, vocab, each, masks) for x in logits for each in (None, columns)])

    compare(scores_of(kernels), scores_of(ReferenceKernels(device)), tolerance=1e-5)


def try_draw(kernels: Kernels, vocab: int) -> None:
    settings = [Sampling(), Sampling(1), Sampling(0.7, top_p=0.9), Sampling(1.5, top_k=20, top_p=0.8, min_p=0.02)]
    rows = SampledRows.of(SamplingTable(kernels.device, vocab), settings, keys=[0, 2**64 - 5, 3, 4])
    scores = 4 * random_tensor((len(settings), vocab), kernels.device)
    ours, expected = (back_end.draw(scores, rows, 3) for back_end in (kernels, ReferenceKernels(kernels.device)))
    compare(ours.confidences, expected.confidences)
    possible = expected.confidences > 0
    compare(ours.tokens * possible + 1, expected.tokens * possible + 1, tolerance=0)


def try_accept(kernels: Kernels) -> None:
    draws, tokens = [3, 5, 6, 6, 0, 0, 9, 2, 1], [-1, -1, 4, 5, 6, 7, 0, -1, 1]
    parents, bounds = [-1, -1, 0, 0, 1, 2, 2, -1, 0], [0, 1, 7, 9]
    trees = upload_packed([np.array(values) for values in (draws, tokens, parents, bounds)], kernels.device)
    ours, expected = (
        each.accept(trees[0], trees[1], trees[2], trees[3], 3) for each in (kernels, ReferenceKernels(kernels.device))
    )
    compare(ours + 1, expected + 1, tolerance=0)
