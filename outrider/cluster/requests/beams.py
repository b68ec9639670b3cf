"""Beam search, as `transformers` does it.

Each beam is a sequence like any other, for one step: it reports its best next tokens and is parked. When all have,
the best continuations are forked from them, through the same commit path and onto the same KV pages.
"""

import heapq
import itertools
import math
from collections.abc import Iterator

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState, FinishReason
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import Fork, SequenceGroup, request_error
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Candidate, Verdict


class BeamSearch(SequenceGroup):
    def __init__(self, request: Request, vocabulary: Vocabulary, ids: Iterator[int], metrics: Metrics) -> None:
        super().__init__(request, vocabulary, ids, metrics)
        assert request.beams
        self.choices = []  # until the search ends
        self.will_fork = True
        self._beams = request.beams
        self._totals = {self.members[0]: 0.0}  # cumulative scores
        self._verdicts: dict[DecoderState, Verdict] = {}  # of the beams that have finished this step
        self._end_tokens = request.end_tokens
        self._finished_beams: list[tuple[float, DecoderState]] = []  # the best, with their scores, best first

    @property
    def _width(self) -> int:
        widths = self._beams.widths
        return widths[min(self.members[0].output_len, len(widths) - 1)]

    def candidates(self) -> int:
        """Enough to fill the next step's width, even if all the end tokens are among a beam's best."""
        return self._width + max(self._width, len(self._end_tokens))

    def _advance(self, state: DecoderState, outcome: Outcome) -> list[Fork]:
        verdict = outcome.details
        self._verdicts[state], state.parked = verdict, True
        if verdict.error or len(self._verdicts) < len(self.members):
            return []
        forks, totals = self._select()
        if not forks and not self._finished_beams:
            self.fail(request_error("the request's constraints leave no token to choose", "no_token_allowed"))
            return []
        for parent in self.members:
            parent.finish(FinishReason.CANCELLED)
        if not forks or self._cannot_improve(totals[forks[0].child], forks[0].child.output_len):
            self._publish()
            return []
        self.members, self._totals, self._verdicts = [fork.child for fork in forks], totals, {}
        last_child = {fork.parent: fork.child for fork in forks}
        return [fork._replace(inherits=last_child[fork.parent] is fork.child) for fork in forks]

    def _continuations(self, beam: DecoderState) -> Iterator[tuple[float, DecoderState, Candidate]]:
        """Its candidates, best first, each with the cumulative score that it would have."""
        return ((self._totals[beam] + c.score, beam, c) for c in self._verdicts[beam].candidates)

    def _select(self) -> tuple[list[Fork], dict[DecoderState, float]]:
        """Fork the next step's beams, and keep those that end. Returns the forks and their cumulative scores."""
        continuations = heapq.merge(*map(self._continuations, self.members), key=lambda continuation: -continuation[0])
        width = self._width
        is_last = self.members[0].output_len + 1 >= self.request.max_tokens
        considered = width if is_last else width * max(2, 1 + len(self._end_tokens))
        forks: list[Fork] = []
        totals = {}
        for rank, (total, parent, candidate) in enumerate(itertools.islice(continuations, considered)):
            if len(forks) == width:
                break
            if rank >= width and candidate.token in self._end_tokens:
                continue
            child, step = parent.fork(), Verdict(tokens=[candidate.token], logprobs=self._verdicts[parent].logprobs)
            step.logprobs[0].token, step.logprobs[0].logprob = candidate.token, candidate.logprob
            child.commit(Outcome.of(step))
            if not child.finished:
                forks.append(Fork(parent, child))
                totals[child] = total
            elif rank < width:
                self._keep(total, child)
        return forks, totals

    def _keep(self, total: float, beam: DecoderState) -> None:
        self._finished_beams.append((self._score(total, beam.output_len), beam))
        self._finished_beams.sort(key=lambda entry: -entry[0])
        del self._finished_beams[max(self._beams.widths) :]

    def _score(self, total: float, length: int) -> float:
        return total / math.pow(max(length, 1), self._beams.length_penalty)

    def _cannot_improve(self, best_total: float, length: int) -> bool:
        """Whether the search can stop, given the best running beam."""
        if len(self._finished_beams) < max(self._beams.widths):
            return False
        if self._beams.early_stopping == "never" and self._beams.length_penalty > 0:
            length = self.request.max_tokens
        return self._beams.early_stopping is True or self._score(best_total, length) <= self._finished_beams[-1][0]

    def _cut_short(self, reason: FinishReason) -> None:
        for beam in self.members:
            beam.finish(reason)
            self._keep(self._totals[beam], beam)
        self._publish()

    def _publish(self) -> None:
        self.choices = [beam for _, beam in self._finished_beams[: self.request.n]]
