"""Every feature at once: speculation never changes a result."""

import asyncio
import itertools
import random

import pytest

from outrider.errors import InvalidRequestError
from outrider.workers.drafters.model import ModelDrafter
from tests.support.local import Branching, local_engine, outcome, random_tokens
from tests.support.tiny import EOS, VOCAB, save_model

SCHEMA = {
    "type": "object",
    "properties": {"the_rider_rides": {"type": "boolean"}, "herd": {"type": "array", "items": {"enum": [1, "road"]}}},
    "required": ["the_rider_rides", "herd"],
}
FORMATS = [{"json": SCHEMA}, {"json": {"type": "boolean"}}, {"regex": "[a-h ]{5,40}"}, {"choice": ["yes", "é", "no"]}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("ride", "rest")]


def random_request(rng):
    ids = range(2, VOCAB)
    features = [
        {"temperature": rng.uniform(0.3, 1.2)},
        {"top_k": rng.randint(1, 40), "top_p": rng.uniform(0.5, 1), "min_p": rng.uniform(0, 0.2)},
        {"logit_bias": {token: rng.uniform(-5, 4) for token in [EOS, *rng.sample(ids, 9)]}},
        {"repetition_penalty": rng.uniform(0.7, 1.6)},
        {"presence_penalty": rng.uniform(-1, 2), "frequency_penalty": rng.uniform(-0.5, 1.5)},
        {"min_tokens": 12},
        {"bad_words": rng.sample(["the", "a", "e", "ab", "he herd", "true", "d d"], 3)},
        {"stop": rng.sample(["e", "rd", " r", "x", "he"], 2)},
        {"stop_token_ids": rng.sample(ids, 6)},
        {"logprobs": rng.randint(0, 3)},
        {"prompt_logprobs": rng.randint(0, 2)},
        {"ignore_eos": True},
        {"structured_outputs": rng.choice(FORMATS)},
        {"thinking_token_budget": rng.randint(0, 9)},
        {
            "reasoning_config": {
                "start": "[[",
                "end": rng.choice(["e", "</think>"]),
                "answer_tags": ["<a>", "<b>"][: rng.randint(0, 2)],
            }
        },
        rng.choice([{"n": 3}, {"use_beam_search": True, "beam_width": [2, 4, 3], "n": 2}, {}]),
    ]
    fields = {"max_tokens": rng.randint(12, 60), "seed": rng.randrange(99)}
    for feature in features:
        fields |= feature if rng.random() < 0.33 else {}
    prompt = random_tokens(33)[: rng.choice([1, 16, 33])] + random_tokens(rng.randint(0, 30), rng.randrange(4))
    if rng.random() < 0.3:
        fields |= {"tools": TOOLS, "tool_choice": rng.choice(["auto", "required"])} if rng.random() < 0.4 else {}
        prompt = [{"role": "user", "content": "the herd"}]
    if "thinking_token_budget" in fields or "reasoning_config" in fields:
        start = "[[" if "reasoning_config" in fields else "<think>"
        if isinstance(prompt[0], dict):
            prompt, fields["continue_final_message"] = [*prompt, {"role": "assistant", "content": start}], True
        else:
            prompt = f"the road {start}"
    return prompt, fields


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A target and a drafter with room for the description of the tools."""
    return [save_model(tmp_path_factory.mktemp("m"), noise=noise, max_position_embeddings=1024) for noise in (0, 0.008)]


async def result(local, prompt, fields):
    try:
        completion = await local.complete(prompt, **fields)
    except InvalidRequestError as error:
        assert error.code == "no_token_allowed"
        return error.code, 0
    return outcome(completion), completion.speculation.accepted


@pytest.mark.parametrize("seed", range(8))
async def test_random_features_give_plain_results(roomy, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(30)]
    window = {"attention_window": 40, "attention_sinks": rng.choice([0, 4, 17])} if seed % 4 == 3 else {}
    async with local_engine(roomy[0], **window) as local:
        expected = [(await result(local, *request))[0] for request in requests]

    schedule = ",".join(f"{size}:{rng.randint(0, 8)}" for size in range(1, 30)) if seed % 3 else None
    flags = {"prefill_chunk": rng.choice([7, 24]), "draft_len_schedule": schedule, "max_num_seqs": rng.choice([3, 64])}
    drafter, pages = [ModelDrafter, Branching][seed % 2], 12 if window else 50
    async with local_engine(*roomy, drafter=drafter, pages=pages, **window, **flags) as local:
        speculations = ({"speculation": rng.choice([{}, {"draft_len": rng.randint(0, 8)}])} for _ in itertools.count())
        results = await asyncio.gather(*(result(local, p, f | next(speculations)) for p, f in requests))
        await local.assert_idle(epoch=1)
    for request, (actual, _), wanted in zip(requests, results, expected, strict=True):
        assert actual == wanted, request
    assert sum(accepted for _, accepted in results) > 20


@pytest.mark.parametrize("seed", range(2))
async def test_the_drafter_applies_every_feature_as_the_target_does(target, seed):
    rng, drafted = random.Random(100 + seed), 0
    async with local_engine(target, target, attention_window=100) as local:
        for prompt, fields in (random_request(rng) for _ in range(40)):
            try:
                stats = (
                    await local.complete(prompt, speculation={"draft_len": rng.randint(1, 8)}, **fields)
                ).speculation
            except InvalidRequestError as error:
                assert error.code == "no_token_allowed"
            else:
                assert stats.accepted == stats.drafted, fields
                drafted += stats.drafted
        await local.assert_idle(epoch=1)
    assert drafted > 200
