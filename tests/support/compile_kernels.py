"""Compile every Triton kernel to machine code, with no GPU, and print what each needs as lines of JSON.

The real operations are called on tensors that have no data, and launches only compile. So the arguments, tile sizes and
specialisations are exactly those that a GPU would get.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outrider.kernels.gpu import TritonKernels, attention
from outrider.kernels.layout import RowLayout, Span, StateLayout, StateUse
from outrider.kernels.operations import (
    GELU_TANH,
    SILU,
    AddNormSpec,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    Gating,
    LinearSpec,
    Norm,
)
from outrider.kernels.sampling import SampledRows, SamplingTable
from outrider.kernels.weights import Weight, WeightFormat
from outrider.pages import CacheGroup

META = torch.device("meta")
BUILT_EXPERTS = {}


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def norm(width):
    return Norm(torch.ones(width), 1e-6)


class Pass:
    """Each method builds an operation at a real shape, in each weight format, and calls it once."""

    def __init__(self, requests, rows_each, deterministic):
        self.rows, self.kernels = requests * rows_each, TritonKernels(META, deterministic)
        self.spans = [Span(range(512), 100, rows_each - 3, [1, 3, 5], state=StateUse(slot)) for slot in range(requests)]

    def linear(self, outputs, inputs, **options):
        for format in WeightFormat:
            spec = LinearSpec(Weight(empty(outputs, inputs), format), **options)
            residual = None if spec.norm else empty(self.rows, outputs)
            self.kernels.linear(spec)(empty(self.rows, inputs), residual)

    def mlp(self, hidden, inner, gating=SILU):
        self.linear(2 * inner, hidden, norm=norm(hidden), gating=gating)
        self.linear(hidden, inner)

    def attention(self, heads, kv_heads, head_dim, pairs=None, norms=(), shared=None, **options):
        rotary = empty(8192, 2, pairs or head_dim // 2, dtype=torch.float32)
        options |= {f"{name}_norm": norm(head_dim) for name in norms}
        spec = AttentionSpec(heads, kv_heads, head_dim, 512, torch.bfloat16, rotary, **options)
        layer = self.kernels.attention(spec, shared)
        layer(empty(self.rows, spec.inputs), RowLayout.of(self.spans, META))
        return layer

    def experts(self, count, top_k, hidden, inner, gating=SILU, biased=False):
        for format in WeightFormat:
            biases = [empty(outputs) if biased else None for outputs in (2 * inner, hidden)]
            gate_up = LinearSpec(Weight(empty(2 * inner, hidden), format), biases[0], norm(hidden), gating)
            down = LinearSpec(Weight(empty(hidden, inner), format), biases[1])
            spec = ExpertsSpec(
                [gate_up] * count, [down] * count, top_k, True, empty(count), empty(1, dtype=torch.int32)
            )
            if (
                count,
                hidden,
                format,
            ) not in BUILT_EXPERTS:  # quantising hundreds of experts is slow, even with no data
                BUILT_EXPERTS[count, hidden, format] = self.kernels.experts(spec)
            experts, x = BUILT_EXPERTS[count, hidden, format], empty(self.rows, hidden)
            experts._deterministic = self.kernels._deterministic
            experts(x, empty(self.rows, count), RowLayout.of(self.spans, META), x)

    def delta_net(self, value_heads, max_nodes):
        convolution, rates = empty((2 * 16 + value_heads) * 128, 4), empty(value_heads)
        spec = DeltaNetSpec(16, value_heads, 128, 128, convolution, rates, rates, norm(128), 256, max_nodes)
        layout = StateLayout.of(self.spans, META, CacheGroup("recurrent", 256, max_nodes=max_nodes))
        self.kernels.delta_net(spec)(empty(self.rows, spec.inputs), layout)

    def gate(self, width, gate_width, gating=None):
        x = empty(self.rows, width)
        self.kernels.gate(GateSpec(width, gate_width, gating))(x, empty(self.rows, gate_width), x)

    def add_norm(self, width):
        self.kernels.add_norm(AddNormSpec(norm(width), 0.5))(empty(self.rows, width), empty(self.rows, width))

    def move(self, *layers):
        self.kernels.mover(layers)(empty(2, dtype=torch.int32), empty(2, dtype=torch.int32))

    def sample(self, vocab):
        table, ints = SamplingTable(META, vocab), partial(empty, dtype=torch.int32)
        rows = SampledRows(table, ints(1), ints(1, 2), ints(1, 1))
        for columns, masks in ((None, {0: np.ones(vocab, bool)}), (empty(vocab, dtype=torch.int64), None)):
            scores = self.kernels.process(empty(1, vocab), rows, vocab, columns, masks)
        self.kernels.count(table, ints(1), ints(1))
        self.kernels.accept(self.kernels.draw(scores, rows).tokens[:, 0], ints(1), ints(1), ints(2), 2)


def dense(run, hidden, inner, heads, vocab, norms=()):
    run.linear((heads + 16) * 128, hidden, norm=norm(hidden))
    run.attention(heads, 8, 128, norms=norms, window=4096, sinks=4)
    for fp8_cache in (False, True):
        run.move(run.attention(heads, 8, 128, norms=norms, fp8_cache=fp8_cache))
    run.linear(hidden, heads * 128)
    run.mlp(hidden, inner)
    run.linear(vocab, hidden, norm=norm(hidden))
    run.sample(vocab)


def granite_moe(run):
    run.attention(16, 8, 64, scale=1 / 64)
    run.linear(1024, 1024, scale=0.22)
    run.experts(32, 8, 1024, 512)


def qwen3_moe(run):
    run.attention(32, 4, 128, norms="qk")
    run.linear(128, 2048, norm=norm(2048))
    run.experts(128, 8, 2048, 768)


def gpt_oss(run):
    run.linear(80 * 64, 2880, bias=empty(80 * 64), norm=norm(2880))
    for fp8_cache in (False, True):
        run.attention(64, 8, 64, window=128, sink_logits=empty(64), fp8_cache=fp8_cache)
    run.experts(32, 4, 2880, 2880, Gating(1.702, limit=7, offset=1), biased=True)


def qwen3_5_moe(run):
    run.delta_net(32, max_nodes=33)
    for fp8_cache in (False, True):
        run.move(run.attention(16, 2, 256, pairs=32, norms="qk", rotary_distance=32, fp8_cache=fp8_cache))
    run.gate(16 * 256, 16 * 256)
    run.experts(256, 8, 2048, 512)
    run.linear(2048, 512)
    run.gate(2048, 1)
    run.sample(248320)


def qwen3_5(run):
    run.delta_net(16, max_nodes=3)
    run.delta_net(48, max_nodes=257)
    run.linear(2 * (16 + 48) * 128 + 2 * 48, 5120, norm=norm(5120))
    run.attention(24, 4, 256, pairs=32, norms="qk", rotary_distance=32)


def gemma4(run):
    for fp8_cache in (False, True):
        attend = partial(run.attention, scale=1.0, fp8_cache=fp8_cache)
        windowed = attend(32, 16, 256, norms="qkv", window=1024)
        full = attend(32, 4, 512, pairs=64, norms="qkv")
        attend(32, 4, 512, pairs=64, norms="q", kv_layer=0, shared=full)
        run.move(windowed, full)
    run.mlp(5376, 21504, GELU_TANH)
    run.add_norm(5376)
    run.gate(256, 256, GELU_TANH)


MODELS = {
    "Llama-3.1-8B": partial(dense, hidden=4096, inner=14336, heads=32, vocab=128256),
    "Qwen3-32B": partial(dense, hidden=5120, inner=25600, heads=64, vocab=151936, norms="qk"),
    "granite-3.1-1b-a400m": granite_moe,
    "Qwen3-30B-A3B": qwen3_moe,
    "gpt-oss-20b": gpt_oss,
    "Qwen3.5-35B-A3B": qwen3_5_moe,
    "Qwen3.5-dense": qwen3_5,
    "Gemma-4-31B": gemma4,
}


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(re.search(rf"\b{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL")}
    return {"registers": used["REG"], "spilled": used["STACK"] + used["LOCAL"], "shared": compiled.metadata.shared}


def main(capability, *models):
    """With no model named, it compiles for all."""
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    run, seen = JITFunction.run, set()

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            # A large pass launches attention's wide tile too, but only a prefill gets past its first lines.
            is_prefill = rows_each > 200 or options.get("BLOCK_QUERIES") == attention._WIDE.queries
            phase = "prefill" if is_prefill else "decode"
            print(
                json.dumps({"kernel": kernel.__name__, "model": model, "phase": phase} | resources(compiled)),
                flush=True,
            )

    JITFunction.run = compile_only
    for requests, rows_each in [(1, 5), (1, 200), (256, 8), (1, 2048)]:
        for model, deterministic in itertools.product(models or MODELS, (False, True)):
            MODELS[model](Pass(requests, rows_each, deterministic))


if __name__ == "__main__":
    main(*sys.argv[1:])
