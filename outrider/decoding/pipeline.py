"""The one logits pipeline, which the target and model drafters share.

In order: bias, penalties, bans, the guide's mask; then, in the kernel, temperature, top-k, top-p, min-p and the draw.
Each step is elementwise on one row, so a row's result does not depend on the batch.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from outrider.decoding.guide import Guide, GuideError
from outrider.decoding.history import History
from outrider.kernels.interface import DrawRule, Kernels
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Candidate, Reading, SequenceSettings

if TYPE_CHECKING:
    from outrider.decoding.matchers import Matchers


class Site(NamedTuple):
    """The place for which a row of logits is drawn: after a sequence's committed tokens, and then `path`."""

    history: History
    path: Sequence[int] = ()


class Failure(NamedTuple):
    message: str
    code: str = ""  # set if the request is to blame


NOT_FINITE = Failure("the model's logits are not finite")
DEAD_END = Failure("the request's constraints leave no token to choose", "no_token_allowed")


class Pick(NamedTuple):
    token: int
    confidence: float
    failure: Failure | None = None


def noise_key(seed: int, choice: int, output_index: int) -> int:
    """The noise depends on nothing else, so the token drawn does not depend on what was drafted."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice} {output_index}".encode(), digest_size=8).digest())


class LogitsPipeline:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        """Logits beyond the vocabulary only pad a model's matrices, and are never looked at."""
        self._kernels = kernels
        self._vocabulary = vocabulary

    @cached_property
    def matchers(self) -> "Matchers":
        from outrider.decoding.matchers import Matchers  # without grammars, xgrammar need not be installed

        return Matchers(self._vocabulary)

    def history(self, message: SequenceSettings) -> History:
        settings = SequenceSettings()
        settings.CopyFrom(message)  # a view would keep the whole call alive
        matcher = self.matchers.start(settings.grammar) if settings.HasField("grammar") else None
        rules = settings.reasoning
        guided = matcher or rules.answer_tags or rules.HasField("budget")
        guide = Guide(self._vocabulary, rules, matcher) if guided else None
        return History(settings, guide, len(self._vocabulary), self._kernels.device)

    def draw(self, logits: Tensor, sites: Sequence[Site]) -> list[Pick]:
        scores = logits[:, : len(self._vocabulary)].to(torch.float32, copy=True)
        failures = [self._process(row, site) for row, site in zip(scores, sites, strict=True)]
        rules = []
        for history, path in sites:
            s = history.settings.sampling
            key = noise_key(s.seed, history.choice, history.output_len(path))
            rules.append(DrawRule(s.temperature, s.top_p, s.top_k, key, s.min_p))
        return [
            Pick(token, 0.0, failure or NOT_FINITE) if failure or math.isnan(confidence) else Pick(token, confidence)
            for (token, confidence), failure in zip(self._kernels.draw(scores, rules), failures, strict=True)
        ]

    def rank(self, logits: Tensor, history: History, count: int) -> list[Candidate] | Failure:
        """The best next tokens for beam search. As in `transformers`, the pipeline acts on log probabilities."""
        raw = self._logprobs(logits)
        scores = raw.clone()
        if scores.isnan().any():
            return NOT_FINITE
        if (failure := self._process(scores, Site(history))) and failure is not DEAD_END:
            return failure
        best = scores.topk(min(count, len(scores)))
        found = zip(best.indices.tolist(), best.values.tolist(), raw[best.indices].tolist(), strict=True)
        return [
            Candidate(token=token, score=score, logprob=logprob) for token, score, logprob in found if score > -math.inf
        ]

    def read(self, logits: Tensor, token: int, top_n: int) -> Reading:
        """Raw log probabilities from one row. Taking rows singly keeps torch's summation order fixed."""
        logprobs = self._logprobs(logits).nan_to_num(nan=-math.inf, neginf=-math.inf)
        values, indices = (found.tolist() for found in logprobs.topk(min(top_n, len(logprobs))))
        return Reading(token=token, logprob=logprobs[token].item(), top_tokens=indices, top_logprobs=values)

    def _logprobs(self, logits: Tensor) -> Tensor:
        return logits[: len(self._vocabulary)].float().log_softmax(0)

    def _process(self, scores: Tensor, site: Site) -> Failure | None:
        """Change one row in place."""
        history, path = site
        sampling = history.settings.sampling
        if history.lost:
            return Failure("the grammar cannot be followed: it refused a token that it had allowed", "invalid_grammar")
        if history.bias is not None:
            scores += history.bias
        if (counts := history.counts(path)) is not None:
            if sampling.HasField("repetition_penalty"):
                penalty = sampling.repetition_penalty
                lowered = torch.where(scores < 0, scores * penalty, scores / penalty)
                scores.copy_(torch.where(counts[0] + counts[1] > 0, lowered, scores))
            scores -= counts[1] * sampling.frequency_penalty + counts[1].sign() * sampling.presence_penalty

        restricted = False
        if banned := history.banned(path):
            scores[banned], restricted = -math.inf, True
        # A node that the guide refuses is never accepted, and what follows its end is never committed.
        if history.guide and history.walk_to(path) and not history.guide.ended:
            try:
                allowed = history.guide.mask()
            except GuideError as error:
                return Failure(str(error), "grammar_too_slow")
            if allowed is not None:
                scores.masked_fill_(torch.as_tensor(~allowed, device=scores.device), -math.inf)
                restricted = True
        if history.output_len(path) < sampling.min_tokens:
            ends = list(sampling.end_tokens)
            before, scores[ends] = scores[ends], -math.inf
            if scores.max() == -math.inf:  # a grammar that is complete may end early
                scores[ends] = before
        return DEAD_END if restricted and scores.max() == -math.inf else None
