import asyncio
import json
import threading

import jsonschema
import pytest

from outrider.errors import InvalidRequestError, StartupError
from tests.support import tiny
from tests.support.calls import long_reply
from tests.support.local import finish, intercept, local_engine, outcome, random_tokens, script, until
from tests.support.requests import SCHEMA

PROMPT = random_tokens(37)
FIXED = {"speculation": {"draft_len": 4}}


async def test_a_bias_of_minus_100_bans_and_min_p_1_is_greedy(target):
    async with local_engine(target, target) as local:
        greedy = (await local.plain(PROMPT, max_tokens=30)).token_ids
        assert (await local.complete(PROMPT, max_tokens=30, temperature=1, min_p=1, **FIXED)).token_ids == greedy
        biased = await local.complete(PROMPT, max_tokens=30, logit_bias={str(greedy[3]): -100}, **FIXED)
    assert greedy[3] not in biased.token_ids
    assert biased.speculation.acceptance_rate == 1


async def test_min_tokens_holds_off_every_kind_of_stop(target):
    async with local_engine(target, target) as local:
        for stop in [{"logit_bias": {tiny.EOS: 100}}, {"logit_bias": {7: 100}, "stop_token_ids": [7]}]:
            assert len((await local.complete(PROMPT, min_tokens=12, **stop, **FIXED)).token_ids) == 13
        [x] = tiny.tokenizer().encode("x")
        completion = await local.complete(PROMPT, min_tokens=12, logit_bias={x: 100}, stop="x", **FIXED)
    assert (completion.text, completion.finish_reason, completion.stop_reason) == ("x" * 12, "stop", "x")


async def test_a_stop_string_across_rounds_wins_over_length(target):
    text = tiny.tokenizer().encode("the rider rides ahead of the herd")
    async with local_engine(target, target) as local:
        script(local, 37, text)
        for length in range(9):
            fields = {
                "stop": ["zzz", "s ahead of the herd"],
                "max_tokens": len(text),
                "speculation": {"draft_len": length},
            }
            completion = await local.complete(PROMPT, **fields)
            assert (completion.text, completion.finish_reason, completion.token_ids) == ("the rider ride", "stop", text)


@pytest.mark.parametrize("fields", [{"n": 2}, {"use_beam_search": True, "n": 2}])
async def test_a_timeout_ends_a_request_wherever_it_is(target, fields):
    thaw = threading.Event()
    async with local_engine(target, max_num_seqs=2) as local:
        calls = intercept(local.hosts["target"], "verify", lambda _, count: count == 4 and thaw.wait() and None)
        try:
            running = await local.start(PROMPT, timeout=3, ignore_eos=True, **fields)
            await until(lambda: len(calls) == 4)
            queued = await local.complete(PROMPT, timeout=0.01, n=2)
            running = await finish(running)
        finally:
            thaw.set()
        await local.assert_idle(epoch=1)
    assert [(c.finish_reason, c.stop_reason, c.token_ids) for c in queued.choices] == [("length", "timeout", [])] * 2
    assert [(c.stop_reason, len(c.token_ids) >= 2) for c in running.choices] == [("timeout", True)] * 2


@pytest.mark.parametrize("fields", [{"temperature": 1, "seed": 1}, {"use_beam_search": True}])
async def test_choices_share_the_prompts_pages_and_its_one_trip_over_the_wire(target, fields):
    prompt, in_use = random_tokens(200), []
    async with local_engine(target) as local:
        status = local.engine.status
        calls = intercept(
            local.hosts["target"], "verify", lambda *_: in_use.append(status().workers[0].kv_tokens_in_use)
        )
        completion = await local.complete(prompt, n=6, max_tokens=7, ignore_eos=True, **fields)
        updates = [task.sequence for call in calls for task in call.tasks]
        await local.assert_idle(epoch=1)
        if "seed" in fields:
            assert (
                await local.complete(prompt, max_tokens=7, ignore_eos=True, **fields)
            ).token_ids == completion.token_ids
    assert len({tuple(choice.token_ids) for choice in completion.choices}) == 6
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (200, 42)
    assert max(in_use) == 192 + 6 * 16
    assert sum(len(update.append) for update in updates) == 200 + 6 * 6
    assert sum(update.end - update.rewind.keep for update in updates) <= 200 + 6 * 7


async def test_beam_width_varies_by_step_and_beams_run_beside_other_requests(target):
    async with local_engine(target, target) as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        other = await local.start(PROMPT, max_tokens=400, ignore_eos=True, speculation={"draft_len": 1})
        await local.complete(PROMPT, use_beam_search=True, beam_width=[2, 5, 3], max_tokens=6, ignore_eos=True)
        assert (await finish(other)).speculation.acceptance_rate == 1
    beams = [(sum(task.candidates > 0 for task in call.tasks), len(call.tasks)) for call in calls]
    assert [count for count, _ in beams if count][-6:] == [1, 2, 5, 3, 3, 3]
    assert any(0 < count < tasks for count, tasks in beams)


async def test_beams_that_do_not_fit_the_pool_together_take_turns(target):
    fields = {"use_beam_search": True, "n": 6, "max_tokens": 25, "ignore_eos": True}
    results = []
    for pages in (64, 4):
        async with local_engine(target, pages=pages) as local:
            results.append(list(map(outcome, await asyncio.gather(*(local.complete(PROMPT, **fields) for _ in "12")))))
            await local.assert_idle(epoch=1)
    assert results[0] == results[1]


async def test_a_window_goes_on_past_the_models_positions_in_bounded_memory(target):
    flags, fields = {"attention_window": 48, "prefill_chunk": 16}, {"ignore_eos": True, "temperature": 1, "seed": 0}
    async with local_engine(target, target, pages=8, **flags) as local:
        long = await local.complete(PROMPT, max_tokens=900, **fields, **FIXED)
        await local.assert_idle(epoch=1)
    assert (len(long.token_ids), long.speculation.accepted, long.speculation.acceptance_rate) == (900, 719, 1)
    async with local_engine(target, **flags) as local:
        rebuilt = await local.complete(PROMPT + long.token_ids[:800], max_tokens=0, prompt_logprobs=0)
        again = await local.complete(PROMPT, max_tokens=800, logprobs=0, **fields)
    assert rebuilt.prompt_logprobs[37:] == again.logprobs
    async with local_engine(target) as local:
        unbounded = (await local.complete(PROMPT, max_tokens=100, **fields)).token_ids
    assert unbounded[:12] == long.token_ids[:12]
    assert unbounded != long.token_ids[:100]


async def test_a_window_that_cannot_work_stops_the_start(target):
    for flags, words in [({"attention_window": 12}, "at least 13"), ({"attention_window": 64, "pages": 5}, "kv-cache")]:
        with pytest.raises(StartupError, match=words):
            async with local_engine(target, **flags):
                pass


@pytest.mark.parametrize("length", range(9))
async def test_a_boolean_schema_at_every_draft_length(target, length):
    fields = {"structured_outputs": {"json": {"type": "boolean"}}, "speculation": {"draft_len": length}}
    async with local_engine(target, target) as local:
        completion = await local.complete(PROMPT, min_tokens=20, ignore_eos=True, **fields)
    assert (type(json.loads(completion.text)), completion.finish_reason) == (bool, "stop")
    assert completion.speculation.accepted == completion.speculation.drafted >= min(length, 1)


@pytest.mark.parametrize("beams", [False, True])
async def test_constraints_that_leave_no_token_fail_that_request_alone(target, beams):
    impossible = {"structured_outputs": {"choice": ["xyz"]}, "bad_words": ["y"], "use_beam_search": beams}
    async with local_engine(target, target) as local:
        other = await local.start(PROMPT, max_tokens=50, ignore_eos=True)
        with pytest.raises(InvalidRequestError, match="no token to choose"):
            await local.complete(PROMPT, **impossible, **FIXED)
        assert len((await finish(other)).token_ids) == 50
        await local.assert_idle(epoch=1)


async def test_guided_requests_in_a_pool_that_fits_two(target, draft):
    fields = [{"structured_outputs": {"json": SCHEMA}, "temperature": 1, "seed": i, "max_tokens": 70} for i in range(8)]
    async with local_engine(target, draft, pages=10) as local:
        together = await asyncio.gather(*(local.complete(random_tokens(37, f["seed"]), **f, **FIXED) for f in fields))
        assert local.engine.status().preemptions > 0
        assert list(map(outcome, together)) == [
            outcome(await local.plain(random_tokens(37, f["seed"]), **f)) for f in fields
        ]
        await local.assert_idle(epoch=1)


async def test_a_guided_batch_whose_schedule_falls_to_zero_and_rises(target):
    def numbers(count):
        return {"type": "array", "items": {"enum": [1, 2]}, "minItems": count, "maxItems": count}

    async def guided(count):
        bias = {token: -100 for space in " \n\r\t" for token in tiny.tokenizer().encode(space)}
        completion = await local.complete(PROMPT, structured_outputs={"json": numbers(count)}, logit_bias=bias)
        jsonschema.validate(json.loads(completion.text), numbers(count))

    async with local_engine(target, target, draft_len_schedule="2:4") as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        long = asyncio.gather(guided(200), guided(200))
        await until(lambda: calls and calls[-1].tasks[0].tree.tokens)
        await asyncio.gather(guided(15), guided(15), long)
        await local.assert_idle(epoch=1)
    history = "".join(str(len(call.tasks[0].tree.tokens)) for call in calls)
    assert "0" * 25 in history[history.index("4") : history.rindex("4")]


async def test_forced_text_is_drafted_without_steps_of_the_model(target, draft):
    text, replies = "the rider rides ahead of the herd, and the herd follows where the road is right" * 2, []
    async with local_engine(target, draft, draft_len_schedule="1:8") as local:
        script(local, 37, tiny.tokenizer().encode(text))
        worker = local.hosts["draft"].worker
        propose = worker.propose
        worker.propose = lambda request: (reply := propose(request), replies.append(long_reply(reply)))[0]
        completion = await local.complete(PROMPT, structured_outputs={"choice": [text]})
    assert completion.text == text
    assert completion.speculation.accepted > 16
    assert (8, 1) in [(len(reply.proposals[0].tree.tokens), reply.steps) for reply in replies]


async def test_each_token_has_its_origin(target):
    fields = {"max_tokens": 9, "ignore_eos": True, "return_token_origins": True}
    async with local_engine(target) as local:
        truth = (await local.complete([5], **fields)).token_ids
        guess = {"token_ids": [*truth[:5], truth[5] ^ 1]}
        completion = await local.complete([5], external_draft=guess, speculation={"draft_len": 2}, **fields)
        found = [each.origin for each in completion.token_origins]
        assert found[:6] == ["target", "drafted", "drafted", "target", "drafted", "corrected"]
        assert (len(found), "".join(each.text for each in completion.token_origins)) == (9, completion.text)
        guided = await local.complete([5], structured_outputs={"regex": "[ab]=é"}, return_token_origins=True)
        assert "".join(each.text for each in guided.token_origins if each.origin == "forced").startswith("=")
        assert guided.token_origins[0].origin == "target"
