"""A sequence's tokens, and what the logits pipeline derives from them."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from outrider.decoding.guide import Guide
from outrider.kernels.sampling import Sampling
from outrider.kernels.transfer import upload
from outrider.wire.worker_pb2 import SequenceSettings

_MOST_UNCOUNTED = 256


class History:
    """A sequence's committed tokens. Methods that depend on a draft take the node's ancestors as `path`."""

    def __init__(self, settings: SequenceSettings, guide: Guide | None, vocab_size: int, device: torch.device) -> None:
        self.settings, self.choice, self.guide = settings, settings.choice, guide
        self.tokens: list[int] = []
        self.lost = False  # the grammar refused a token that its own mask had allowed
        sampling = settings.sampling
        self.prompt_len = settings.prompt_len
        self.sampling = Sampling(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition=sampling.repetition_penalty or 1.0,
            frequency=sampling.frequency_penalty,
            presence=sampling.presence_penalty,
        )
        if sampling.logit_bias:
            bias = np.zeros(vocab_size)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            self.sampling.bias = upload(bias, device, np.float32)
        if sampling.HasField("repetition_penalty") or sampling.presence_penalty or sampling.frequency_penalty:
            self.sampling.counts = torch.zeros((2, vocab_size), device=device)
        self.uncounted: list[int] = []  # output that the next pass is to add to those counts
        self.has_external_draft = bool(settings.external_draft.tokens)
        self.is_classic = bool(settings.external_draft.distributions)
        self.logprobs = settings.logprobs if settings.HasField("logprobs") else None
        self._min_tokens, self._seed = sampling.min_tokens, sampling.seed
        self._first_key, self._keys = 0, b""  # the noise keys of some consecutive output indices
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
        child.sampling, child.uncounted, child._keys = replace(self.sampling), list(self.uncounted), b""
        if self.sampling.counts is not None:
            child.sampling.counts = self.sampling.counts.clone()
        return child

    def unconstrained(self) -> "History":
        """Returns a history with the same noise and filters but no penalties, bans or guide, for a row inside the
        known tokens. Those have already moved past it."""
        past = copy.copy(self)
        past.sampling, past.uncounted = replace(self.sampling, counts=None), []
        past.guide, past._ban_lengths = None, []
        return past

    def truncated(self, length: int) -> "History":
        past = copy.copy(self)
        past.tokens = self.tokens[:length]
        return past

    @property
    def has_masks(self) -> bool:
        """Whether some tokens may not be allowed next."""
        return bool(self.guide or self._ban_lengths) or len(self.tokens) - self.prompt_len < self._min_tokens

    def append(self, tokens: Sequence[int]) -> None:
        in_prompt = max(0, self.prompt_len - len(self.tokens))
        self.tokens += tokens
        if (counts := self.sampling.counts) is not None:
            if in_prompt:
                _count(counts[0], tokens[:in_prompt])
            self.uncounted += tokens[in_prompt:]
            if len(self.uncounted) > _MOST_UNCOUNTED:
                _count(counts[1], self.uncounted)
                self.uncounted = []
        if self.guide:
            if not self.walk_to(tokens[in_prompt:]):
                self.lost = True
            self.guide.settle()
            self._pushed = []

    def output_len(self, path: Sequence[int]) -> int:
        return len(self.tokens) + len(path) - self.prompt_len

    def noise_key(self, path: Sequence[int], purpose: str = "") -> int:
        """Depends only on the seed, the choice and the output index, so a draw does not depend on the draft."""
        return int.from_bytes(self._hash(self.output_len(path), purpose))

    def noise_keys(self, count: int) -> bytes:
        """The keys of the next tokens, as little-endian uint64. Each is hashed only once, and none if it is greedy."""
        if not self.sampling.temperature:
            return bytes(8 * count)
        first = len(self.tokens) - self.prompt_len
        keys = self._keys[8 * (first - self._first_key) :] if first >= self._first_key else b""
        if len(keys) < 8 * count:
            keys += b"".join([self._hash(index)[::-1] for index in range(first + len(keys) // 8, first + count)])
        self._first_key, self._keys = first, keys
        return keys[: 8 * count]

    def _hash(self, index: int, purpose: str = "") -> bytes:
        return hashlib.blake2b(f"{self._seed} {self.choice} {index}{purpose}".encode(), digest_size=8).digest()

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
