"""Requests that mix every feature at random."""

from outrider.errors import InvalidRequestError
from tests.support.local import outcome, random_tokens
from tests.support.tiny import EOS, VOCAB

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


async def result(local, prompt, fields):
    try:
        completion = await local.complete(prompt, **fields)
    except InvalidRequestError as error:
        assert error.code == "no_token_allowed"
        return error.code, 0
    return outcome(completion), completion.speculation.accepted
