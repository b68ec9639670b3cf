"""What a pass costs on a random Qwen3.5 of 0.8B, against a dense model whose matrices have as many weights.

The two models take turns. Each pass verifies a chain, and the whole of the chain before it counts as accepted, so the
recurrent layers have the most nodes to fold into their state that they can have.
"""

import argparse
import math
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from outrider.kernels.cpu import CpuKernels
from outrider.kernels.layout import Span, StateUse
from outrider.kernels.operations import LinearSpec
from outrider.kernels.weights import WeightFormat
from outrider.models.architectures import native_config
from outrider.models.config import ModelConfig
from outrider.models.outline import OutlineLoader
from outrider.models.transformer import Transformer
from outrider.pages import pages_for

COMMON: dict[str, Any] = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
HYBRID: dict[str, Any] = {
    "intermediate_size": 3584,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 6,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


class RandomWeights:
    """Every tensor repeats the same random numbers, which is far quicker than drawing them all."""

    def __init__(self) -> None:
        self._numbers = (torch.randn(1_000_003) * 0.02).bfloat16()

    def __contains__(self, name: str) -> bool:
        return name.startswith("model.") and name.endswith(".weight")

    def read(self, name: str, *shape: int) -> Tensor:
        count = math.prod(shape)
        values = self._numbers.repeat(math.ceil(count / len(self._numbers)))[:count].view(shape)
        return values + 1 if "norm" in name else values


def matrix_weights(config: ModelConfig) -> int:
    """How many a pass reads, those of the output head included."""
    load = OutlineLoader.of(config.hidden_size)
    specs = [config.read_head(load), *(spec for layer in config.read_layers(load) for spec, _, _ in layer)]
    return sum(spec.weight.values.numel() for spec in specs if isinstance(spec, LinearSpec))


def dense_config(weights: int) -> ModelConfig:
    """A Qwen3 whose MLP is just wide enough to make up that many weights."""

    def with_mlp(width: int) -> ModelConfig:
        return native_config(AutoConfig.for_model("qwen3", **COMMON, intermediate_size=width))

    step = 64
    smallest = matrix_weights(with_mlp(step))
    for_each_step = matrix_weights(with_mlp(2 * step)) - smallest
    return with_mlp(step + step * round((weights - smallest) / for_each_step))


class Decoding:
    """One sequence on one model."""

    def __init__(self, config: ModelConfig, kernels: CpuKernels, format: WeightFormat, max_len: int, rows: int) -> None:
        self._pages = range(pages_for(max_len))
        groups = [
            group._replace(size=1 if group.kind == "recurrent" else len(self._pages))
            for group in config.cache_groups(max_nodes=rows)
        ]
        self._model = Transformer(config, RandomWeights(), kernels, groups=groups, max_len=max_len, format=format)
        self._length = self._accepted = 0

    def prefill(self, count: int) -> None:
        self._model.forward(range(count), [Span(self._pages, 0, count)], [count - 1])
        self._length, self._accepted = count, 0

    def verify(self, rows: int) -> float:
        """Returns the seconds that the pass took, logits included."""
        chain = [(1 << depth) - 1 for depth in range(1, rows + 1)]
        span = Span(self._pages, self._length, 0, chain, state=StateUse(accepted=range(self._accepted)))
        tokens = range(self._length, self._length + rows)
        start = time.perf_counter()
        self._model.forward(tokens, [span], range(rows))
        seconds = time.perf_counter() - start
        self._length, self._accepted = self._length + rows, rows
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--context", type=int, default=64, help="tokens in the cache before the first pass")
    parser.add_argument("--passes", type=int, default=30)
    parser.add_argument("--quantization", type=WeightFormat, default=WeightFormat.INT8, metavar="{int8,none}")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    hybrid_config = native_config(AutoConfig.for_model("qwen3_5_text", **COMMON, **HYBRID))
    configs = [hybrid_config, dense_config(matrix_weights(hybrid_config))]
    print("millions of weights:", *(f"{matrix_weights(config) / 1e6:.1f}" for config in configs))
    kernels, most_rows = CpuKernels(args.threads), max(args.rows)
    max_len = args.context + (args.passes + 1) * most_rows
    hybrid, dense = (Decoding(config, kernels, args.quantization, max_len, most_rows) for config in configs)

    print("rows  hybrid (ms)  dense (ms)  median ratio")
    for rows in args.rows:
        for model in (hybrid, dense):
            model.prefill(args.context)
            model.verify(rows)  # it has no accepted nodes to fold in, so it is not counted
        turns = [(hybrid.verify(rows), dense.verify(rows)) for _ in range(args.passes)]
        hybrid_ms, dense_ms = (1000 * statistics.median(seconds) for seconds in zip(*turns, strict=True))
        ratio = statistics.median(on_hybrid / on_dense for on_hybrid, on_dense in turns)
        print(f"{rows:4}  {hybrid_ms:11.1f}  {dense_ms:10.1f}  {ratio:12.2f}")


if __name__ == "__main__":
    main()
