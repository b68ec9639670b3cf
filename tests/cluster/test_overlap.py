"""A round is sent while the target computes the last one, and nothing that a client sees depends on that."""

import asyncio
import threading

import pytest

from outrider.errors import RequestError
from tests.support.device import QueuingKernels
from tests.support.local import crash, finish, intercept, local_engine, outcome, random_tokens, until

PROMPT, FIELDS = random_tokens(20), {"max_tokens": 30, "ignore_eos": True}


async def calls_sent_while_the_third_is_held(local, prompt=PROMPT, **fields):
    thaw, [replica] = threading.Event(), local.engine.coordinator.replicas

    def hold(_, count):
        if count == 3:
            local.hosts["target"].worker.on_queued()  # as if it were the device that took long
            thaw.wait()

    calls = intercept(local.hosts["target"], "verify", hold)
    # A first pass that was slow by chance must not make the loop wait before it plans the next.
    replica._drafting.expected_seconds = lambda _: 0
    try:
        generation = await local.start(prompt, **FIELDS | fields)
        await until(lambda: len(calls) == 3)
        await asyncio.sleep(0.05)
        sent = replica.scheduler.cache._serial
    finally:
        thaw.set()
    await finish(generation)
    return sent


@pytest.mark.parametrize(
    ("flags", "fields", "sent"),
    [
        ({}, {}, 4),
        ({"prefill_chunk": 4}, {}, 4),
        ({}, {"n": 3, "temperature": 1}, 4),
        ({}, {"structured_outputs": {"regex": "[a-m ]{200}"}, "logprobs": 1}, 4),
        ({"overlap": False}, {}, 3),
        ({}, {"use_beam_search": True, "n": 2}, 3),
        ({}, {"max_tokens": 3}, 3),
    ],
)
async def test_the_next_round_is_sent_unless_it_depends_on_the_verdicts(target, flags, fields, sent):
    async with local_engine(target, **flags) as local:
        assert await calls_sent_while_the_third_is_held(local, **fields) == sent


@pytest.mark.parametrize(("home", "sent"), [({"draft_device": "shared"}, 4), ({}, 3)])
async def test_drafts_overlap_only_if_the_target_makes_them(pupil, trained, home, sent):
    async with local_engine(pupil, trained["eagle3"][0], kernels=QueuingKernels, **home) as local:
        assert await calls_sent_while_the_third_is_held(local, speculation={"draft_len": 3}) == sent


async def test_rounds_overlap_while_the_drafter_is_too_far_behind_to_be_asked(target, draft):
    thaw = threading.Event()
    async with local_engine(target, draft, prefill_chunk=999) as local:
        intercept(local.hosts["draft"], "propose", lambda *_: thaw.wait() and None)
        try:
            assert await calls_sent_while_the_third_is_held(local, random_tokens(200)) == 4
        finally:
            thaw.set()


async def test_every_way_to_end_gives_the_same_result_with_and_without_it(target):
    async with local_engine(target, overlap=False) as local:
        plain = await local.complete(PROMPT, **FIELDS)
        endings = [{"stop_token_ids": [token]} for token in plain.token_ids[:6]] + [
            {"max_tokens": 0, "prompt_logprobs": 1}
        ]
        endings += [{"stop": [plain.text[start : start + 3]]} for start in range(0, 30, 6)]
        expected = [await local.complete(PROMPT, **FIELDS | ending) for ending in endings]
    async with local_engine(target) as local:
        for ending, wanted in zip(endings, expected, strict=True):
            completion = await local.complete(PROMPT, **FIELDS | ending)
            assert (outcome(completion), completion.speculation) == (outcome(wanted), wanted.speculation)
            longer = await local.complete(
                PROMPT + completion.token_ids, **FIELDS
            )  # from whatever that left in the cache
            assert (completion.token_ids + longer.token_ids)[:30] == plain.token_ids
        await local.assert_idle(epoch=1)


async def test_the_target_computes_nothing_after_a_stop_token(target):
    async with local_engine(target) as local:
        tokens, model = (await local.complete(PROMPT, **FIELDS)).token_ids, local.hosts["target"].worker.model
        stop, passes, forward = tokens[7], [], model.forward
        model.forward = lambda *arguments: passes.append(1) or forward(*arguments)
        await local.complete(PROMPT, **FIELDS, stop_token_ids=[stop])
        await local.complete(PROMPT, max_tokens=1)
    assert len(passes) == tokens.index(stop) + 2


async def test_a_request_that_kills_the_worker_before_the_last_answer_has_left_is_still_found(target):
    """The call before the fatal one looks like the one that failed."""
    async with local_engine(target) as local:
        expected, [replica] = (
            await local.complete(PROMPT, max_tokens=300, ignore_eos=True),
            local.engine.coordinator.replicas,
        )

        def fail_one_call_early(request, _):
            sent = replica._in_flight
            if any(task.sequence.append == [7, 7, 7] for task in request.tasks) or (
                sent and any(work.state.tokens == [7, 7, 7] for work in sent.drafts.works)
            ):
                crash()

        intercept(local.hosts["target"], "verify", fail_one_call_early)
        innocent = await local.start(PROMPT, max_tokens=300, ignore_eos=True)
        await until(lambda: innocent._group.members[0].output_len > 3)
        with pytest.raises(RequestError, match="keeps failing"):
            await local.complete([7, 7, 7])
        assert (await finish(innocent)).token_ids == expected.token_ids


async def test_a_suspect_is_not_blamed_for_the_round_that_was_in_flight_when_it_was_admitted(target):
    async with local_engine(target, prefill_chunk=8) as local:
        [replica], poison, both_wait = local.engine.coordinator.replicas, [7] * 8, asyncio.Event()
        real_round, replica._drafting.expected_seconds = replica._round, lambda _: 0

        async def held_round():
            await both_wait.wait()
            await real_round()

        def crash_slowly(request, _):
            if any(task.sequence.append == poison for task in request.tasks):
                threading.Event().wait(0.05)
                crash()

        replica._round = held_round
        intercept(local.hosts["target"], "verify", crash_slowly)
        suspect = await local.start(PROMPT, **FIELDS)
        suspect._group.members[0].crashes = [20, 20]
        guilty = await local.start(poison, priority=-1)
        both_wait.set()
        with pytest.raises(RequestError, match="keeps failing"):
            await finish(guilty)
        assert len((await finish(suspect)).token_ids) == 30
