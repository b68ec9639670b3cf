"""Time each Triton kernel against torch, and against the time that moving its bytes must take.

The shapes are those of Llama-3.1-8B, for the operations that it has.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu_common import Bench
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.interface import Kernels
from outrider.kernels.layout import RowLayout, Span, StateLayout, StateUse
from outrider.kernels.operations import (
    SILU,
    AddNormSpec,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    LinearSpec,
    Norm,
)
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.reference.experts import best_experts
from outrider.kernels.sampling import SampledRows, Sampling, SamplingTable
from outrider.kernels.transfer import upload_packed
from outrider.kernels.weights import Weight, WeightFormat
from outrider.models.rotary import rotary_table
from outrider.pages import CacheGroup, pages_for

Work = Callable[[], object]
Case = tuple[str, float, Callable[[Kernels], Work]]  # its name, the bytes that it must move, and how to set it up
TREE = [1, 3, 7, 11, 17]
FORMATS = {WeightFormat.DENSE: "dense", WeightFormat.INT8: "int8"}


def in_format(spec: LinearSpec, format: WeightFormat, kernels: Kernels) -> LinearSpec:
    """The reference has no fast int8 product, so it is always timed on dense weights."""
    return spec if kernels.name == "reference" else replace(spec, weight=replace(spec.weight, format=format))


def linear_cases(bench: Bench) -> Iterator[Case]:
    hidden, inner = bench.config.hidden_size, bench.config.intermediate_size
    specs = {
        "norm, gate and up": LinearSpec(
            Weight(bench.random(2 * inner, hidden)), norm=Norm(bench.random(hidden), 1e-5), gating=SILU
        ),
        "down": LinearSpec(Weight(bench.random(hidden, inner))),
    }

    def work(spec: LinearSpec, format: WeightFormat, rows: int, kernels: Kernels) -> Work:
        return partial(kernels.linear(in_format(spec, format, kernels)), bench.random(rows, spec.inputs))

    for name, spec in specs.items():
        for format, label in FORMATS.items():
            for rows in (5,) if bench.toy else (1, 5, 64, 2048):
                size = spec.weight.values.numel() * format.bytes_per_weight(bench.dtype)
                size += 2 * rows * sum(spec.weight.values.shape)
                yield f"{name}, {label}, {rows} rows", size, partial(work, spec, format, rows)


def expert_cases(bench: Bench) -> Iterator[Case]:
    """At Qwen3-30B-A3B's shape, with random routing."""
    count, top_k, hidden, inner = (4, 2, 32, 16) if bench.toy else (128, 8, 2048, 768)
    norm = Norm(bench.random(hidden), 1e-6)
    gate_up = LinearSpec(Weight(bench.random(2 * inner, hidden)), norm=norm, gating=SILU)
    down = LinearSpec(Weight(bench.random(hidden, inner)))

    def work(format: WeightFormat, scores: Tensor, kernels: Kernels) -> Work:
        spec = ExpertsSpec(
            gate_up=[in_format(gate_up, format, kernels)] * count,  # each gets a copy of its own on the device
            down=[in_format(down, format, kernels)] * count,
            top_k=top_k,
            renormalize=True,
            scales=torch.ones(count),
            counter=torch.zeros((), dtype=torch.int32, device=bench.device),
        )
        layout = RowLayout.of([Span(range(pages_for(len(scores))), 0, len(scores))], bench.device)
        return partial(kernels.experts(spec), bench.random(len(scores), hidden), scores, layout)

    for format, label in FORMATS.items():
        for rows in (2,) if bench.toy else (1, 5, 64, 2048):
            scores = bench.random(rows, count)
            used = len(best_experts(scores, top_k).unique())
            size = used * 3 * hidden * inner * format.bytes_per_weight(bench.dtype) + 4 * rows * hidden
            yield f"experts, {label}, {rows} rows", size, partial(work, format, scores)


def delta_net_cases(bench: Bench) -> Iterator[Case]:
    """At Qwen3.5-35B-A3B's shape."""
    key_heads, value_heads, dim = (1, 1, 4) if bench.toy else (16, 32, 128)
    convolution, rates = bench.random((2 * key_heads + value_heads) * dim, 4), bench.random(value_heads).abs()
    norm, slots = Norm(bench.random(dim), 1e-6), 32
    spec = DeltaNetSpec(key_heads, value_heads, dim, dim, convolution, rates, rates, norm, slots, len(TREE))

    def work(spans: list[Span], kernels: Kernels) -> Work:
        layer = kernels.delta_net(spec)
        for pool in layer.pools:
            pool.zero_()
        layout = StateLayout.of(spans, bench.device, CacheGroup("recurrent", slots, max_nodes=len(TREE)))
        return partial(layer, bench.random(len(layout.masks), spec.inputs), layout)

    trees = [Span((), 9, 0, TREE, state=StateUse(slot, accepted=[0, 1, 3])) for slot in range(slots)]
    cases = {"1 token": [Span((), 9, 0, [1], state=StateUse(accepted=[0]))], "1 tree": trees[:1]}
    if not bench.toy:
        cases |= {f"{slots} trees": trees, "prefill of 512": [Span((), 0, 512)]}
    for name, spans in cases.items():
        size = len(spans) * 8 * spec.outputs * dim + 2 * sum(span.rows for span in spans) * (spec.inputs + spec.outputs)
        yield f"delta net, {name}", size, partial(work, spans)


def rowwise_cases(bench: Bench) -> Iterator[Case]:
    x = bench.random(len(TREE), bench.config.hidden_size)
    add_norm, gate = AddNormSpec(Norm(x[0], 1e-6)), GateSpec(x.shape[1], x.shape[1])
    yield "norm and residual", 3 * x.nbytes, lambda kernels: partial(kernels.add_norm(add_norm), x, x)
    yield "sigmoid gate", 3 * x.nbytes, lambda kernels: partial(kernels.gate(gate), x, x)


def attention_cases(bench: Bench) -> Iterator[Case]:
    config = bench.config
    shape = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    entry_bytes = 4 * shape[1] * shape[2]

    def work(requests: int, span: Span, shape: tuple[int, int, int], kernels: Kernels, fp8: bool = False) -> Work:
        each = pages_for(span.start + span.rows)
        rotary = rotary_table(config.rope_parameters, shape[2], 16384).to(bench.device)
        spec = AttentionSpec(*shape, requests * each, bench.dtype, rotary, fp8_cache=fp8)
        layer = kernels.attention(spec)
        for pool in (layer.keys, layer.values):
            pool.copy_(bench.random(*pool.shape))
        layout = RowLayout.of(
            [span._replace(pages=range(i * each, (i + 1) * each)) for i in range(requests)], bench.device
        )
        return partial(layer, bench.random(len(layout.slots), spec.inputs), layout)

    def move(kernels: Kernels) -> Work:
        layers = [kernels.attention(AttentionSpec(*shape, 1, bench.dtype)) for _ in range(config.num_hidden_layers)]
        return partial(kernels.mover(layers), *(torch.tensor(slots, device=bench.device) for slots in ([4, 6], [1, 2])))

    for requests, context in [(1, 20)] if bench.toy else [(1, 1000), (1, 16000), (32, 1000), (256, 1000)]:
        name, size = f"attention, {requests} trees after {context}", requests * context * entry_bytes
        trees = partial(work, requests, Span((), context, 0, TREE), shape)
        yield name, size, trees
        yield f"{name}, fp8", size / 2, partial(trees, fp8=True)
    rows = 8 if bench.toy else 2048
    prefill, group = partial(work, 1, Span((), 0, rows), shape), shape[0] / shape[1]
    yield f"attention, prefill of {rows}", rows * entry_bytes * (1 + group), prefill
    yield f"attention, prefill of {rows}, fp8", rows * entry_bytes * (0.5 + group), partial(prefill, fp8=True)
    if not bench.toy:  # Gemma 4's full layers
        size = 1000 * 4 * 4 * 512
        yield "attention, heads of 512, after 1000", size, partial(work, 1, Span((), 1000, 0, TREE), (32, 4, 512))
    yield "move of 2 entries", 4 * config.num_hidden_layers * entry_bytes, move


def logits_cases(bench: Bench) -> Iterator[Case]:
    vocab, rows = bench.config.vocab_size, len(TREE)
    logits = 3 * bench.random(rows, vocab)
    scores, table = logits.float(), SamplingTable(bench.device, vocab)

    def work(method: str, arguments: tuple[object, ...], kernels: Kernels) -> Work:
        return partial(getattr(kernels, method), *arguments)

    penalised = Sampling(repetition=1.1, counts=scores[:2].abs().round())  # the table does not keep its counts alive
    masks = dict.fromkeys(range(rows), np.arange(vocab) % 2 == 0)
    arguments = logits, SampledRows.of(table, [penalised] * rows), vocab, None, masks
    yield "penalties and mask", 6 * logits.numel(), partial(work, "process", arguments)
    for name, sampling in {
        "greedy": Sampling(),
        "sampled": Sampling(0.8),
        "top-k and top-p": Sampling(0.8, 50, 0.9),
    }.items():
        yield (
            f"draw, {name}",
            4 * logits.numel(),
            partial(work, "draw", (scores, SampledRows.of(table, [sampling] * rows))),
        )
    tree = np.array([[0] * 5, [-1, 0, 0, 1, 1], [-1, 0, 1, 1, 0]])  # its draws, tokens and parents
    yield "acceptance", 64, partial(work, "accept", (*upload_packed([*tree, np.array([0, 5])], bench.device), 3))


CASES = (linear_cases, expert_cases, delta_net_cases, rowwise_cases, attention_cases, logits_cases)


@torch.inference_mode()
def main() -> None:
    bench = Bench(__doc__)
    source = bench.random(1 << (10 if bench.toy else 29))
    bandwidth = 2 * source.nbytes / bench.device_time(source.clone)
    print(f"a copy moves {bandwidth / 1e9:.0f} GB/s, which sets the roofline; times in microseconds")
    back_ends = [TritonKernels(bench.device), TritonKernels(bench.device, True), ReferenceKernels(bench.device)]
    print(f"{'':44}{'triton':>10}{'determ.':>10}{'torch':>10}{'roofline':>10}")
    for cases in CASES:
        for name, size, prepare in cases(bench):
            with bench.case(name):
                seconds = [*(bench.device_time(prepare(kernels)) for kernels in back_ends), size / bandwidth]
                print(f"{name:44}", *(f"{1e6 * value:10.1f}" for value in seconds), sep="")
    bench.finish()


if __name__ == "__main__":
    main()
