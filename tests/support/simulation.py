"""The propose step between simulated workers, on a simulated clock."""

import asyncio
import random
import types

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.outcome import NO_DETAILS, Outcome
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.cluster.scheduling.scheduler import Work
from outrider.cluster.speculation import shared_drafter
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.remote_drafting import RemoteDrafting
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import (
    ExpertCounts,
    Proposal,
    ProposeReply,
    ResetReply,
    SequenceSettings,
    Tree,
    VerifyReply,
)
from outrider.workers.proposer import tasks_of
from tests.support.calls import short_reply


def verify_seconds(rows):
    """Flat while memory is the limit, then linear, as on a CPU."""
    return max(0.06 + 0.002 * rows, 0.015 * rows)


class World:
    """The true text is all ones. The drafter's confidence says nothing, unless it is `calibrated`."""

    ready, epoch, info = True, 1, ResetReply(pages=10**5, max_len=10**6)

    def __init__(self, monkeypatch, batch=1, calibrated=False, experts=None):
        self.now, self.random, self.calibrated = 0.0, random.Random(0), calibrated
        monkeypatch.setattr(shared_drafter, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        self.listeners, metrics = [], Metrics("m")
        self.pool = DraftPool([self], [], DraftSettings(), vocab_size=2)
        self.drafting = RemoteDrafting(self.pool, metrics, types.SimpleNamespace(info=ResetReply(experts=experts)))
        request = Request(prompt=(1,) * 8, max_tokens=10**6, settings=SequenceSettings())
        vocabulary = Vocabulary([b"0", b"1"], frozenset(), frozenset())
        self.states = [SequenceGroup(request, vocabulary, iter([i]), metrics).members[0] for i in range(batch)]

    def spend(self, seconds):
        seconds *= self.random.uniform(0.9, 1.1) * (3 if self.random.random() < 0.01 else 1)
        self.now += seconds
        return seconds

    def verify(self, rows):
        """The seconds and the experts of a pass, given each sequence's rows."""
        return verify_seconds(sum(rows)), 0

    def plain_seconds(self):
        return verify_seconds(len(self.states))

    async def propose(self, request):
        proposals = []
        for task in (*request.tasks, *tasks_of(request.budgets)):
            tokens, bands, chance = [], [], 1
            while len(tokens) < task.max_len and chance >= [0, *task.floors, 0][len(tokens)]:
                rate = self.random.choice([0.25, 0.99, 0.99]) if self.calibrated else self.acceptance
                tokens.append(int(self.random.random() < rate))
                bands.append(int(rate * 10) if self.calibrated else self.random.randrange(10))
                chance *= request.hit_rates[bands[-1]]
            proposals.append(Proposal(tree=Tree(tokens=tokens, parents=range(len(tokens))), bands=bands))
        steps = max(1, *(len(proposal.bands) for proposal in proposals))
        self.spend(self.step * steps)
        return short_reply(request, ProposeReply(proposals=proposals, steps=steps))

    async def speed_up(self, acceptance, step, rounds=600):
        """Over plain decoding."""
        self.acceptance, self.step = acceptance, step
        started, tokens, [drafter] = self.now, 0, self.pool.members
        scheduler = types.SimpleNamespace(expected_batch_size=len(self.states), fit=lambda _, nodes: nodes)
        calls = asyncio.create_task(drafter.run())
        for _ in range(rounds):
            plan = [Work(state, len(state.tokens) - 1, len(state.tokens), True, True) for state in self.states]
            drafts = await self.drafting.propose(plan, scheduler)
            for job in drafter.jobs:
                await job.done.wait()  # as on shared cores, catching up takes time from the target
            seconds, experts_read = self.verify([1 + size for size in drafts.trees.sizes])
            seconds = self.spend(seconds)
            paths = [tree.follow([1] * 8) for tree in drafts.trees.split()]
            outcomes = [
                Outcome([1] * (len(path) + 1), path, NO_DETAILS, drafts.trees, i) for i, path in enumerate(paths)
            ]
            for work, outcome in zip(drafts.works, outcomes, strict=True):
                work.state.commit(outcome)
            committed = [len(outcome.tokens) for outcome in outcomes]
            tokens += sum(committed)
            self.drafting.learn(drafts, VerifyReply(experts_read=experts_read), outcomes, committed, seconds)
        calls.cancel()
        return tokens / (self.now - started) * 1.02 * self.plain_seconds() / len(self.states)


class ExpertsWorld(World):
    """A target like Granite 1B: a row uses 8 of 32 experts in each layer, and one row takes 15 ms, mostly to read
    weights. Each expert of a row is used by the sequence's next row too with a chance of `overlap`."""

    LAYERS, EXPERTS, PER_ROW, WEIGHT_SHARE = 4, 32, 8, 0.9

    def __init__(self, monkeypatch, batch=1, overlap=0.3, told=True):
        """Unless the coordinator is `told` of the experts, it takes the target for a dense model."""
        counts = ExpertCounts(
            total=self.LAYERS * self.EXPERTS, per_row=self.LAYERS * self.PER_ROW, weight_share=self.WEIGHT_SHARE
        )
        super().__init__(monkeypatch, batch, experts=counts if told else None)
        self.overlap = overlap

    def experts_read(self, rows):
        count = 0
        for _ in range(self.LAYERS):
            read = set()
            for length in rows:
                used = set()
                for _ in range(length):
                    used = {expert for expert in used if self.random.random() < self.overlap}
                    while len(used) < self.PER_ROW:
                        used.add(self.random.randrange(self.EXPERTS))
                    read |= used
            count += len(read)
        return count

    def seconds(self, rows, share_of_experts):
        weights = 1 - self.WEIGHT_SHARE + self.WEIGHT_SHARE * share_of_experts
        return 0.001 + max(0.04 * weights + 0.0005 * rows, 0.003 * rows)

    def verify(self, rows):
        experts = self.experts_read(rows)
        return self.seconds(sum(rows), experts / (self.LAYERS * self.EXPERTS)), experts

    def plain_seconds(self):
        batch = len(self.states)
        return self.seconds(batch, 1 - (1 - self.PER_ROW / self.EXPERTS) ** batch)
