"""The logits pipeline, which the target and the drafters share.

The order is bias, penalties, bans and the guide's mask, then temperature, top-k, top-p, min-p and the draw. The host
works out each row's edits and the kernels apply them, so only `guess` waits for the device. A result that the host
needs is returned as a `Deferred`, a function to call after `transfer.wait`.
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
Deferred = Callable[[], T]


class RowContext(NamedTuple):
    """The context of one row of logits: a sequence's committed tokens, followed by the draft tokens in `path`."""

    history: History
    path: Sequence[int] = ()


class Failure(NamedTuple):
    message: str
    code: str = ""  # set if the request is at fault


NOT_FINITE = Failure("the model's logits are not finite")
DEAD_END = Failure("the request's constraints leave no token to choose", "no_token_allowed")


class DrawnToken(NamedTuple):
    token: int
    confidence: float
    failure: Failure | None = None


def _picks(draws: Draws, failures: Sequence[Failure | None]) -> Deferred[list[list[DrawnToken]]]:
    tokens, confidences = map(transfer.download, draws)

    def pick(token: int, confidence: float, failure: Failure | None) -> DrawnToken:
        if failure or math.isnan(confidence):
            return DrawnToken(token, 0.0, failure or NOT_FINITE)
        return DrawnToken(token, confidence)

    def collect() -> list[list[DrawnToken]]:
        rows = zip(tokens.tolist(), confidences.tolist(), failures, strict=True)
        return [
            [pick(token, confidence, failure) for token, confidence in zip(row_tokens, row_confidences, strict=True)]
            for row_tokens, row_confidences, failure in rows
        ]

    return collect


def _rule(context: RowContext) -> DrawRule:
    sampling = context.history.settings.sampling
    return DrawRule(
        sampling.temperature, sampling.top_p, sampling.top_k, context.history.noise_key(context.path), sampling.min_p
    )


class LogitsPipeline:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        """Logits beyond the vocabulary are padding of the model's matrices, and are ignored."""
        self.kernels = kernels
        self._vocabulary = vocabulary
        self.vocab_size = len(vocabulary)

    @cached_property
    def matchers(self) -> "Matchers":
        from outrider.decoding.matchers import Matchers  # without grammars, xgrammar need not be installed

        return Matchers(self._vocabulary)

    def history(self, message: SequenceSettings) -> History:
        settings = SequenceSettings()
        settings.CopyFrom(message)  # a view would keep the whole RPC message alive
        matcher = self.matchers.start(settings.grammar) if settings.HasField("grammar") else None
        rules = settings.reasoning
        guided = matcher or rules.answer_tags or rules.HasField("budget")
        guide = Guide(self._vocabulary, rules, matcher) if guided else None
        return History(settings, guide, len(self._vocabulary), self.kernels.device)

    def draw(self, logits: Tensor, contexts: Sequence[RowContext]) -> tuple[Tensor, Deferred[list[DrawnToken]]]:
        """Draws a token for each row. Returns them as a tensor on the device, and as a deferred list for the host."""
        scores, failures = self._process(logits, contexts)
        rules = [_rule(context) for context in contexts]
        draws = self.kernels.draw(scores, rules)
        for row, (history, path) in enumerate(contexts):
            if history.settings.external_draft.distributions:
                token = classic_draw(scores[row], rules[row], history, path)
                if token is not None:
                    draws.tokens[row] = token
        picks = _picks(draws, failures)
        return draws.tokens[:, 0], lambda: [pick for [pick] in picks()]

    def guess(
        self, logits: Tensor, contexts: Sequence[RowContext], count: int, columns: Tensor | None
    ) -> list[list[DrawnToken]]:
        """For a drafter: returns each row's draw and its runners-up, at most `count` tokens in all.

        Tokens without any probability are left out. `columns` is passed to `Kernels.process`.
        """
        scores, failures = self._process(logits, contexts, columns)
        picks = _picks(self.kernels.draw(scores, [*map(_rule, contexts)], count), failures)
        transfer.wait(logits.device)
        return [[pick for pick in row if pick.confidence] for row in picks()]

    def beam_candidates(self, logits: Tensor, history: History, count: int) -> Deferred[list[Candidate] | Failure]:
        """Returns the best tokens after one row, for beam search.

        As in `transformers`, edits apply to log probabilities.
        """
        raw = self._logprobs(logits)
        scores, [failure] = self._process(raw, [RowContext(history)])
        best = scores[0].topk(min(count, scores.shape[1]))
        is_broken, *found = map(transfer.download, (raw.isnan().any(), *best, raw[0][best.indices]))

        def ranked() -> list[Candidate] | Failure:
            if is_broken or (failure and failure is not DEAD_END):
                return failure or NOT_FINITE
            rows = zip(*(column.tolist() for column in found), strict=True)
            return [Candidate(token=token, score=score, logprob=p) for score, token, p in rows if score > -math.inf]

        return ranked

    def token_logprobs(self, logits: Tensor, tokens: Tensor, top_ns: Sequence[int]) -> Deferred[list[Reading]]:
        """Returns raw log probabilities for each row: of its token, and of its `top_ns` most likely tokens."""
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
        self, logits: Tensor, contexts: Sequence[RowContext], columns: Tensor | None = None
    ) -> tuple[Tensor, list[Failure | None]]:
        edits, failures = [], []
        for history, path in contexts:
            allowed, sampling = self._allowed(history, path), history.settings.sampling
            mask, failure = (None, allowed) if isinstance(allowed, Failure) else (allowed, None)
            if mask is not None and not mask.any():
                failure = DEAD_END
            failures.append(failure)
            penalties = (sampling.repetition_penalty or 1.0, sampling.frequency_penalty, sampling.presence_penalty)
            edits.append(RowEdit(history.bias, history.counts, path, *penalties, mask))
        return self.kernels.process(logits, edits, len(self._vocabulary), columns), failures

    def _allowed(self, history: History, path: Sequence[int]) -> Mask | Failure | None:
        """Returns the mask of allowed tokens, or None if all are allowed."""
        if history.lost:
            return Failure("the grammar cannot be followed: it refused a token that it had allowed")
        allowed = None
        # No mask is needed after a node that the guide refuses or that ends the grammar: nothing after it is committed.
        if history.guide and history.walk_to(path) and not history.guide.ended:
            try:
                allowed = history.guide.mask()
            except GrammarError as error:
                return Failure(str(error), "grammar_too_slow")
        if banned := history.banned(path):
            allowed = self._without(allowed, banned)
        sampling = history.settings.sampling
        if history.output_len(path) < sampling.min_tokens:
            without_ends = self._without(allowed, list(sampling.end_tokens))
            allowed = without_ends if without_ends.any() else allowed  # a grammar that is complete may end early
        return allowed

    def _without(self, allowed: Mask | None, tokens: list[int]) -> Mask:
        fewer = np.ones(len(self._vocabulary), bool) if allowed is None else allowed.copy()
        fewer[tokens] = False
        return fewer
