"""Several targets and drafters, behind real gRPC."""

import asyncio
import random
import threading

import pytest

from outrider.cluster.worker_client import Deadlines
from outrider.errors import RequestError
from tests.support.local import crash, finish, intercept, local_engine, random_tokens, until
from tests.support.requests import random_request, result

PINNED = {"max_tokens": 60, "ignore_eos": True, "temperature": 0.8, "seed": 1, "speculation": {"draft_len": 3}}


def crashing_at(counts):
    return lambda _, count: count in counts and crash()


def spies(local, role, method):
    return [intercept(host, method, lambda *_: None) for host in local.pools[role]]


@pytest.mark.parametrize(("targets", "drafters"), [(3, 1), (1, 3), (2, 2)])
async def test_every_worker_gets_its_share_and_the_tokens_are_the_same(target, targets, drafters):
    prompts = [random_tokens(20, seed) for seed in range(6)]
    async with local_engine(target, target, data_parallel_size=targets, draft_replicas=drafters) as local:
        calls = spies(local, "target", "verify") + spies(local, "draft", "propose")
        together = await asyncio.gather(*(local.complete(prompt, **PINNED) for prompt in prompts))
        assert all(calls)
        assert [c.token_ids for c in together] == [(await local.plain(p, **PINNED)).token_ids for p in prompts]
        assert {completion.speculation.accepted for completion in together} == {44}
        await local.assert_idle(epoch=1)


async def test_a_request_goes_where_its_prefix_is_unless_that_target_is_much_busier(target):
    long, short, thaw = random_tokens(400, 1), random_tokens(40, 2), threading.Event()
    async with local_engine(target, data_parallel_size=2) as local:
        await asyncio.gather(local.complete([5], **PINNED), local.complete(long, max_tokens=1))
        await local.complete(short, max_tokens=1)
        await local.assert_idle()
        assert [(await local.complete([*p, 9], max_tokens=1)).usage.cached_tokens for p in (long, short)] == [400, 32]
        for host in local.pools["target"]:
            intercept(host, "verify", lambda *_: thaw.wait() and None)
        try:
            generations = [await local.start([*long, 9], max_tokens=1) for _ in range(5)]
        finally:
            thaw.set()
        assert [(await finish(each)).usage.cached_tokens for each in generations] == [400, 400, 400, 400, 0]


async def test_targets_share_no_barrier_and_a_free_one_takes_over_the_queue(target):
    thaw = threading.Event()
    async with local_engine(target, target, data_parallel_size=2, max_num_seqs=1) as local:
        calls = intercept(local.pools["target"][0], "verify", lambda _, count: count == 3 and thaw.wait() and None)
        try:
            stuck = await local.start([5], **PINNED)
            await until(lambda: len(calls) == 3)
            others = await asyncio.gather(*(local.complete([5], **PINNED) for _ in range(4)))
        finally:
            thaw.set()
        assert {tuple(completion.token_ids) for completion in others} == {tuple((await finish(stuck)).token_ids)}
        assert {completion.speculation.accepted for completion in others} == {44}


@pytest.mark.parametrize(("role", "method"), [("target", "verify"), ("draft", "propose")])
async def test_requests_move_on_from_a_worker_that_stays_down(target, role, method):
    async with local_engine(target, target, data_parallel_size=2, draft_replicas=2) as local:
        expected, lost = await local.complete([5], **PINNED), local.pools[role][0]
        lost.make_worker = crash
        intercept(lost, method, lambda _, count: count == 4 and lost.server._server.stop(None) and None)
        completions = await asyncio.gather(*(local.complete([5], **PINNED) for _ in range(4)))
        assert [completion.token_ids for completion in completions] == [expected.token_ids] * 4
        assert min(completion.speculation.accepted for completion in completions) > 35
        assert [w.state for w in local.engine.status().workers if w.role == role] == ["recovering", "ready"]
        assert not local.engine.coordinator.trouble
        await local.assert_idle()


async def test_a_request_that_was_in_two_crashes_runs_alone_and_fails_only_on_a_third(target):
    async with local_engine(target, data_parallel_size=2) as local:
        left, batches = {7: 2, 8: 3}, []

        def on_poison(request, _):
            for token in left:
                if any(task.sequence.append == [token] * 3 for task in request.tasks):
                    batches.append(len(request.tasks))
                    left[token] -= 1
                    if left[token] >= 0:
                        crash()

        for host in local.pools["target"]:
            intercept(host, "verify", on_poison)
        bystanders = [await local.start([5], **PINNED | {"max_tokens": 500}) for _ in range(2)]
        assert len((await local.complete([7] * 3, **PINNED)).token_ids) == 60
        with pytest.raises(RequestError, match="keeps failing"):
            await local.complete([8] * 3, **PINNED)
        assert (len(batches), batches[2], batches[5]) == (6, 1, 1)
        assert len({tuple((await finish(generation)).token_ids) for generation in bystanders}) == 1


async def test_finding_more_targets_dead_does_not_count_against_a_request(target):
    async with local_engine(target, data_parallel_size=5, deadlines=Deadlines(ping_interval=60, retry=60)) as local:
        expected = await local.complete([5], **PINNED)
        for host in local.pools["target"][:4]:
            host.server.stop()
        assert (await local.complete([5], **PINNED)).token_ids == expected.token_ids


async def test_a_worker_that_answers_but_fails_every_call_is_replaced(target):
    async with local_engine(target) as local:
        intercept(local.hosts["target"], "verify", lambda *_: crash())
        with pytest.raises(RequestError):
            await local.complete([5], **PINNED)
        assert (len((await local.complete([5], **PINNED)).token_ids), local.hosts["target"].replacements) == (60, 1)


async def test_a_request_does_not_wait_for_pages_beside_an_idle_target(target):
    prefix, thaw = random_tokens(400), threading.Event()
    async with local_engine(target, data_parallel_size=2, pages=32) as local:
        await local.complete(prefix, max_tokens=1)
        calls = intercept(local.pools["target"][0], "verify", lambda _, count: count == 20 and thaw.wait() and None)
        try:
            first = await local.start(prefix + random_tokens(40, 1), **PINNED)
            second = await local.complete(prefix + random_tokens(70, 2), max_tokens=1)
        finally:
            thaw.set()
        assert (second.usage.cached_tokens, (await finish(first)).usage.cached_tokens, len(calls) > 20) == (
            0,
            400,
            True,
        )


async def test_a_request_that_no_target_has_pages_for_runs_when_one_has(target):
    async with local_engine(target, data_parallel_size=2, pages=32) as local:
        three = [local.complete(random_tokens(400, seed), **PINNED) for seed in range(3)]
        assert [len(each.token_ids) for each in await asyncio.wait_for(asyncio.gather(*three), 60)] == [60] * 3


async def test_jobs_that_overlap_do_not_put_off_each_others_deadlines(target):
    async with local_engine(target, target, data_parallel_size=3, draft_len_schedule="8:3") as local:
        [drafter], spans = local.engine.coordinator.drafters.members, []
        real = drafter.submit
        drafter.submit = lambda job: real(job) or spans.append((job.time_left, job.timeout))
        intercept(local.hosts["draft"], "propose", lambda *_: threading.Event().wait(0.01))
        await asyncio.gather(*(local.complete([5], max_tokens=200, ignore_eos=True) for _ in range(3)))
    waits, timeouts = zip(*spans, strict=True)
    assert max(waits) <= 2 * max(timeouts)


@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_of_requests_outlives_any_run_of_failures(roomy, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(16)]
    flags = {"data_parallel_size": 2, "draft_replicas": 2, "max_num_seqs": 5, "draft_ahead": bool(seed)}
    async with local_engine(*roomy, pages=50, draft_len_schedule="8:3", **flags) as local:
        local.engine.coordinator.set_speculation(False)
        expected = await asyncio.gather(*(result(local, *request) for request in requests))
        local.engine.coordinator.set_speculation(True)
        for host in local.pools["target"]:
            intercept(host, "verify", crashing_at([rng.randrange(3, 30)]))
        for host in local.pools["draft"]:
            intercept(host, "propose", crashing_at(rng.sample(range(200), 10)))
        found = await asyncio.gather(*(result(local, *request) for request in requests))
        assert [outcome for outcome, _ in found] == [outcome for outcome, _ in expected]
        assert (sum(accepted for _, accepted in found) > 20, sum(accepted for _, accepted in expected)) == (True, 0)
        assert any(worker.restarts for worker in local.engine.status().workers if worker.role == "target")
        await local.assert_idle()
