import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.local import load, local_engine, logits_of, random_tokens

PROMPT = random_tokens(21)


@pytest.fixture(scope="module")
def theirs(target):
    model = AutoModelForCausalLM.from_pretrained(target)
    return lambda **settings: model.generate(
        torch.tensor([PROMPT]), do_sample=False, pad_token_id=1, return_dict_in_generate=True, **settings
    )


async def test_greedy_with_penalties_and_bad_words(target, draft, theirs):
    tokenizer = tiny.tokenizer()
    settings = {"max_new_tokens": 60, "min_new_tokens": 60, "repetition_penalty": 1.3}
    bias = dict.fromkeys(tokenizer.encode("abc"), 4.0)
    settings["sequence_bias"] = [[[token], value] for token, value in bias.items()]
    free = theirs(**settings).sequences[0, 21:].tolist()
    pairs = [tokenizer.decode(free[i : i + 2]) for i in range(59)]
    words = [pair for i, pair in enumerate(pairs) if pair.isalpha() and tokenizer.encode(pair) == free[i : i + 2]][:4]
    banned = [tokenizer.encode(space + word) for word in words for space in ("", " ")]
    expected = theirs(**settings, bad_words_ids=banned).sequences[0, 21:].tolist()
    assert expected != free

    fields = {"max_tokens": 60, "min_tokens": 60, "repetition_penalty": 1.3, "logit_bias": bias, "bad_words": words}
    async with local_engine(target, draft) as local:
        completion = await local.complete(PROMPT, speculation={"draft_len": 4}, **fields)
    assert completion.token_ids == expected
    assert completion.speculation.accepted > 0


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
async def test_beam_search(target, theirs, early_stopping):
    lengths = set()
    async with local_engine(target, target) as local:
        for width, penalty, ending, repetition in [
            (2, 1, 0, 1),
            (4, 1, 3, 1),
            (5, 0, 2, 1.2),
            (3, 2, 3, 1),
            (3, -1, 2, 1),
        ]:
            shared = {
                "length_penalty": penalty,
                "early_stopping": early_stopping,
                "repetition_penalty": float(repetition),
            }
            bias = {tiny.EOS: float(ending)}
            expected = theirs(
                num_beams=width,
                num_return_sequences=width,
                max_new_tokens=14,
                sequence_bias={(tiny.EOS,): float(ending)},
                **shared,
            )
            ours = await local.complete(PROMPT, use_beam_search=True, n=width, max_tokens=14, logit_bias=bias, **shared)
            rows = [
                row[: row.index(tiny.EOS) + 1] if tiny.EOS in row else row
                for row in expected.sequences[:, 21:].tolist()
            ]
            assert [choice.token_ids for choice in ours.choices] == rows
            lengths |= set(map(len, rows))
        await local.assert_idle(epoch=1)
    assert len(lengths) > 3


async def test_presence_and_frequency_count_the_output_only(target):
    fields = {"max_tokens": 50, "ignore_eos": True, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    async with local_engine(target, target) as local:
        tokens = (await local.complete(PROMPT, speculation={"draft_len": 5}, **fields)).token_ids
    counts = torch.zeros(tiny.VOCAB)
    for logits, token in zip(logits_of(load(target), PROMPT + tokens)[20:], tokens, strict=False):
        assert (logits - 0.4 * counts + 1.5 * (counts > 0)).argmax() == token
        counts[token] += 1
    assert counts.max() > 1


async def test_log_probabilities_are_raw_and_cover_a_cached_prompt(target):
    fields = {"max_tokens": 9, "temperature": 0.5, "seed": 1, "top_k": 2, "logprobs": 2, "prompt_logprobs": 1}
    async with local_engine(target, target, prefill_chunk=8) as local:
        await local.complete(PROMPT, max_tokens=1)
        completion = await local.complete(PROMPT, speculation={"draft_len": 3}, **fields)
        scored = await local.complete(PROMPT, max_tokens=0, prompt_logprobs=1)
    tokens = PROMPT + completion.token_ids
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(target)(torch.tensor([tokens])).logits[0].log_softmax(1)
    first, *entries = completion.prompt_logprobs + completion.logprobs
    assert (first.token_id, first.logprob) == (PROMPT[0], None)
    assert [entry.token_id for entry in entries] == tokens[1:]
    assert [e.logprob for e in entries] == pytest.approx(expected[range(29), tokens[1:]].tolist(), abs=0.01)
    assert [entry.top[0].token_id for entry in entries] == expected[:-1].argmax(1).tolist()
    assert completion.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in completion.logprobs))
    assert (scored.prompt_logprobs, scored.token_ids, scored.finish_reason) == (
        completion.prompt_logprobs,
        [],
        "length",
    )
