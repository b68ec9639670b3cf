"""Time the target's share of a round on a random model of Llama-3.1-8B's shape, against `transformers`.

That is a pass over a chain of drafts, a draw after each, the acceptance walk, and the verdict's way back to the host.
"""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_common import Bench, RandomWeights
from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.layout import Span
from outrider.kernels.sampling import SampledRows, SamplingTable
from outrider.kernels.steps import StepLimits
from outrider.kernels.weights import WeightFormat
from outrider.models.architectures import native_config
from outrider.models.transformer import Transformer
from outrider.pages import pages_for

Rounds = list[tuple[int, int]]  # requests and draft length
VARIANTS = {  # graphs, int8, deterministic
    "graphs": (True, False, False),
    "eager": (False, False, False),
    "int8": (True, True, False),
    "determ.": (True, False, True),
}


def time_outrider(
    bench: Bench, rounds: Rounds, context: int, graphs: bool, int8: bool, deterministic: bool
) -> Iterator[float]:
    most, each, vocab = max(rounds)[0], pages_for(context + 9), bench.config.vocab_size
    kernels = CheckedKernels(TritonKernels(bench.device, deterministic), vocab, StepLimits(most, 9) if graphs else None)
    config = native_config(bench.config)
    groups = [group._replace(size=most * each) for group in config.cache_groups()]
    format = WeightFormat.INT8 if int8 else WeightFormat.DENSE
    model = Transformer(config, RandomWeights(bench), kernels, groups=groups, max_len=context + 9, format=format)
    if kernels.warnings:
        raise RuntimeError("\n".join(kernels.warnings))
    tables = [range(request * each, (request + 1) * each) for request in range(most)]
    for table in tables:
        model.forward([1] * context, [Span(table, 0, context)], [])
    sampling = SamplingTable(bench.device, vocab)

    def verify(requests: int, length: int) -> object:
        rows, chain = requests * (length + 1), [2 ** (node + 1) - 1 for node in range(length + 1)]
        spans, numbers = [Span(table, context, 0, chain) for table in tables[:requests]], np.arange(rows) % (length + 1)
        greedy = [np.zeros(rows), np.zeros((rows, 2)), np.zeros((rows, 0))]
        trees = [np.ones(rows), numbers - 1, np.arange(0, rows + 1, length + 1)]
        output = model.forward([1] * rows, spans, range(rows), extras=[*greedy, *trees])
        slots, keys, paths, tokens, parents, bounds = output.extras
        sampled = SampledRows(sampling, slots, keys, paths)
        draws = kernels.draw(kernels.process(output.logits, sampled, vocab), sampled).tokens[:, 0]
        return kernels.accept(draws, tokens, parents, bounds, length + 1).tolist()

    return (bench.wall_time(partial(verify, *shape)) for shape in rounds)


def time_transformers(bench: Bench, rounds: Rounds, context: int) -> Iterator[float]:
    with bench.device:
        model: Any = AutoModelForCausalLM.from_config(bench.config, dtype=bench.dtype).eval()

    def verify(tokens: torch.Tensor, **cache: Any) -> object:
        drawn = model(tokens, **cache).logits.argmax(2).tolist()
        next(iter(cache.values())).crop(-tokens.shape[1])
        return drawn

    for requests, length in rounds:
        ones = partial(torch.ones, dtype=torch.int64, device=bench.device)
        output = model(ones(requests, context), use_cache=True, logits_to_keep=1)
        cache = {name: value for name, value in output.items() if name != "logits"}  # its name depends on the version
        yield bench.wall_time(partial(verify, ones(requests, length + 1), **cache))


@torch.inference_mode()
def main() -> None:
    bench = Bench(__doc__)
    context, rounds = (4, [(1, 0), (2, 2)]) if bench.toy else (1000, [(1, 0), (1, 4), (1, 8), (16, 0), (16, 4)])
    timers = {name: partial(time_outrider, bench, rounds, context, *flags) for name, flags in VARIANTS.items()}
    print(f"milliseconds, after a context of {context}, for (requests, draft length)")
    print(f"{'':14}", *(f"{shape!s:>10}" for shape in rounds), sep="")
    for name, timer in (timers | {"transformers": partial(time_transformers, bench, rounds, context)}).items():
        with bench.case(name):
            print(f"{name:14}", *(f"{1000 * seconds:10.2f}" for seconds in timer()), sep="")
        gc.collect()
        torch.cuda.empty_cache()
    bench.finish()


if __name__ == "__main__":
    main()
