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
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import Fork, SequenceGroup, request_error
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Candidate, Tree, Verdict


class BeamSearch(SequenceGroup):
    def __init__(self, request: Request, vocabulary: Vocabulary, ids: Iterator[int], metrics: Metrics) -> None:
        super().__init__(request, vocabulary, ids, metrics)
        assert request.beams
        self.choices = []  # until the search ends
        self._beams = request.beams
        self._totals = {self.members[0]: 0.0}  # cumulative scores
        self._offers: dict[DecoderState, Verdict] = {}
        self._ends = request.eos_token_ids | request.stop_token_ids
        self._pool: list[tuple[float, DecoderState]] = []  # the best finished beams, best first

    @property
    def _width(self) -> int:
        widths = self._beams.widths
        return widths[min(self.members[0].output_len, len(widths) - 1)]

    def candidates(self) -> int:
        """Enough that a full width goes on, even if a beam's best tokens are all those that end it."""
        return self._width + max(self._width, len(self._ends))

    def _advance(self, state: DecoderState, tree: Tree, verdict: Verdict) -> list[Fork]:
        self._offers[state], state.parked = verdict, True
        if verdict.error or len(self._offers) < len(self.members):
            return []
        forks, totals = self._select()
        if not forks and not self._pool:
            self.fail(request_error("the request's constraints leave no token to choose", "no_token_allowed"))
            return []
        for parent in self.members:
            parent.finish(FinishReason.CANCELLED)
        if not forks or self._is_settled(totals[forks[0].child], forks[0].child.output_len):
            self._publish()
            return []
        self.members, self._totals, self._offers = [fork.child for fork in forks], totals, {}
        heirs = {fork.parent: fork.child for fork in forks}
        return [fork._replace(inherits=heirs[fork.parent] is fork.child) for fork in forks]

    def _best_offers(self, beam: DecoderState) -> Iterator[tuple[float, DecoderState, Candidate]]:
        """Its candidates, best first, each with the cumulative score that it would have."""
        return ((self._totals[beam] + c.score, beam, c) for c in self._offers[beam].candidates)

    def _select(self) -> tuple[list[Fork], dict[DecoderState, float]]:
        offers = heapq.merge(*map(self._best_offers, self.members), key=lambda offer: -offer[0])
        width = self._width
        is_last = self.members[0].output_len + 1 >= self.request.max_tokens  # then no offer past the width is kept
        considered = width if is_last else width * max(2, 1 + len(self._ends))
        forks: list[Fork] = []
        totals = {}
        for rank, (total, parent, candidate) in enumerate(itertools.islice(offers, considered)):
            if len(forks) == width:
                break
            if rank >= width and candidate.token in self._ends:
                continue
            child, step = parent.fork(), Verdict(tokens=[candidate.token], logprobs=self._offers[parent].logprobs)
            step.logprobs[0].token, step.logprobs[0].logprob = candidate.token, candidate.logprob
            child.commit(Tree(), step)
            if not child.finished:
                forks.append(Fork(parent, child))
                totals[child] = total
            elif rank < width:
                self._keep(total, child)
        return forks, totals

    def _keep(self, total: float, beam: DecoderState) -> None:
        self._pool.append((self._score(total, beam.output_len), beam))
        self._pool.sort(key=lambda entry: -entry[0])
        del self._pool[max(self._beams.widths) :]

    def _score(self, total: float, length: int) -> float:
        return total / math.pow(max(length, 1), self._beams.length_penalty)

    def _is_settled(self, best_total: float, length: int) -> bool:
        if len(self._pool) < max(self._beams.widths):
            return False
        if self._beams.early_stopping == "never" and self._beams.length_penalty > 0:
            length = self.request.max_tokens
        return self._beams.early_stopping is True or self._score(best_total, length) <= self._pool[-1][0]

    def _cut_short(self, reason: FinishReason) -> None:
        for beam in self.members:
            beam.finish(reason)
            self._keep(self._totals[beam], beam)
        self._publish()

    def _publish(self) -> None:
        self.choices = [beam for _, beam in self._pool[: self.request.n]]
