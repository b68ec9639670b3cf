"""The promise: whatever is drafted, cached or preempted, the tokens are plain decoding's."""

import asyncio
import itertools
import random
from collections import Counter

import pytest
from scipy import stats

from tests.support.local import (
    Branching,
    finish,
    intercept,
    load,
    local_engine,
    logits_of,
    outcome,
    random_tokens,
    until,
)
from tests.support.tiny import VOCAB, save_model

PROMPT = random_tokens(37)
SAMPLINGS = [{}, {"temperature": 0.9, "seed": 3}, {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "seed": -5}]


async def test_plain_decoding_is_the_models_argmax(target):
    async with local_engine(target, prefill_chunk=10) as local:
        completion = await local.complete(PROMPT, max_tokens=30, ignore_eos=True)
    logits = logits_of(load(target), PROMPT + completion.token_ids)
    assert completion.token_ids == logits[len(PROMPT) - 1 : -1].argmax(1).tolist()
    assert (completion.speculation.drafted, completion.speculation.acceptance_rate) == (0, None)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("quantization", ["none", "int8"])
async def test_every_draft_length_gives_plain_tokens(target, draft, sampling, quantization):
    fields = {"max_tokens": 50, "ignore_eos": True, **sampling}
    async with local_engine(target, quantization=quantization) as local:
        plain = await local.complete(PROMPT, **fields)
    async with local_engine(target, draft, quantization=quantization) as local:
        for length in range(1, 9):
            completion = await local.complete(PROMPT, speculation={"draft_len": length}, **fields)
            assert outcome(completion) == outcome(plain)
            assert 0 < completion.speculation.accepted < completion.speculation.drafted
            assert completion.usage.cached_tokens == (32 if length > 1 else 0)


@pytest.mark.parametrize("sampling", SAMPLINGS)
async def test_self_draft_is_always_accepted(target, sampling):
    async with local_engine(target, target) as local:
        fields = {"max_tokens": 200, "ignore_eos": True, **sampling}
        prompts = {1: PROMPT, 4: PROMPT, 8: random_tokens(300)}
        batch = [local.complete(prompt, speculation={"draft_len": n}, **fields) for n, prompt in prompts.items()]
        for length, completion in zip(prompts, await asyncio.gather(*batch), strict=True):
            assert completion.speculation.acceptance_rate == 1
            assert completion.speculation.accepted == 199 - -(-199 // (length + 1))


@pytest.mark.parametrize(("max_tokens", "drafted"), [(1, 0), (2, 0), (3, 1), (7, 4)])
async def test_a_draft_never_runs_past_max_tokens(target, max_tokens, drafted):
    async with local_engine(target, target) as local:
        completion = await local.complete(PROMPT, max_tokens=max_tokens, speculation={"draft_len": 4})
    assert len(completion.token_ids) == max_tokens
    assert completion.speculation.accepted == completion.speculation.drafted == drafted


async def test_each_output_token_in_turn_as_a_stop(target):
    async with local_engine(target, target) as local:
        tokens = (await local.plain(PROMPT, max_tokens=16)).token_ids
        for stop in tokens:
            fields = {"max_tokens": tokens.index(stop) + 1 + stop % 2 * 9, "stop_token_ids": [stop]}
            completion = await local.complete(PROMPT, speculation={"draft_len": 5}, **fields)
            assert outcome(completion) == outcome(await local.plain(PROMPT, **fields))
            assert completion.token_ids == tokens[: tokens.index(stop) + 1]
            assert (completion.finish_reason, completion.stop_reason) == ("stop", stop)
            assert completion.speculation.accepted == completion.speculation.drafted


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4, 5))])
async def test_random_traffic_in_a_small_pool(target, draft, seed):
    """Shared prefixes, chunked prefill, preemption, cancellation, and chains or trees of changing length."""
    rng = random.Random(seed)
    requests = [
        (
            PROMPT[: rng.choice([0, 16, 33])] + random_tokens(rng.randint(1, 40), rng.randrange(4)),
            {"max_tokens": rng.randint(1, 70), "ignore_eos": rng.random() < 0.8, **rng.choice(SAMPLINGS)},
        )
        for _ in range(24)
    ]
    async with local_engine(target) as local:
        expected = [outcome(await local.complete(prompt, **fields)) for prompt, fields in requests]

    async def send(prompt, fields):
        speculation = rng.choice([{}, {"max_draft_len": rng.randint(0, 8)}, {"draft_len": rng.randint(0, 8)}])
        abandoned = await local.start(prompt, **fields)
        generation = await local.start(prompt, speculation=speculation, **fields)
        await asyncio.sleep(rng.random() * 0.1)
        abandoned.cancel()
        return await finish(generation)

    flags = {"prefill_chunk": rng.choice([7, 24, 66]), "draft_len_schedule": rng.choice([None, "2:8,3:0,5:3"])}
    async with local_engine(target, draft, disguise=[None, Branching][seed % 2], pages=14, **flags) as local:
        completions = await asyncio.gather(*itertools.starmap(send, requests))
        await local.assert_idle(epoch=1)
        assert local.engine.status().preemptions > 0
    assert list(map(outcome, completions)) == expected
    assert sum(completion.speculation.accepted for completion in completions) > 20


async def test_a_path_through_a_tree_is_safe_to_find_in_the_prefix_cache(target):
    async with local_engine(target, target, disguise=Branching) as local:
        for length in range(20, 45):
            prompt = random_tokens(10, length)
            first = await local.complete(prompt, max_tokens=length, ignore_eos=True, speculation={"draft_len": 6})
            second = await local.plain(prompt + first.token_ids, max_tokens=4, ignore_eos=True)
            assert second.usage.cached_tokens >= 16
            logits = logits_of(load(target), prompt + first.token_ids + second.token_ids)
            assert first.token_ids + second.token_ids == logits[9:-1].argmax(1).tolist()


async def test_long_prompts_that_fit_alone_but_not_together(target):
    fields = {"max_tokens": 60, "ignore_eos": True, "speculation": {"draft_len": 3}}
    prompts = [random_tokens(90, seed) for seed in range(4)]
    async with local_engine(target, target, pages=13) as local:
        together = await asyncio.gather(*(local.complete(prompt, **fields) for prompt in prompts))
        assert local.engine.status().preemptions > 0
        assert [c.token_ids for c in together] == [(await local.plain(p, **fields)).token_ids for p in prompts]
        assert [completion.speculation.acceptance_rate for completion in together] == [1] * 4
        await local.assert_idle()


@pytest.mark.parametrize("pages", [8, 64])
async def test_a_prompt_just_short_of_the_limit_ends_there(target, pages):
    async with local_engine(target, target, pages=pages) as local:
        for short in range(1, 9):
            prompt = random_tokens(min(512, pages * 16) - short)
            completion = await local.complete(prompt, ignore_eos=True, speculation={"draft_len": 8})
            assert (len(completion.token_ids), completion.finish_reason) == (short, "length")
            assert completion.speculation.accepted == max(0, short - 2)


async def test_only_a_request_beyond_the_drafters_context_stops_speculating(target, tmp_path):
    fields = {"max_tokens": 41, "ignore_eos": True, "speculation": {"draft_len": 4}}
    async with local_engine(target, save_model(tmp_path, max_position_embeddings=64)) as local:
        prompts = [random_tokens(length) for length in (5, 50, 100)]
        completions = await asyncio.gather(*(local.complete(prompt, **fields) for prompt in prompts))
        assert [c.token_ids for c in completions] == [(await local.plain(p, **fields)).token_ids for p in prompts]
    assert [completion.speculation.accepted for completion in completions] == [32, 11, 0]


async def test_padding_ids_are_never_drawn(target, tmp_path):
    padded = save_model(tmp_path, vocab_size=3 * VOCAB)
    fields = {"max_tokens": 40, "ignore_eos": True, "temperature": 3, "seed": 1, "speculation": {"draft_len": 3}}
    for pair in [(target, padded), (padded, target)]:
        async with local_engine(*pair) as local:
            completion = await local.complete(PROMPT, **fields)
            assert completion.token_ids == (await local.plain(PROMPT, **fields)).token_ids
            assert max(completion.token_ids) < VOCAB
            assert completion.speculation.accepted > 0


async def test_sampled_output_fits_the_targets_joint_distribution(target, draft):
    model, prompt, samples = load(target), PROMPT[:5], 3000
    joint = {(): 1.0}
    for _ in range(3):
        tops = {path: logits_of(model, [*prompt, *path])[-1].double().topk(3) for path in joint}
        joint = {
            (*path, token): joint[path] * share
            for path, top in tops.items()
            for token, share in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
        }
    fields = {"max_tokens": 4, "ignore_eos": True, "temperature": 1, "top_k": 3, "speculation": {"draft_len": 2}}
    async with local_engine(target, draft, max_waiting=samples) as local:
        completions = await asyncio.gather(*(local.complete(prompt, seed=seed, **fields) for seed in range(samples)))
    counts = Counter(tuple(completion.token_ids[:3]) for completion in completions)
    assert counts.keys() <= joint.keys()
    assert stats.chisquare([counts[path] for path in joint], [p * samples for p in joint.values()]).pvalue > 1e-3
    assert 0.1 < sum(c.speculation.accepted for c in completions) / sum(c.speculation.drafted for c in completions) < 1


async def test_requests_without_a_seed_differ(target):
    async with local_engine(target) as local:
        first, second = [await local.complete(PROMPT, temperature=2, max_tokens=20, ignore_eos=True) for _ in "12"]
    assert first.token_ids != second.token_ids


async def test_a_schedule_falls_to_zero_and_comes_back(target):
    lengths = []

    async with local_engine(target, target, draft_len_schedule="1:3") as local:
        intercept(local.hosts["target"], "verify", lambda request, _: lengths.append(len(request.tasks[0].tree.tokens)))
        generation = await local.start(PROMPT, max_tokens=450, ignore_eos=True)
        await until(lambda: 3 in lengths)
        await local.complete(PROMPT[:3], max_tokens=60, ignore_eos=True)
        completion = await finish(generation)
        history = "".join(map(str, lengths))
        assert completion.token_ids == (await local.plain(PROMPT, max_tokens=450, ignore_eos=True)).token_ids
    assert "0" * 60 in history.strip("0")
    assert history.rstrip("012").endswith("333")
    assert completion.speculation.acceptance_rate == 1


async def test_a_drafter_that_joins_late_shares_a_prefix_too(target):
    prefix, fields = random_tokens(320), {"max_tokens": 60, "ignore_eos": True, "speculation": {"draft_len": 3}}
    async with local_engine(target, target, pages=64) as local:
        await local.plain(prefix, max_tokens=1)
        completions = await asyncio.gather(*(local.complete([*prefix, 5 + i], **fields) for i in range(8)))
    assert [completion.speculation.accepted for completion in completions] == [44] * 8
