"""What the GPU benchmarks share: a model shape, random weights and a stopwatch."""

import argparse
import contextlib
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from outrider.kernels import transfer

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_TOY = dict(zip(LLAMA_8B, (32, 64, 1, 64, 2, 1), strict=True))


class Bench:
    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--toy", action="store_true", help="only check that it runs; works under the interpreter")
        self.toy: bool = parser.parse_args().toy
        if not torch.cuda.is_available() and not (self.toy and os.environ.get("TRITON_INTERPRET")):
            sys.exit("this needs a GPU and a CUDA build of torch")
        on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        self.dtype = torch.bfloat16 if on_gpu else torch.float32
        self.config: Any = AutoConfig.for_model(
            "llama", max_position_embeddings=16384, **_TOY if self.toy else LLAMA_8B
        )
        self._failed: list[str] = []
        print(torch.cuda.get_device_name() if on_gpu else "the interpreter: these times mean nothing")

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[None]:
        """One that fails is reported, and the others go on."""
        try:
            yield
        except Exception:
            print(f"{name} failed:", traceback.format_exc(), sep="\n")
            self._failed.append(name)

    def finish(self) -> None:
        if self._failed:
            sys.exit(f"these cases failed: {'; '.join(self._failed)}")

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def wall_time(self, work: Callable[[], object]) -> float:
        """The median, in seconds, with the host's share."""
        times = []
        for _ in range(1 if self.toy else 25):
            transfer.wait(self.device)
            start = time.perf_counter()
            work()
            transfer.wait(self.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def device_time(self, work: Callable[[], object]) -> float:
        """The median, in seconds, from a cold L2 cache."""
        if self.toy:
            return self.wall_time(work)
        from triton.testing import do_bench

        return float(do_bench(work, return_mode="median")) / 1000


class RandomWeights:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def read(self, name: str, *shape: int) -> Tensor:
        return self._bench.random(*shape) * 0.02 + (len(shape) == 1)
