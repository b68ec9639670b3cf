"""Compile every Triton kernel to machine code, with no GPU, and print what each needs as lines of JSON.

The real operations are called on tensors that have no data, and launches only compile. So the arguments, tile sizes and
specialisations are exactly those that a GPU would get.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outrider.kernels.gpu import TritonKernels
from outrider.kernels.interface import DrawRule, Guesses, RowEdit
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.operations import SILU, AttentionSpec, LinearSpec, Norm
from outrider.kernels.weights import Weight
from tests.support.tiny import weight_format

META = torch.device("meta")
MODELS = {  # hidden, intermediate, heads, KV heads, head_dim, vocab, whether queries and keys are normed
    "Llama-3.1-8B": (4096, 14336, 32, 8, 128, 128256, False),
    "Qwen3-32B": (5120, 25600, 64, 8, 128, 151936, True),
}


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def exercise(model, rows):
    hidden, inner, heads, kv_heads, head_dim, vocab, qk_norm = MODELS[model]
    norm, head_norm = Norm(torch.ones(hidden), 1e-6), Norm(torch.ones(head_dim), 1e-6) if qk_norm else None
    width, rotary = (heads + 2 * kv_heads) * head_dim, empty(8192, 2, head_dim // 2, dtype=torch.float32)
    for deterministic in (False, True):
        kernels = TritonKernels(META, deterministic)
        for int8 in (False, True):
            for outputs, inputs in [(width, hidden), (2 * inner, hidden), (vocab, hidden)]:
                spec = LinearSpec(
                    Weight(empty(outputs, inputs), weight_format(int8)),
                    norm=norm,
                    gating=SILU if outputs == 2 * inner else None,
                )
                kernels.linear(spec)(empty(rows, inputs))
            for inputs in (heads * head_dim, inner):
                kernels.linear(LinearSpec(Weight(empty(hidden, inputs), weight_format(int8))))(
                    empty(rows, inputs), empty(rows, hidden)
                )
        for window in [(None, 0), (4096, 4)]:
            spec = AttentionSpec(heads, kv_heads, head_dim, 512, torch.bfloat16, rotary, *window, head_norm, head_norm)
            layer = kernels.attention(spec)
            layer(empty(rows, width), RowLayout.of([Span(range(512), 100, rows - 3, [1, 3, 5])], META))
    kernels.mover([layer])(empty(2, dtype=torch.int64), empty(2, dtype=torch.int64))
    for columns in (None, empty(vocab, dtype=torch.int64)):
        scores = kernels.process(empty(1, vocab), [RowEdit(allowed=np.ones(vocab, bool))], vocab, columns)
    kernels.accept(kernels.draw(scores, [DrawRule()]).tokens[:, 0], [Guesses(0, [1], [0])], 1)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(re.search(rf"\b{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL")}
    return {"registers": used["REG"], "spilled": used["STACK"] + used["LOCAL"], "shared": compiled.metadata.shared}


def main(capability, model):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    run, seen = JITFunction.run, set()

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps({"kernel": kernel.__name__, "phase": phase} | resources(compiled)), flush=True)

    JITFunction.run = compile_only
    for phase, rows in [("decode", 5), ("decode", 200), ("prefill", 2048)]:  # noqa: B007
        exercise(model, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
