import asyncio
import random
import threading
from types import SimpleNamespace

import pytest

from outrider.cluster.speculation import proposals
from outrider.cluster.speculation.draft_ahead import DraftAhead
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.model_setup import ModelSetup
from outrider.wire.worker_pb2 import ResetReply
from tests.support.local import intercept, local_engine, outcome, random_tokens
from tests.support.requests import random_request

PROMPT = random_tokens(30)
FIELDS = {"max_tokens": 61, "ignore_eos": True, "temperature": 0.8, "seed": 1, "speculation": {"draft_len": 3}}


@pytest.fixture
def in_time(monkeypatch):
    """Whatever the load on this machine, the drafter is never found too slow."""
    monkeypatch.setattr(DraftAhead, "learn", lambda *_, **__: None)
    monkeypatch.setattr(proposals, "_JITTER", 30)


async def test_a_perfect_drafter_is_waited_for_only_once(target, in_time):
    async with local_engine(target, target, draft_ahead=True) as local:
        await local.complete([5], **FIELDS | {"max_tokens": 401})  # from which it learns how good the drafter is
        calls, hits = (
            intercept(local.hosts["draft"], "propose", lambda *_: None),
            local.engine.status().draft_ahead.hits,
        )
        completion = await local.complete(PROMPT, **FIELDS)
        assert completion.token_ids == (await local.plain(PROMPT, **FIELDS)).token_ids
        assert (completion.speculation.rounds, completion.speculation.acceptance_rate) == (15, 1)
        assert sum(bool(task.max_len) and not task.HasField("ahead") for call in calls for task in call.tasks) == 1
        report = local.engine.status().draft_ahead
        assert (report.enabled, report.hits - hits, report.hit_rate) == (True, 14, report.hits / 115)
        await local.assert_idle(epoch=1)


@pytest.mark.parametrize("flags", [{}, {"draft_ngram": True}, {"attention_window": 40}], ids=str)
async def test_proposals_made_ahead_are_those_made_in_turn(roomy, in_time, flags):
    """So even the statistics are the same, with any feature, tree or prediction."""
    rng, runs, requests = random.Random(len(str(flags))), [], []
    while len(requests) < 10:
        prompt, fields = random_request(rng)
        shape = {"draft_len": rng.randint(1, 5), "draft_width": rng.choice([1, 1, 3])}
        requests += [] if "n" in fields else [(prompt, fields | {"speculation": shape})]
    for ahead in (False, True):
        async with local_engine(*roomy, draft_ahead=ahead, **flags) as local:
            guess = (await local.plain(PROMPT, **FIELDS)).token_ids
            predicted = PROMPT, FIELDS | {"external_draft": {"token_ids": guess[:20] + guess[23:40] + [7] + guess[40:]}}
            completions = [await local.complete(prompt, **fields) for prompt, fields in (*requests, predicted)]
            runs.append([(outcome(completion), completion.speculation) for completion in completions])
            assert (local.engine.status().draft_ahead.hit_rate > 0.4) == ahead
            await local.assert_idle(epoch=1)
    assert runs[0] == runs[1]


def make_drafting_pay(controller):
    """Whatever the load on this machine, every pass counts as 20 ms and the drafter as free."""
    observe = controller.verify_cost.observe
    controller.verify_cost.observe = lambda shape, _, experts: observe(shape, 0.02, experts)
    controller.step_cost.observe = controller.catch_up_cost.observe = lambda *_: None


async def test_adaptive_requests_in_a_small_pool_get_plain_tokens(target, draft, in_time):
    prompts, fields = [random_tokens(20, seed) for seed in range(4)], FIELDS | {"speculation": {}}
    async with local_engine(target, draft, draft_ahead=True, pages=16) as local:
        make_drafting_pay(local.engine.coordinator.replicas[0]._drafting._controller)
        together = await asyncio.gather(*(local.complete(prompt, **fields) for prompt in prompts))
        assert local.engine.status().draft_ahead.hits
        local.engine.coordinator.set_speculation(False)
        plain = await asyncio.gather(*(local.complete(prompt, **fields) for prompt in prompts))
        assert [*map(outcome, together)] == [*map(outcome, plain)]
        await local.assert_idle(epoch=1)


async def test_no_round_waits_for_a_drafter_that_hangs_ahead(target):
    thaw = threading.Event()
    async with local_engine(target, target, draft_ahead=True, draft_len_schedule="8:3") as local:
        await local.complete(PROMPT, **FIELDS)
        calls = intercept(local.hosts["draft"], "propose", lambda r, _: r.tasks[0].ahead.verdicts and thaw.wait() and 0)
        try:
            completion = await local.complete(PROMPT, **FIELDS | {"speculation": {}, "max_tokens": 400})
        finally:
            thaw.set()
        assert calls[-1].tasks[0].ahead.verdicts
        assert completion.token_ids[:61] == (await local.complete(PROMPT, **FIELDS)).token_ids


@pytest.mark.parametrize(("fits", "least", "most"), [(100, 15, 16), (8, 6, 9), (0, 0, 0.05)])
def test_it_prepares_for_as_many_verdicts_as_there_is_time_for(fits, least, most):
    ahead, counts = DraftAhead(), []
    for _ in range(1000):
        counts.append(ahead.verdicts(1))
        if counts[-1]:
            ahead.learn(1, waited=float(counts[-1] > fits), in_turn=1)
    assert least <= sum(counts[100:]) / 900 <= most


@pytest.mark.parametrize(
    ("targets", "drafter", "is_on"),
    [
        ([("a", 1)], ("b", 1), True),
        ([("a", 1)], ("a", 1), False),
        ([("a", 0.5)], ("a", 0.5), True),
        ([("a", 0.5), ("a", 0.5)], ("a", 0.5), False),
        ([("b", 1), ("a", 1)], ("a", 1), False),
    ],
)
def test_it_is_on_by_default_where_the_drafter_has_hardware_of_its_own(targets, drafter, is_on):
    def client(hardware, share):
        info = ResetReply(hardware=hardware, hardware_share=share, drafts_ahead=True)
        return SimpleNamespace(info=info, epoch=1, listeners=[])

    pool = DraftPool([client(*drafter)], [client(*each) for each in targets], DraftSettings(), 2)
    assert pool.drafts_ahead(pool.members[0]) == is_on


def test_a_drafter_that_cannot_draft_ahead_is_refused(target):
    with pytest.raises(StartupError, match="--draft-ahead needs a native draft model"):
        ModelSetup.open(EngineConfig(model=target, draft="ngram", draft_ahead=True))
