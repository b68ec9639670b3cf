"""Time each Triton kernel at Llama-3.1-8B's shapes, against torch and against the time that its bytes must take."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.gpu_common import Bench
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.interface import DrawRule, Guesses, Kernels, RowEdit
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.operations import SILU, AttentionSpec, LinearSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import Weight, WeightFormat
from outrider.models.rotary import rotary_table
from outrider.pages import pages_for

Work = Callable[[], object]
Case = tuple[str, float, Callable[[Kernels], Work]]  # its name, the bytes that it must move, and how to set it up
TREE = [1, 3, 7, 11, 17]


def linear_cases(bench: Bench) -> Iterator[Case]:
    hidden, inner = bench.config.hidden_size, bench.config.intermediate_size
    specs = {
        "norm, gate and up": LinearSpec(
            Weight(bench.random(2 * inner, hidden)), norm=Norm(bench.random(hidden), 1e-5), gating=SILU
        ),
        "down": LinearSpec(Weight(bench.random(hidden, inner))),
    }

    def work(spec: LinearSpec, rows: int, kernels: Kernels) -> Work:
        # Torch has no int8 product to speak of, so it is timed on the whole weights.
        linear = kernels.linear(
            replace(spec, weight=Weight(spec.weight.values)) if kernels.name == "reference" else spec
        )
        return partial(linear, bench.random(rows, spec.inputs))

    for name, spec in specs.items():
        for int8 in (False, True):
            for rows in (5,) if bench.toy else (1, 5, 64, 2048):
                size = spec.weight.values.numel() * (1.03 if int8 else 2) + 2 * rows * sum(spec.weight.values.shape)
                weight = Weight(spec.weight.values, WeightFormat.INT8 if int8 else WeightFormat.DENSE)
                yield f"{name}{', int8' * int8}, {rows} rows", size, partial(work, replace(spec, weight=weight), rows)


def attention_cases(bench: Bench) -> Iterator[Case]:
    config = bench.config
    shape = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    rotary = rotary_table(config.rope_parameters, config.head_dim, 16384).to(bench.device)
    entry_bytes = 4 * shape[1] * shape[2]

    def work(requests: int, span: Span, kernels: Kernels) -> Work:
        each = pages_for(span.start + span.rows)
        layer = kernels.attention(AttentionSpec(*shape, requests * each, bench.dtype, rotary))
        layer.keys.normal_(), layer.values.normal_()
        layout = RowLayout.of(
            [span._replace(pages=range(i * each, (i + 1) * each)) for i in range(requests)], bench.device
        )
        return partial(layer, bench.random(len(layout.slots), (shape[0] + 2 * shape[1]) * shape[2]), layout)

    def move(kernels: Kernels) -> Work:
        layers = [kernels.attention(AttentionSpec(*shape, 1, bench.dtype)) for _ in range(config.num_hidden_layers)]
        return partial(kernels.mover(layers), *(torch.tensor(slots, device=bench.device) for slots in ([4, 6], [1, 2])))

    for requests, context in [(1, 20)] if bench.toy else [(1, 1000), (1, 16000), (32, 1000)]:
        name, size = f"attention, {requests} trees after {context}", requests * context * entry_bytes
        yield name, size, partial(work, requests, Span((), context, 0, TREE))
    rows = 8 if bench.toy else 2048
    yield (
        f"attention, prefill of {rows}",
        rows * entry_bytes * (1 + shape[0] / shape[1]),
        partial(work, 1, Span((), 0, rows)),
    )
    yield "move of 2 entries", 4 * config.num_hidden_layers * entry_bytes, move


def logits_cases(bench: Bench) -> Iterator[Case]:
    vocab, rows = bench.config.vocab_size, len(TREE)
    logits = 3 * bench.random(rows, vocab)
    scores, draws = logits.float(), torch.zeros(rows, dtype=torch.int32, device=bench.device)
    edits = [RowEdit(counts=scores[:2].abs().round(), repetition=1.1, allowed=np.arange(vocab) % 2 == 0)] * rows

    def work(method: str, arguments: tuple[object, ...], kernels: Kernels) -> Work:
        return partial(getattr(kernels, method), *arguments)

    yield "penalties and mask", 6 * logits.numel(), partial(work, "process", (logits, edits, vocab))
    for name, rule in {
        "greedy": DrawRule(),
        "sampled": DrawRule(0.8),
        "top-k and top-p": DrawRule(0.8, 0.9, 50),
    }.items():
        yield f"draw, {name}", 4 * logits.numel(), partial(work, "draw", (scores, [rule] * rows))
    yield "acceptance", 64, partial(work, "accept", (draws, [Guesses(0, [0, 0, 1, 1], [0, 1, 1, 0])], 2))


@torch.inference_mode()
def main() -> None:
    bench = Bench(__doc__)
    source = bench.random(1 << (10 if bench.toy else 29))
    bandwidth = 2 * source.nbytes / bench.device_time(source.clone)
    print(f"a copy moves {bandwidth / 1e9:.0f} GB/s, which sets the roofline; times in microseconds")
    back_ends = [TritonKernels(bench.device), TritonKernels(bench.device, True), ReferenceKernels(bench.device)]
    print(f"{'':40}{'triton':>10}{'determ.':>10}{'torch':>10}{'roofline':>10}")
    for cases in (linear_cases, attention_cases, logits_cases):
        for name, size, prepare in cases(bench):
            with bench.case(name):
                seconds = [*(bench.device_time(prepare(kernels)) for kernels in back_ends), size / bandwidth]
                print(f"{name:40}", *(f"{1e6 * value:10.1f}" for value in seconds), sep="")
    bench.finish()


if __name__ == "__main__":
    main()
