"""Draft-length control, against simulated workers and a simulated clock."""

from unittest.mock import AsyncMock

import pytest

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.cluster.speculation import proposals
from outrider.cluster.speculation.draft_length import DraftBudget, DraftLengthController
from outrider.cluster.speculation.verify_cost import PassShape, VerifyCost
from outrider.shapes import Schedule
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import SequenceSettings
from tests.support.simulation import World, verify_seconds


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


def test_a_calls_overhead_is_charged_once_and_so_favours_deeper_drafts():
    def steps_for(call_seconds, step_seconds):
        controller, shape = DraftLengthController(VerifyCost(), takes_every_step=True), PassShape(1, 1)
        for rows in range(1, 10):
            controller.verify_cost.observe(PassShape(1, rows), 0.02)
        controller.call_cost.observe(1, call_seconds)
        controller.step_cost.observe(1, step_seconds)
        request = Request((1,), 99, SequenceSettings())
        [state] = SequenceGroup(request, Vocabulary([b"a"], frozenset(), frozenset()), iter([1]), Metrics("m")).members
        return sum(len(budget.floors) for budget in controller.plan({state: 8}, shape).budgets.values())

    assert [steps_for(1e-6, 0.009), steps_for(0.008, 0.001), steps_for(0.03, 0.001)] == [1, 5, 0]


async def test_one_draft_in_a_large_batch_is_given_the_whole_batchs_overhead(monkeypatch):
    world = World(monkeypatch, batch=32)
    world.drafting._controller.call_cost.observe(32, 0.05)
    monkeypatch.setattr(proposals, "_wait", AsyncMock())
    await world.drafting._fetcher.ask({world.states[0]: DraftBudget(1)}, PassShape(32, 32))
    [job] = world.pool.members[0].jobs
    assert job.timeout > 2 * 0.05


def test_a_schedule_has_inclusive_bounds():
    schedule = Schedule.parse("8:2, 4:4,32:1")
    assert [schedule(size) for size in (1, 4, 5, 8, 9, 32, 33)] == [4, 4, 2, 2, 1, 1, 0]


@pytest.mark.parametrize("text", ["", "4", "4:x", "4:1:2", "0:1", "4:-1", "4:65", "4:1,4:2"])
def test_a_malformed_schedule_is_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        Schedule.parse(text)


@pytest.mark.parametrize(("max_tokens", "worth_it"), [(3, False), (500, True)])
def test_the_drafter_catches_up_only_if_enough_is_left(max_tokens, worth_it):
    controller = DraftLengthController(VerifyCost())
    for rows in range(1, 10):
        controller.verify_cost.observe(PassShape(1, rows), verify_seconds(rows))
    controller.step_cost.observe(1, 0.006)
    controller.catch_up_cost.observe(500, 0.5)
    request = Request(prompt=(1,) * 500, max_tokens=max_tokens, settings=SequenceSettings())
    [state] = SequenceGroup(request, Vocabulary([], frozenset(), frozenset()), iter([1]), Metrics("m")).members
    assert bool(controller.worth_catching_up({state: 500}, {state: 2}, PassShape(1, 1))) == worth_it
