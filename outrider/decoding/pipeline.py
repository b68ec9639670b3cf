"""The one logits pipeline, which the target and the drafters share.

In order: bias, penalties, bans, the guide's mask; then temperature, top-k, top-p, min-p and the draw. The host works
out each row's edits and the kernels apply them, so nothing but `guess` waits for the device. A result that the host
needs comes as a `Later`, to be called after `transfer.wait`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from outrider.decoding.classic import classic_draw
from outrider.decoding.guide import Guide, Mask
from outrider.decoding.history import History
from outrider.grammars.source import GrammarError
from outrider.kernels import transfer
from outrider.kernels.interface import DrawRule, Draws, Kernels, RowEdit
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Candidate, Reading, SequenceSettings

if TYPE_CHECKING:
    from outrider.decoding.matchers import Matchers

T = TypeVar("T")
Later = Callable[[], T]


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


def _picks(draws: Draws, failures: Sequence[Failure | None]) -> Later[list[list[Pick]]]:
    tokens, confidences = map(transfer.download, draws)

    def pick(token: int, confidence: float, failure: Failure | None) -> Pick:
        return Pick(token, 0.0, failure or NOT_FINITE) if failure or math.isnan(confidence) else Pick(token, confidence)

    return lambda: [
        [pick(token, confidence, failure) for token, confidence in zip(*row, strict=True)]
        for *row, failure in zip(tokens.tolist(), confidences.tolist(), failures, strict=True)
    ]


def _rule(site: Site) -> DrawRule:
    sampling = site.history.settings.sampling
    return DrawRule(
        sampling.temperature, sampling.top_p, sampling.top_k, site.history.noise_key(site.path), sampling.min_p
    )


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

    def draw(self, logits: Tensor, sites: Sequence[Site]) -> tuple[Tensor, Later[list[Pick]]]:
        """A token for each site, on the device and on the host."""
        (scores, failures), rules = self._process(logits, sites), [*map(_rule, sites)]
        draws = self.kernels.draw(scores, rules)
        for row, (history, path) in enumerate(sites):
            if history.settings.external_draft.distributions:
                token = classic_draw(scores[row], rules[row], history, path)
                draws.tokens[row] = draws.tokens[row] if token is None else token
        picks = _picks(draws, failures)
        return draws.tokens[:, 0], lambda: [pick for [pick] in picks()]

    def guess(self, logits: Tensor, sites: Sequence[Site], count: int, columns: Tensor | None) -> list[list[Pick]]:
        """For each site, its draw and its runners-up: those of `count` that are possible. `columns` is the kernel's."""
        scores, failures = self._process(logits, sites, columns)
        picks = _picks(self.kernels.draw(scores, [*map(_rule, sites)], count), failures)
        transfer.wait(logits.device)
        return [[pick for pick in row if pick.confidence] for row in picks()]

    def rank(self, logits: Tensor, history: History, count: int) -> Later[list[Candidate] | Failure]:
        """The best tokens after one row, for beam search. As in `transformers`, edits act on log probabilities."""
        raw = self._logprobs(logits)
        scores, [failure] = self._process(raw, [Site(history)])
        best = scores[0].topk(min(count, scores.shape[1]))
        is_broken, *found = map(transfer.download, (raw.isnan().any(), *best, raw[0][best.indices]))

        def ranked() -> list[Candidate] | Failure:
            if is_broken or (failure and failure is not DEAD_END):
                return failure or NOT_FINITE
            rows = zip(*(column.tolist() for column in found), strict=True)
            return [Candidate(token=token, score=score, logprob=p) for score, token, p in rows if score > -math.inf]

        return ranked

    def read(self, logits: Tensor, tokens: Tensor, top_ns: Sequence[int]) -> Later[list[Reading]]:
        """Raw log probabilities: for each row, its token's and those of so many of the best."""
        logprobs = self._logprobs(logits)
        own = logprobs.gather(1, tokens[:, None].long())[:, 0]
        best, best_tokens = logprobs.topk(min(max(top_ns), logprobs.shape[1]))
        own, best = (values.nan_to_num(nan=-math.inf, neginf=-math.inf) for values in (own, best))
        found = [*map(transfer.download, (tokens, own, best, best_tokens))]
        return lambda: [
            Reading(token=token, logprob=logprob, top_tokens=indices[:top_n], top_logprobs=values[:top_n])
            for token, logprob, values, indices, top_n in zip(
                *(column.tolist() for column in found), top_ns, strict=True
            )
        ]

    def _logprobs(self, logits: Tensor) -> Tensor:
        """On a GPU the order of a row's sum depends on its alignment, so each row gets a buffer of its own."""
        return torch.stack([row[: len(self._vocabulary)].to(torch.float32, copy=True).log_softmax(0) for row in logits])

    def _process(
        self, logits: Tensor, sites: Sequence[Site], columns: Tensor | None = None
    ) -> tuple[Tensor, list[Failure | None]]:
        edits, failures = [], []
        for history, path in sites:
            allowed, sampling = self._allowed(history, path), history.settings.sampling
            failures.append(
                allowed if isinstance(allowed, Failure) else None if allowed is None or allowed.any() else DEAD_END
            )
            penalties = (sampling.repetition_penalty or 1.0, sampling.frequency_penalty, sampling.presence_penalty)
            mask = None if isinstance(allowed, Failure) else allowed
            edits.append(RowEdit(history.bias, history.counts, path, *penalties, mask))
        return self.kernels.process(logits, edits, len(self._vocabulary), columns), failures

    def _allowed(self, history: History, path: Sequence[int]) -> Mask | Failure | None:
        """None allows every token."""
        if history.lost:
            return Failure("the grammar cannot be followed: it refused a token that it had allowed")
        allowed = None
        # A node that the guide refuses is never accepted, and what follows its end is never committed.
        if history.guide and history.walk_to(path) and not history.guide.ended:
            try:
                allowed = history.guide.mask()
            except GrammarError as error:
                return Failure(str(error), "grammar_too_slow")
        if banned := history.banned(path):
            allowed = self._without(allowed, banned)
        sampling = history.settings.sampling
        if history.output_len(path) < sampling.min_tokens:
            going_on = self._without(allowed, list(sampling.end_tokens))
            allowed = going_on if going_on.any() else allowed  # a grammar that is complete may end early
        return allowed

    def _without(self, allowed: Mask | None, tokens: list[int]) -> Mask:
        fewer = np.ones(len(self._vocabulary), bool) if allowed is None else allowed.copy()
        fewer[tokens] = False
        return fewer
