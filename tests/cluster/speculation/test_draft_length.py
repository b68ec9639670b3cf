"""Draft-length control, against simulated workers and a simulated clock."""

import asyncio
import random
import types

import pytest

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.cluster.scheduling.scheduler import Work
from outrider.cluster.speculation import shared_drafter
from outrider.cluster.speculation.draft_length import DraftLengthController
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.drafting import Drafting
from outrider.cluster.trees import follow
from outrider.shapes import Schedule
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Proposal, ProposeReply, ResetReply, SequenceSettings, Tree, Verdict


def verify_seconds(rows):
    """Flat while memory is the limit, then linear, as on a CPU."""
    return max(0.06 + 0.002 * rows, 0.015 * rows)


class World:
    """The true text is all ones. The drafter's confidence says nothing, unless it is `calibrated`."""

    ready, epoch, info = True, 1, ResetReply(pages=10**5, max_len=10**6)

    def __init__(self, monkeypatch, batch=1, calibrated=False):
        self.now, self.random, self.calibrated = 0.0, random.Random(0), calibrated
        monkeypatch.setattr(shared_drafter, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        self.listeners, metrics = [], Metrics("m")
        self.pool = DraftPool([self], [], DraftSettings(), vocab_size=2)
        self.drafting = Drafting(self.pool, metrics)
        request = Request(prompt=(1,) * 8, max_tokens=10**6, settings=SequenceSettings())
        vocabulary = Vocabulary([b"0", b"1"], frozenset(), frozenset())
        self.states = [SequenceGroup(request, vocabulary, iter([i]), metrics).members[0] for i in range(batch)]

    def spend(self, seconds):
        seconds *= self.random.uniform(0.9, 1.1) * (3 if self.random.random() < 0.01 else 1)
        self.now += seconds
        return seconds

    async def propose(self, request):
        proposals = []
        for task in request.tasks:
            tokens, bands, chance = [], [], 1
            while len(tokens) < task.max_len and chance >= [0, *task.floors, 0][len(tokens)]:
                rate = self.random.choice([0.25, 0.99, 0.99]) if self.calibrated else self.acceptance
                tokens.append(int(self.random.random() < rate))
                bands.append(int(rate * 10) if self.calibrated else self.random.randrange(10))
                chance *= request.hit_rates[bands[-1]]
            proposals.append(Proposal(tree=Tree(tokens=tokens, parents=range(len(tokens))), bands=bands))
        steps = max(1, *(len(proposal.bands) for proposal in proposals))
        self.spend(self.step * steps)
        return ProposeReply(proposals=proposals, steps=steps)

    async def speed_up(self, acceptance, step, rounds=600):
        """Over plain decoding."""
        self.acceptance, self.step = acceptance, step
        started, tokens, [drafter] = self.now, 0, self.pool.members
        calls = asyncio.create_task(drafter.run())
        for _ in range(rounds):
            plan = [Work(state, len(state.tokens) - 1, len(state.tokens), True, True) for state in self.states]
            trees = await self.drafting.propose(plan, len(plan))
            for job in drafter.jobs:
                await job.done.wait()  # as on shared cores, catching up takes time from the target
            rows = len(plan) + sum(len(tree.tokens) for tree in trees.values())
            seconds = self.spend(verify_seconds(rows))
            for work, tree in trees.items():
                path = follow(tree, [1] * 8)
                work.state.commit(tree, Verdict(path=path, tokens=[1] * (len(path) + 1)))
                tokens += len(path) + 1
            self.drafting.learn(trees, seconds)
        calls.cancel()
        return tokens / (self.now - started) * 1.02 * verify_seconds(len(self.states)) / len(self.states)


def best_fixed(acceptance, step):
    speeds = [sum(acceptance**i for i in range(n + 1)) / (verify_seconds(n + 1) + n * step) for n in range(9)]
    return max(speeds) / speeds[0]


@pytest.mark.parametrize(("acceptance", "step"), [(0.5, 0.006), (0.75, 0.006), (0.95, 0.006), (0.8, 0.025)])
async def test_it_comes_close_to_the_best_fixed_length(monkeypatch, acceptance, step):
    assert await World(monkeypatch).speed_up(acceptance, step) > 0.9 * best_fixed(acceptance, step)


async def test_confidence_beats_every_fixed_length(monkeypatch):
    assert await World(monkeypatch, calibrated=True).speed_up(None, 0.006) > 1.02 * best_fixed(0.743, 0.006)


@pytest.mark.parametrize(
    ("acceptance", "step", "batch"), [(0.02, 0.006, 1), (0.02, 0.03, 4), (1, 0.2, 1), (0.7, 0.01, 32)]
)
async def test_a_drafter_that_does_not_pay_costs_under_five_percent(monkeypatch, acceptance, step, batch):
    assert await World(monkeypatch, batch).speed_up(acceptance, step) > 0.95


@pytest.mark.parametrize("bad_spell", [(0.02, 0.006), (0.8, 0.3)], ids=["wrong", "slow"])
async def test_it_falls_to_zero_and_rises_again(monkeypatch, bad_spell):
    world = World(monkeypatch)
    stats = world.states[0].stats
    await world.speed_up(0.8, 0.006, rounds=100)
    await world.speed_up(*bad_spell, rounds=100)
    before = stats.drafted
    await world.speed_up(*bad_spell, rounds=300)
    assert stats.drafted - before < 300 / 4  # only probes
    await world.speed_up(0.8, 0.006, rounds=400)
    assert await world.speed_up(0.8, 0.006) > 0.9 * best_fixed(0.8, 0.006)


def test_a_schedule_has_inclusive_bounds():
    schedule = Schedule.parse("8:2, 4:4,32:1")
    assert [schedule(size) for size in (1, 4, 5, 8, 9, 32, 33)] == [4, 4, 2, 2, 1, 1, 0]


@pytest.mark.parametrize("text", ["", "4", "4:x", "4:1:2", "0:1", "4:-1", "4:65", "4:1,4:2"])
def test_a_malformed_schedule_is_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        Schedule.parse(text)


@pytest.mark.parametrize(("max_tokens", "worth_it"), [(3, False), (500, True)])
def test_the_drafter_catches_up_only_if_enough_is_left(max_tokens, worth_it):
    controller = DraftLengthController()
    for rows in range(1, 10):
        controller.verify_cost.observe(rows, verify_seconds(rows))
    controller.step_cost.observe(1, 0.006)
    controller.catch_up_cost.observe(500, 0.5)
    request = Request(prompt=(1,) * 500, max_tokens=max_tokens, settings=SequenceSettings())
    [state] = SequenceGroup(request, Vocabulary([], frozenset(), frozenset()), iter([1]), Metrics("m")).members
    assert bool(controller.worth_catching_up({state: 500}, {state: 2}, rows=1)) == worth_it
