"""The one logits pipeline, which the target and model drafters share.

In order: bias, penalties, bans, the guide's mask; then, in the kernel, temperature, top-k, top-p, min-p and the draw.
Each step is elementwise on one row, so a row's result does not depend on the batch.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from outrider.decoding.classic import classic_draw
from outrider.decoding.guide import Guide, GuideError
from outrider.decoding.history import History
from outrider.kernels.interface import Draw, DrawRule, Kernels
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


def _pick(draw: Draw, failure: Failure | None) -> Pick:
    return Pick(draw.token, 0.0, failure or NOT_FINITE) if failure or math.isnan(draw.confidence) else Pick(*draw)


class LogitsPipeline:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        """Logits beyond the vocabulary only pad a model's matrices, and are never looked at."""
        self.kernels = kernels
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
        return History(settings, guide, len(self._vocabulary), self.kernels.device)

    def draw(self, logits: Tensor, sites: Sequence[Site]) -> list[Pick]:
        scores, rules, failures = self._prepare(logits, sites)
        picks = list(map(_pick, self.kernels.draw(scores, rules), failures))
        for row, (history, path) in enumerate(sites):
            if not picks[row].failure and (token := classic_draw(scores[row], rules[row], history, path)) is not None:
                picks[row] = picks[row]._replace(token=token)
        return picks

    def guess(
        self, logits: Tensor, sites: Sequence[Site], counts: Sequence[int], least: Sequence[float]
    ) -> list[list[Pick]]:
        """For each site, its draw and then runners-up with `least` times its confidence: at most `counts` in all."""
        scores, rules, failures = self._prepare(logits, sites)
        guesses: list[list[Pick]] = [[] for _ in sites]
        rest = [1.0] * len(sites)  # the confidence that the tokens not yet picked share
        rows = [row for row, failure in enumerate(failures) if not failure]
        while rows:
            draws = self.kernels.draw(scores if len(rows) == len(scores) else scores[rows], [rules[r] for r in rows])
            going_on = []
            for row, (token, share) in zip(rows, draws, strict=True):
                if math.isnan(share) or (guesses[row] and share * rest[row] < least[row] * guesses[row][0].confidence):
                    continue
                guesses[row].append(Pick(token, share * rest[row]))
                rest[row] *= 1 - share
                if len(guesses[row]) < counts[row] and rest[row] >= least[row] * guesses[row][0].confidence:
                    scores[row, token] = -math.inf
                    going_on.append(row)
            rows = going_on
        return guesses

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

    def _prepare(self, logits: Tensor, sites: Sequence[Site]) -> tuple[Tensor, list[DrawRule], list[Failure | None]]:
        scores = logits[:, : len(self._vocabulary)].to(torch.float32, copy=True)
        failures = [self._process(row, site) for row, site in zip(scores, sites, strict=True)]
        rules = []
        for history, path in sites:
            s = history.settings.sampling
            rules.append(DrawRule(s.temperature, s.top_p, s.top_k, history.noise_key(path), s.min_p))
        return scores, rules, failures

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
