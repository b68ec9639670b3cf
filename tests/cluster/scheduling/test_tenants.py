"""`cache_salt` and `priority`, through real workers."""

import asyncio
import threading

import pytest

from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import RawPrompt
from tests.support.local import finish, intercept, local_engine, random_tokens, until

DRAFTING = {"max_tokens": 6, "ignore_eos": True, "speculation": {"draft_len": 2}}


def first_tasks(calls):
    return [task.sequence for call in calls for task in call.tasks if task.sequence.HasField("settings")]


def hold(host, at_call):
    """Stops a target in the given call until the event is set."""
    thaw = threading.Event()
    return thaw, intercept(host, "verify", lambda _, count: count == at_call and thaw.wait(60) and None)


async def test_only_requests_with_the_same_salt_share_pages_on_the_target_and_the_drafter(target):
    prompt, salts = random_tokens(40), ["a", "b", None, "a", None, "b", "a "]
    async with local_engine(target, target) as local:
        calls = intercept(local.hosts["draft"], "propose", lambda *_: None)
        completions = [await local.complete(prompt, cache_salt=salt, **DRAFTING) for salt in salts]
    expected = [0, 0, 0, 32, 32, 32, 0]
    assert [completion.usage.cached_tokens for completion in completions] == expected
    assert [update.rewind.keep for update in first_tasks(calls)] == expected
    assert len({tuple(completion.token_ids) for completion in completions}) == 1


async def test_the_pages_that_samples_fill_are_salted_too(target):
    async with local_engine(target) as local:
        samples = await local.complete([5], n=2, temperature=1, seed=1, max_tokens=20, ignore_eos=True, cache_salt="a")
        again = [5, *samples.choices[1].token_ids]
        found = [await local.complete(again, max_tokens=1, cache_salt=salt) for salt in (None, "a")]
    assert [completion.usage.cached_tokens for completion in found] == [0, 16]


async def test_a_request_is_routed_only_by_what_its_own_salt_has_cached(target):
    prompt = random_tokens(400)
    async with local_engine(target, data_parallel_size=2) as local:
        await asyncio.gather(local.complete([5], max_tokens=60), local.complete(prompt, max_tokens=1, cache_salt="a"))
        await local.assert_idle()
        calls = [intercept(host, "verify", lambda *_: None) for host in local.pools["target"]]
        for salt, expected in [("a", [0, 1]), (None, [1, 1])]:
            await local.complete(prompt, max_tokens=1, cache_salt=salt)
            assert [len(first_tasks(each)) for each in calls] == expected


@pytest.mark.parametrize(("priority", "order"), [(-1, [2, 7, 8, 9, 3, 4]), (0, [2, 3, 7, 8, 9, 4])])
async def test_a_list_keeps_its_priority_from_one_prompt_to_the_next(target, priority, order):
    async with local_engine(target, max_num_seqs=1) as local:
        thaw, calls = hold(local.hosts["target"], 1)
        started = [await local.start([2], max_tokens=2, priority=9)]
        await until(lambda: calls)
        started += [await local.start([token], max_tokens=2, priority=each) for token, each in [(4, 1), (3, 0)]]
        prompts, options = (
            [RawPrompt(prompt=[token]) for token in (7, 8, 9)],
            RequestOptions(max_tokens=2, priority=priority),
        )
        started += await local.engine.generate_each(prompts, options, None, "-", 0)
        thaw.set()
        await asyncio.gather(*map(finish, started))
    assert [update.append[0] for update in first_tasks(calls)] == order


async def test_the_least_urgent_is_preempted_though_it_came_first_and_its_tokens_are_the_same(target):
    fields = {"max_tokens": 100, "ignore_eos": True}
    async with local_engine(target, pages=10) as local:
        expected = await local.complete([3], **fields)
        thaw, calls = hold(local.hosts["target"], 1)
        lazy = await local.start([3], priority=1, **fields)
        await until(lambda: calls)
        urgent = await local.start([4], **fields)
        thaw.set()
        await finish(urgent)
        assert (await finish(lazy)).token_ids == expected.token_ids
    assert [update.append[0] for update in first_tasks(calls)] == [3, 4, 3]


async def test_a_target_takes_an_urgent_request_from_another_queue_before_its_own(target):
    async with local_engine(target, data_parallel_size=2, max_num_seqs=1) as local:
        (thaw_first, first), (thaw_second, second) = (hold(host, 1) for host in local.pools["target"])
        started = [await local.start([token], max_tokens=2) for token in (2, 3)]
        await until(lambda: first and second)
        started += [await local.start([token], max_tokens=2, priority=each) for token, each in [(4, 0), (5, -1)]]
        thaw_first.set()
        await finish(started[2])
        thaw_second.set()
    assert [update.append[0] for update in first_tasks(first)] == [2, 5, 4]


async def test_requests_keep_their_order_when_they_fail_over(target):
    async with local_engine(target, data_parallel_size=2, max_num_seqs=1) as local:
        kept, lost = local.pools["target"]
        (thaw_kept, calls), (thaw_lost, lost_calls) = hold(kept, 1), hold(lost, 2)
        started = [await local.start([token], max_tokens=4, ignore_eos=True) for token in (2, 3)]
        await until(lambda: calls and len(lost_calls) == 2)
        priorities = {4: 0, 5: 1, 6: -1, 7: -2, 8: 1, 9: 0}
        started += [await local.start([token], max_tokens=2, priority=each) for token, each in priorities.items()]
        lost.replace = asyncio.Event().wait
        lost.server._server.stop(None)
        await until(lambda: len(local.engine.coordinator.replicas[0].scheduler.waiting) == 7)
        thaw_kept.set()
        thaw_lost.set()
        await asyncio.gather(*map(finish, started))
    assert [update.append[0] for update in first_tasks(calls)] == [2, 7, 6, 3, 4, 9, 5, 8]
