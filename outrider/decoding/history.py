"""A sequence's tokens, and what the logits pipeline derives from them."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.decoding.guide import Guide
from outrider.kernels.transfer import upload
from outrider.wire.worker_pb2 import SequenceSettings


class History:
    """A sequence's committed tokens. Methods that depend on a draft take the node's ancestors as `path`."""

    def __init__(self, settings: SequenceSettings, guide: Guide | None, vocab_size: int, device: torch.device) -> None:
        self.settings, self.choice, self.guide = settings, settings.choice, guide
        self.tokens: list[int] = []
        self.lost = False  # the grammar refused a token that its own mask had allowed
        sampling = settings.sampling
        self.bias: Tensor | None = None
        if sampling.logit_bias:
            bias = np.zeros(vocab_size)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            self.bias = upload(bias, device, np.float32)
        # [2 (in the prompt, in the output), vocab]
        self.counts: Tensor | None = None
        if sampling.HasField("repetition_penalty") or sampling.presence_penalty or sampling.frequency_penalty:
            self.counts = torch.zeros((2, vocab_size), device=device)
        self._banned_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in sampling.bad_words:
            self._banned_after[tuple(word.tokens[:-1])].append(word.tokens[-1])
        self._ban_lengths = sorted({len(prefix) for prefix in self._banned_after})
        self._pushed: list[int] = []  # the draft tokens that the guide has consumed

    def fork(self, choice: int) -> "History":
        self.walk_to(())
        child = copy.copy(self)
        child.choice, child.tokens, child._pushed = choice, list(self.tokens), []
        child.guide = self.guide and self.guide.fork()
        child.counts = None if self.counts is None else self.counts.clone()
        return child

    def unconstrained_prefix(self, length: int) -> "History":
        """Returns the history of the first `length` tokens, with the same noise and filters but no penalties, bans or
        guide.
        """
        past = copy.copy(self)
        past.tokens, past.guide, past.counts, past._ban_lengths = self.tokens[:length], None, None, []
        return past

    def append(self, tokens: Sequence[int]) -> None:
        in_prompt = max(0, self.settings.prompt_len - len(self.tokens))
        self.tokens += tokens
        if self.counts is not None:
            _count(self.counts[0], tokens[:in_prompt])
            _count(self.counts[1], tokens[in_prompt:])
        if self.guide:
            if not self.walk_to(tokens[in_prompt:]):
                self.lost = True
            self.guide.settle()
            self._pushed = []

    def output_len(self, path: Sequence[int]) -> int:
        return len(self.tokens) + len(path) - self.settings.prompt_len

    def noise_key(self, path: Sequence[int], purpose: str = "") -> int:
        """Depends only on the seed, the choice and the output index, so a draw does not depend on the draft."""
        name = f"{self.settings.sampling.seed} {self.choice} {self.output_len(path)}{purpose}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())

    def banned(self, path: Sequence[int]) -> list[int]:
        """Returns the tokens that would complete a bad word."""
        if not self._ban_lengths:
            return []
        tail = (*self.tokens[-1 - self._ban_lengths[-1] :], *path)
        prefixes = (tail[len(tail) - length :] for length in self._ban_lengths if length <= len(tail))
        return [token for prefix in prefixes for token in self._banned_after.get(prefix, ())]

    def walk_to(self, path: Sequence[int]) -> bool:
        """Moves the guide to the end of `path`. Returns False if it refuses a token on the way."""
        if self.guide:
            while self._pushed != list(path[: len(self._pushed)]):
                self._pushed.pop()
                self.guide.pop()
            for token in path[len(self._pushed) :]:
                if not self.guide.push(token):
                    return False
                self._pushed.append(token)
        return True


def _count(counts: Tensor, tokens: Sequence[int]) -> None:
    indices = upload(list(tokens), counts.device)
    counts.index_add_(0, indices, counts.new_ones(len(indices)))
