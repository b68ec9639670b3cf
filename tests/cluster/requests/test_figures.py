"""Tokens for each pass of the target, against the calls that the target really got."""

import random

import pytest

from tests.support import tiny
from tests.support.local import intercept, local_engine
from tests.support.vocabulary import VOCABULARY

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


@pytest.mark.parametrize("seed", range(4))
async def test_a_token_is_forced_when_every_answer_goes_on_with_its_text(target, seed):
    rng, words = random.Random(seed), ["the", " herd", " her", " rides", " ride", "é", "è", "a", "b"]
    answers = ["".join(rng.choices(words, k=4)) * 2 + ending for ending in ("", " the") for _ in range(4)]
    answers += [answers[0] + " the herd"]
    plain = [each.replace("é", "e").replace("è", "f") for each in answers]  # which JSON has one spelling for
    schemas = [({"choice": answers}, answers), ({"json": {"enum": plain}}, [f'"{each}"' for each in plain])]
    async with local_engine(target) as local:
        for schema, texts in schemas:
            fields = {"temperature": 1, "seed": seed, "n": 8, "return_token_origins": True}
            for choice in (await local.complete([5], structured_outputs=schema, **fields)).choices:
                written = b""
                for token, traced in zip(choice.token_ids, choice.token_origins, strict=True):
                    possible = [text.encode() for text in texts if text.encode().startswith(written)]
                    written += VOCABULARY.text(token)
                    expected = token != tiny.EOS and all(text.startswith(written) for text in possible)
                    assert (traced.origin == "forced") == expected, written


async def test_counting_does_not_follow_a_grammar_to_the_end_of_what_it_forces(target):
    billion = 'root ::= x{1000}\nx ::= y{1000}\ny ::= "a"{1000}'
    async with local_engine(target) as local:
        completion = await local.complete([5], max_tokens=9, structured_outputs={"grammar": billion})
    assert completion.speculation.forced == 9
