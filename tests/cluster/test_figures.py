"""Tokens for each pass of the target, against the calls that the target really got."""

import pytest

from tests.support.local import intercept, local_engine

CHOICES = {"structured_outputs": {"choice": ["the herd rides at dawn, north", "the herd rides at dawn, south"]}}


@pytest.mark.parametrize(
    "fields",
    [
        {"speculation": {"max_draft_len": 0}},
        {"speculation": {"draft_len": 3}},
        {"speculation": {"draft_len": 3}, "n": 3},
        {"speculation": {"draft_len": 3}, **CHOICES},
        {"speculation": {"max_draft_len": 0}, **CHOICES},
        CHOICES,
    ],
    ids=str,
)
async def test_every_pass_is_counted_and_forced_tokens_apart(target, fields):
    async with local_engine(target, target) as local:
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        completion = await local.complete([5], max_tokens=40, **fields)
        passes, whole_server = sum(len(call.tasks) for call in calls), local.engine.status().speculation
        traced = await local.complete([5], max_tokens=40, return_token_origins=True, **fields)
    tokens, forced = completion.usage.completion_tokens, [each.origin for each in traced.token_origins].count("forced")
    assert bool(forced) == ("structured_outputs" in fields)
    for stats in (completion.speculation, whole_server):
        assert (stats.passes, stats.tokens, stats.forced) == (passes, tokens, forced)
        assert (stats.tokens_per_pass, stats.unforced_tokens_per_pass) == (tokens / passes, (tokens - forced) / passes)


async def test_plain_decoding_gives_one_token_a_pass_whatever_the_prompt_and_in_beams(target):
    async with local_engine(target, prefill_chunk=8) as local:
        scored = await local.complete([5] * 50, max_tokens=0, prompt_logprobs=0)
        plain = await local.complete([6] * 50, max_tokens=5, ignore_eos=True)
        beams = await local.complete([5], max_tokens=5, ignore_eos=True, use_beam_search=True, beam_width=3)
        whole_server = local.engine.status().speculation
    assert [each.speculation.tokens_per_pass for each in (scored, plain, beams)] == [None, 1, 1]
    assert (whole_server.passes, whole_server.tokens_per_pass) == (5 + 1 + 4 * 3, 1)
