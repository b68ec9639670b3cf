"""Hidden states reach a head only for requests that are going to draft, and in bounded amounts."""

import asyncio
import threading

import pytest

from outrider.cluster.speculation.draft_length import DraftLengthController, DraftPlan
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.verify_cost import PassShape, VerifyCost
from outrider.startup import wiring
from tests.support import heads
from tests.support.local import finish, intercept, local_engine, random_tokens, spy_on_drafter, until
from tests.support.tiny import save_model

PROMPT, FIELDS = random_tokens(40), {"max_tokens": 60, "ignore_eos": True}
PINNED = FIELDS | {"speculation": {"draft_len": 2}}
POSITION_BYTES = 3 * heads.HIDDEN * 4


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    target = save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, max_position_embeddings=1024)
    return target, heads.save_head(tmp_path_factory.mktemp("head"), *heads.eagle())


def fetched(calls):
    return [bool(task.features.layers) for call in calls for task in call.tasks]


def kept_bytes(local):
    """By sequence, on the target."""
    return [sum(len(run.data) for run in runs) for runs in local.hosts["target"].worker.kept_states._runs.values()]


@pytest.mark.parametrize("tls", [False, True])
async def test_they_go_from_the_target_to_the_head_and_never_through_the_coordinator(models, tls):
    async with local_engine(*models, worker_tls=tls) as local:
        target, replies = local.hosts["target"].worker, []
        verify = target.verify
        target.verify = lambda request: (reply := verify(request), replies.append(reply))[0]
        calls = intercept(local.hosts["draft"], "propose", lambda *_: None)
        completion = await local.complete(PROMPT, **PINNED)
        await local.complete(PROMPT, max_tokens=1)
        assert sum(kept_bytes(local)) == 0
    assert completion.speculation.rounds > 50
    assert max(message.ByteSize() for message in (*replies, *calls)) < POSITION_BYTES


async def test_none_are_fetched_at_a_scheduled_length_of_zero(models):
    async with local_engine(*models, draft_len_schedule="1:0") as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        await local.complete(PROMPT, **FIELDS)
    assert set(fetched(calls)) == {False}


async def test_the_switch_stops_them_and_the_head_comes_back(models):
    async with local_engine(*models, overlap=False) as local:
        pool = local.engine.coordinator.drafters

        def switch(_, count):
            pool.enabled = not 5 <= count < 15

        calls, proposals = intercept(local.hosts["target"], "verify", switch), spy_on_drafter(local)
        await local.complete(PROMPT, **PINNED)
    assert fetched(calls)[:20] == [True] * 5 + [False] * 10 + [True] * 5
    assert all(proposal.tree.tokens for _, _, proposal in proposals[-10:])


async def test_an_adaptive_length_of_zero_stops_them_until_a_probe_is_due(models, monkeypatch):
    monkeypatch.setattr(DraftLengthController, "plan", lambda *_: DraftPlan())
    monkeypatch.setattr(Probes, "earn", lambda *_: None)
    async with local_engine(*models, overlap=False) as local:
        [replica] = local.engine.coordinator.replicas
        kept = []

        def before(_, count):
            kept.append(sum(kept_bytes(local)))
            if count == 30:
                replica._drafting._probes.credit = 1e-9

        calls, proposals = intercept(local.hosts["target"], "verify", before), spy_on_drafter(local)
        await local.complete(PROMPT, **FIELDS)
        await until(lambda: proposals)
    assert fetched(calls)[:31] == [True] * 16 + [False] * 14 + [True]
    assert kept[17:30] == [0] * 13
    assert all(proposal.tree.tokens for _, _, proposal in proposals)  # no probe came before its hidden states


@pytest.mark.parametrize(("rows", "likely"), [(1, True), (64, False)])
def test_a_prompt_is_skipped_for_the_load_and_not_for_a_poor_record(rows, likely):
    controller, state = DraftLengthController(VerifyCost()), object()
    shape = PassShape(rows, rows)
    controller.acceptance.of = lambda _: 0.01
    controller.verify_cost.observe(PassShape(1, 512), 5.12)
    assert controller.likely_to_draft({state: 4}, shape, {state}) == {state}  # only a prefill has been measured
    for size in (1, 4, 16, 64, 128):
        controller.verify_cost.observe(PassShape(size, size), max(0.1, 0.01 * size))
    controller.step_cost.observe(1, 0.02)
    assert bool(controller.likely_to_draft({state: 4}, shape, {state})) == likely


async def test_they_are_bounded_for_each_request_and_each_call(models, monkeypatch):
    monkeypatch.setattr(wiring, "HIDDEN_STATE_BYTES", limit := 24 * POSITION_BYTES)
    thaw, kept = threading.Event(), []
    async with local_engine(*models, draft_len_schedule="64:2") as local:
        drafter, taken = local.hosts["draft"].worker, []
        take_states = drafter.take_states
        drafter.take_states = lambda *wanted: (reply := take_states(*wanted), taken.append(reply))[0]

        def before(_, count):
            kept.extend(kept_bytes(local))
            if count == 40:
                thaw.set()

        verified = intercept(local.hosts["target"], "verify", before)
        proposed = intercept(local.hosts["draft"], "propose", lambda *_: thaw.wait() and None)
        try:
            generations = [await local.start(random_tokens(40, seed), **FIELDS) for seed in range(10)]
            completions = await asyncio.gather(*map(finish, generations))
        finally:
            thaw.set()
    assert limit / 2 < max(kept) <= limit
    inline = 16 * POSITION_BYTES * max(sum(task.max_len > 0 for task in call.tasks) for call in proposed)
    assert limit / 2 < max(len(reply.states.data) for reply in taken) <= limit + inline
    assert all(fetched(verified)[:100])  # however many decode, no prompt goes without
    assert verified[0].tasks[0].sequence.end == 12
    assert any(completion.speculation.drafted for completion in completions)
