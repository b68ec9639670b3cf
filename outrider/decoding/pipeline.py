"""The logits pipeline, which the target and the drafters share.

The order is bias, penalties, bans and the guide's mask, then temperature, top-k, top-p, min-p and the draw. A request's
settings stay on the device, so the host works row by row only on masks. Only `guess` waits for the device. A result
that the host needs is returned as a `Deferred`, a function to call once the `Downloads` have arrived.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from outrider.decoding.classic import classic_draw
from outrider.decoding.guide import Guide, Mask
from outrider.decoding.history import History
from outrider.grammars.source import GrammarError
from outrider.kernels.interface import Draws, Kernels
from outrider.kernels.sampling import SampledRows, SamplingTable
from outrider.kernels.transfer import Downloads, upload_packed
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Candidate, Reading, SequenceSettings

if TYPE_CHECKING:
    from outrider.decoding.matchers import Matchers

T = TypeVar("T")
Deferred = Callable[[], T]

_ROW_ALIGNMENT = 16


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


class LogitsPipeline:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary, most_sequences: int = 0) -> None:
        """Logits beyond the vocabulary are padding of the model's matrices, and are ignored."""
        self.kernels = kernels
        self._vocabulary = vocabulary
        self.vocab_size = len(vocabulary)
        self.table = SamplingTable(kernels.device, self.vocab_size, most_sequences)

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

    def uncounted(self, histories: Sequence[History]) -> list[NDArray[Any]]:
        """Takes the output that the penalties have yet to count, as arrays of slots and tokens for `count`.

        Call it with all the histories of a pass, so that none loses its slot to another.
        """
        slots = self.table.slots([history.sampling for history in histories])
        if not (behind := {history: slot for history, slot in zip(histories, slots, strict=True) if history.uncounted}):
            return []
        slot_of = np.repeat(list(behind.values()), [len(history.uncounted) for history in behind])
        tokens = np.array(list(itertools.chain.from_iterable(history.uncounted for history in behind)))
        for history in behind:
            history.uncounted = []
        return [slot_of, tokens]

    def count(self, uncounted: Sequence[Tensor]) -> None:
        if uncounted:
            self.kernels.count(self.table, *uncounted)

    def draw(
        self, logits: Tensor, rows: SampledRows, contexts: Mapping[int, RowContext]
    ) -> tuple[Draws, dict[int, Failure]]:
        """Each row's draw, and the rows that the host already knows to allow none.

        `contexts` must have the rows of each history that `has_masks` or `is_classic`.
        """
        scores, failures = self._process(logits, rows, contexts)
        draws = self.kernels.draw(scores, rows)
        for row, (history, path) in contexts.items():
            if history.is_classic and (token := classic_draw(scores[row], history, path)) is not None:
                draws.tokens[row, 0] = token
        return draws, failures

    def guess(
        self, logits: Tensor, contexts: Sequence[RowContext], count: int, columns: Tensor | None
    ) -> list[list[DrawnToken]]:
        """For a drafter: returns each row's draw and its runners-up, at most `count` tokens in all.

        Tokens without any probability are left out. `columns` is passed to `Kernels.process`.
        """
        rows, downloads = self._upload(contexts), Downloads(logits.device)
        scores, failures = self._process(logits, rows, dict(enumerate(contexts)), columns)
        tokens, confidences = map(downloads.add, self.kernels.draw(scores, rows, count))
        downloads.wait()
        return [
            [DrawnToken(*pick) for pick in zip(*picks, strict=True) if pick[1] > 0 and row not in failures]
            for row, picks in enumerate(zip(tokens().tolist(), confidences().tolist(), strict=True))
        ]

    def beam_candidates(
        self, logits: Tensor, history: History, count: int, downloads: Downloads
    ) -> Deferred[list[Candidate] | Failure]:
        """Returns the best tokens after one row, for beam search.

        As in `transformers`, edits apply to log probabilities.
        """
        raw, context = self._logprobs(logits), RowContext(history)
        scores, failures = self._process(raw, self._upload([context]), {0: context})
        best = scores[0].topk(min(count, scores.shape[1]))
        is_broken, *found = map(downloads.add, (raw.isnan().any(), *best, raw[0][best.indices]))

        def ranked() -> list[Candidate] | Failure:
            if is_broken() or failures.get(0, DEAD_END) is not DEAD_END:
                return failures.get(0, NOT_FINITE)
            rows = zip(*(column().tolist() for column in found), strict=True)
            return [Candidate(token=token, score=score, logprob=p) for score, token, p in rows if score > -math.inf]

        return ranked

    def token_logprobs(
        self, logits: Tensor, tokens: Tensor, top_n: int, downloads: Downloads
    ) -> Callable[[int, int], Reading]:
        """Raw log probabilities: of each row's token, and of its `top_n` most likely tokens.

        Returns a function of a row, and of how many of those to report.
        """
        logprobs = self._logprobs(logits)
        own = logprobs.gather(1, tokens[:, None].long())[:, 0]
        best, best_tokens = logprobs.topk(min(top_n, logprobs.shape[1]))
        own, best = (values.nan_to_num(nan=-math.inf, neginf=-math.inf) for values in (own, best))
        found = [*map(downloads.add, (tokens, own, best, best_tokens))]

        def reading(row: int, top_n: int) -> Reading:
            token, logprob, values, indices = (column()[row].tolist() for column in found)
            return Reading(token=token, logprob=logprob, top_tokens=indices[:top_n], top_logprobs=values[:top_n])

        return reading

    def _logprobs(self, logits: Tensor) -> Tensor:
        """On a GPU the order of a row's sum depends on its alignment, so all rows are padded to the same."""
        vocab = self.vocab_size
        scores = logits[:, :vocab].float()
        if not scores.is_cpu and vocab % _ROW_ALIGNMENT:
            scores = functional.pad(scores, (0, -vocab % _ROW_ALIGNMENT), value=-math.inf)
        return scores.contiguous().log_softmax(1)[:, :vocab]

    def _upload(self, contexts: Sequence[RowContext]) -> SampledRows:
        histories = [history for history, _ in contexts]
        if uncounted := self.uncounted(histories):
            self.count(upload_packed(uncounted, self.kernels.device))
        keys = [history.noise_key(path) if history.sampling.temperature else 0 for history, path in contexts]
        paths = [() if history.sampling.counts is None else path for history, path in contexts]
        return SampledRows.of(self.table, [history.sampling for history in histories], keys, paths)

    def _process(
        self, logits: Tensor, rows: SampledRows, contexts: Mapping[int, RowContext], columns: Tensor | None = None
    ) -> tuple[Tensor, dict[int, Failure]]:
        masks, failures = {}, {}
        for row, (history, path) in contexts.items():
            allowed = self._allowed(history, path) if history.has_masks else None
            if isinstance(allowed, Failure):
                failures[row] = allowed
            elif allowed is not None:
                masks[row] = allowed
                if not allowed.any():
                    failures[row] = DEAD_END
        return self.kernels.process(logits, rows, self.vocab_size, columns, masks), failures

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
