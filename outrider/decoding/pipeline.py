"""The one logits pipeline, which the target and model drafters share."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from outrider.kernels.interface import Draw, DrawRule, Kernels
from outrider.wire.worker_pb2 import Reading, Sampling


class Site(NamedTuple):
    """The place in a request's output for which a row of logits is drawn."""

    sampling: Sampling
    output_index: int


def noise_key(seed: int, choice: int, output_index: int) -> int:
    """The noise depends on nothing else, so the token drawn does not depend on what was drafted."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice} {output_index}".encode(), digest_size=8).digest())


class LogitsPipeline:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        """`vocab_size` leaves out the ids that only pad a model's matrices."""
        self._kernels = kernels
        self._vocab_size = vocab_size

    def draw(self, logits: Tensor, sites: Sequence[Site]) -> list[Draw]:
        rules = [
            DrawRule(s.temperature, s.top_p, s.top_k, noise_key(s.seed, s.choice, output_index))
            for s, output_index in sites
        ]
        return self._kernels.draw(logits[:, : self._vocab_size], rules)

    def read(self, logits: Tensor, token: int, top_n: int) -> Reading:
        """Raw log probabilities from one row. Taking rows singly keeps torch's summation order fixed."""
        logprobs = logits[: self._vocab_size].float().log_softmax(0)
        top = logprobs.topk(min(top_n, self._vocab_size))
        return Reading(
            token=token,
            logprob=logprobs[token].item(),
            top_tokens=top.indices.tolist(),
            top_logprobs=top.values.tolist(),
        )
