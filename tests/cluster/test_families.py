"""The same tokens for every family: experts, sliding windows whose pages are freed, and recurrent states."""

import asyncio
import functools
import itertools
import random

import pytest

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.kernels.cpu import CpuKernels
from outrider.startup.model_setup import ModelSetup
from tests.support.families import FAMILIES, save_family
from tests.support.local import Branching, intercept, load, local_engine, logits_of, outcome, random_tokens

PROMPT = random_tokens(75)
SAMPLED = {"temperature": 0.9, "seed": 3, "ignore_eos": True}
WINDOW_PAGES = 6  # for a window of 20 tokens and a chunk of 24: far fewer than the sequences here have

engine = functools.partial(local_engine, kernels=lambda _: CpuKernels(1))  # more threads only slow such small models


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family, noise=0: save_family(tmp_path_factory.mktemp(family), family, noise=noise))


def sizes(model, pages, windowed, states):
    groups = ModelSetup.open(EngineConfig(model=model)).worker("target").cache_groups
    return [{"full": pages, "windowed": windowed, "recurrent": states}[group.kind] for group in groups]


def is_argmax(model, prompt, output):
    """By one pass over all the tokens, in which no page is freed, shared or moved."""
    return output == logits_of(load(model, CpuKernels(1)), prompt + output)[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_self_draft_is_always_accepted_far_past_the_window(checkpoint, family):
    model = checkpoint(family)
    async with engine(model, model, pages=sizes(model, 16, WINDOW_PAGES + 1, 4), prefill_chunk=24) as local:
        greedy = await local.complete(PROMPT, max_tokens=126, ignore_eos=True, speculation={"draft_len": 4})
        sampled = await local.complete(PROMPT, max_tokens=46, speculation={"draft_len": 8}, **SAMPLED)
        assert outcome(sampled) == outcome(await local.plain(PROMPT, max_tokens=46, **SAMPLED))
        await local.assert_idle(epoch=1)
        assert local.engine.status().preemptions == 0  # so 13 pages of tokens have passed through a windowed pool of 7
    assert is_argmax(model, PROMPT, greedy.token_ids)
    assert greedy.speculation.accepted == greedy.speculation.drafted == 100
    assert sampled.speculation.accepted == sampled.speculation.drafted == 40


@pytest.mark.parametrize("family", FAMILIES)
async def test_later_turns_hit_what_accepted_branches_have_left(checkpoint, family):
    model, fields = checkpoint(family), {"max_tokens": 45, "ignore_eos": True, "speculation": {"draft_len": 4}}
    async with engine(model, model, disguise=Branching, pages=sizes(model, 64, 24, 8), max_draft_nodes=20) as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        first = await local.complete(PROMPT, **fields)
        prompts = [PROMPT + first.token_ids + [7, 8, 9], [*PROMPT[:-3], 7, *first.token_ids]]  # as is, and rewritten
        turns = [await local.complete(prompt, **fields) for prompt in prompts]
        await local.assert_idle(epoch=1)
    assert any(task.sequence.rewind.path for call in calls for task in call.tasks)
    assert [turn.usage.cached_tokens for turn in turns] == [112, 64]
    for prompt, turn in zip([PROMPT, *prompts], [first, *turns], strict=True):
        assert is_argmax(model, prompt, turn.token_ids)


def random_requests(rng):
    """The first three start together in a pool of 12 pages, and each sequence of theirs grows to 5 or more."""
    shapes = [{}, SAMPLED | {"n": 2}, SAMPLED, {"use_beam_search": True, "n": 3, "max_tokens": 7}, {"max_tokens": 9}]
    prompts = [random_tokens(rng.randint(25, 40), seed) for seed in range(1, 4)]
    prompts += [PROMPT[: rng.randint(50, 75)] for _ in range(2)]
    return [(p, {"max_tokens": 45, "ignore_eos": True, **shape}) for p, shape in zip(prompts, shapes, strict=True)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("family", FAMILIES)
async def test_a_batch_with_forks_preemption_and_killed_workers(checkpoint, family, seed):
    """The expected tokens come from sequences that run alone, with no draft and no fork."""
    rng, model, quantization = random.Random(seed), checkpoint(family), ["none", "int8"][seed % 2]
    requests = random_requests(rng)
    async with engine(model, max_num_seqs=1, quantization=quantization) as local:
        expected = [outcome(await local.complete(prompt, **fields)) for prompt, fields in requests]

    def send(prompt, fields):
        speculation = {} if "use_beam_search" in fields else {"draft_len": rng.randint(1, 5), "draft_width": 3}
        return local.complete(prompt, speculation=speculation, **fields)

    flags = {"pages": sizes(model, 12, 12, 10), "prefill_chunk": 24, "quantization": quantization}
    async with engine(model, checkpoint(family, noise=0.004), **flags) as local:
        calls = kill(local.hosts["target"], "verify", at_call=20)
        kill(local.hosts["draft"], "propose", at_call=8)
        preempt_at_least_once(local.engine.coordinator.replicas[0].scheduler)
        completions = await asyncio.gather(*itertools.starmap(send, requests))
        await local.assert_idle()
        assert local.engine.status().preemptions > 0
        assert [host.replacements for host in local.hosts.values()] == [1, 1]
    assert list(map(outcome, completions)) == expected
    assert max(len(call.tasks) + len(call.steps.ids) for call in calls) > 1
    assert 0 < sum(c.speculation.accepted for c in completions) < sum(c.speculation.drafted for c in completions)


def preempt_at_least_once(scheduler):
    """Whether pages run out depends on timing, and with windows alone they rarely do."""
    real = scheduler.plan

    def plan(in_flight):
        running = scheduler.running
        if in_flight is None and not scheduler.preemptions and running and running[-1].output_len > 4:
            scheduler._preempt_last()
            scheduler.preemptions += 1
        return real(in_flight)

    scheduler.plan = plan


def kill(host, method, at_call):
    """Its server ends in the midst of that call, and the worker that replaces it starts with nothing."""
    server = host.server._server
    return intercept(host, method, lambda _, count: count == at_call and server.stop(None) and None)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
async def test_samples_and_beams_are_forked_in_every_group(checkpoint, family):
    model = checkpoint(family)
    requests = [SAMPLED | {"n": 4, "max_tokens": 20}, {"use_beam_search": True, "n": 4, "max_tokens": 20}]
    async with engine(model, max_num_seqs=1) as local:
        expected = [outcome(await local.complete(PROMPT, **fields)) for fields in requests]
    async with engine(model, pages=sizes(model, 64, 64, 12)) as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        assert [outcome(await local.complete(PROMPT, **fields)) for fields in requests] == expected
        await local.assert_idle(epoch=1)
    assert sum(task.sequence.HasField("settings") for call in calls for task in call.tasks) == 2
    assert {copy.group for call in calls if call.call.forks for copy in call.call.copies} == {0, 1}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
async def test_an_attention_window_beside_other_groups(checkpoint, family):
    model, fields = checkpoint(family), {"max_tokens": 151, **SAMPLED}
    async with engine(model, model, attention_window=48, pages=[8, 7], prefill_chunk=16) as local:
        drafted = await local.complete(PROMPT, speculation={"draft_len": 4}, **fields)
        assert outcome(drafted) == outcome(await local.plain(PROMPT, **fields))
        await local.assert_idle(epoch=1)
    assert drafted.speculation.accepted == 120


async def test_a_windowed_draft_model_drafts_ahead_and_a_recurrent_one_is_refused(checkpoint):
    model, fields = checkpoint("gemma3"), {"max_tokens": 101, **SAMPLED}
    async with engine(model, model, draft_ahead=True, pages=[16, 12]) as local:
        ahead = await local.complete(PROMPT, speculation={"draft_len": 4}, **fields)
        assert outcome(ahead) == outcome(await local.plain(PROMPT, **fields))
        assert local.engine.status().draft_ahead.hits > 0
    assert ahead.speculation.acceptance_rate == 1
    with pytest.raises(StartupError, match="--draft-ahead needs a draft model without recurrent layers"):
        ModelSetup.open(EngineConfig(model=model, draft=checkpoint("qwen3_5"), draft_ahead=True))


async def test_too_few_states_lower_the_batch_and_say_so(checkpoint, caplog):
    model, prompts = checkpoint("qwen3_5"), [random_tokens(20, seed) for seed in range(6)]
    async with engine(model, pages=[64, 4]) as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        completions = await asyncio.gather(*(local.complete(p, max_tokens=20, ignore_eos=True) for p in prompts))
    assert "memory for 4 recurrent states, so --max-num-seqs is lowered to 3" in caplog.text
    assert max(len(call.tasks) for call in calls) == 3
    assert all(is_argmax(model, p, c.token_ids) for p, c in zip(prompts, completions, strict=True))
