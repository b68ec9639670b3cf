"""Draft methods through real Ray actors, with real models."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import outrider
from outrider.errors import InvalidRequestError
from tests.support import heads
from tests.support.server import Server, wait_until

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resident_head_has_no_process_and_returns_with_its_target(deep, tmp_path, ranks):
    head, fields = heads.save_head(tmp_path, *heads.eagle()), {"max_tokens": 40, "ignore_eos": True, "seed": 1}
    flags = ["--draft", head, "--draft-device", "shared", "--tensor-parallel-size", ranks]
    with Server(deep, *flags) as server, outrider.Client(server.wait_ready().grpc) as client:
        plain = client.generate("the herd", speculation={"max_draft_len": 0}, **fields)
        [worker] = server.status()["workers"]
        psutil.Process(worker["pid"]).send_signal(signal.SIGKILL)
        drafted = client.generate("the herd", speculation={"draft_len": 3}, **fields)
        assert drafted.token_ids == plain.token_ids
        assert drafted.speculation.rounds >= drafted.speculation.passes - 2 > 10  # all but the first and last
        assert server.worker("target")["restarts"] == 1


@pytest.mark.slow
def test_predictions_with_no_drafter_even_after_the_target_is_replaced(target):
    fields = {
        "model": target,
        "messages": [{"role": "user", "content": "the herd"}],
        "temperature": 0,
        "max_tokens": 40,
    }
    ascii_only = {"structured_outputs": {"regex": "[a-z ]{200}"}}
    with Server(target) as server, outrider.Client(server.wait_ready().grpc) as client:
        plain = server.openai.chat.completions.create(**fields, extra_body=ascii_only)
        text = plain.choices[0].message.content
        parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
        guessed = server.openai.chat.completions.create(
            **fields, prediction={"type": "content", "content": parts}, extra_body=ascii_only
        )
        details = guessed.usage.completion_tokens_details
        assert guessed.choices[0].message.content == text
        assert guessed.speculation["accepted"] > plain.speculation["accepted"] == 0
        assert details.accepted_prediction_tokens > 10
        assert details.accepted_prediction_tokens + details.rejected_prediction_tokens == len(client.tokenize(text))
        with pytest.raises(openai.BadRequestError, match=r"external_draft\.token_ids: 9999 is outside"):
            server.openai.chat.completions.create(**fields, extra_body={"external_draft": {"token_ids": [9999]}})

        seeded = {"max_tokens": 21, "seed": 1, "ignore_eos": True, "speculation": {"draft_len": 4}}
        tokens = client.generate("a", **seeded).token_ids
        certain = [{"token_ids": [token], "probabilities": [1]} for token in tokens]
        classic = {"token_ids": tokens, "distributions": certain, "acceptance": "classic"}
        assert client.generate("a", external_draft=classic, **seeded).speculation.drafted
        with pytest.raises(InvalidRequestError, match="needs one for each"):
            client.generate("a", external_draft=classic | {"distributions": certain[1:]})

        [worker] = server.status()["workers"]
        psutil.Process(worker["pid"]).send_signal(signal.SIGKILL)
        wait_until(lambda: server.worker("target")["pid"] != worker["pid"])
        wait_until(
            lambda: client.generate("a", external_draft={"token_ids": tokens}, **seeded).speculation.accepted == 16
        )


@pytest.mark.slow
def test_gpt2_drafted_by_distilgpt2():
    name, prompt = "openai-community/gpt2", "The old lighthouse keeper said that"
    inputs = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(name).generate(**inputs, max_new_tokens=32, do_sample=False)
    with Server(name, "--draft", "distilbert/distilgpt2") as server:
        extra = {"return_token_ids": True, "speculation": {"draft_len": 3}}
        reply = server.wait_ready().openai.completions.create(
            model=name, prompt=prompt, temperature=0, max_tokens=32, extra_body=extra
        )
    assert reply.choices[0].token_ids == expected[0, -32:].tolist()
    assert 0 < reply.speculation["accepted"] < reply.speculation["drafted"]


@pytest.mark.slow
def test_eagle3_with_a_schema_and_a_schedule_that_reaches_zero(tmp_path):
    config, tensors = heads.eagle()
    sizes = {"hidden_size": 576, "vocab_size": 49152, "num_attention_heads": 36, "num_key_value_heads": 18}
    wider = {n: t.repeat(*(9 if size % 32 == 0 and size != 96 else 1 for size in t.shape)) for n, t in tensors.items()}
    folder = heads.save_head(tmp_path, config | sizes, wider | {"t2d": torch.zeros(49152, dtype=torch.bool)})
    properties = {"city": {"type": "string", "maxLength": 20}, "is_a_capital": {"type": "boolean"}}
    properties["sights"] = {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 3, "maxItems": 3}
    schema = {"type": "object", "properties": properties, "required": list(properties)}

    def start(country):
        messages = [{"role": "user", "content": f"Describe a city of {country} in JSON."}]
        return client.stream(messages=messages, structured_outputs={"json": schema}, temperature=0, max_tokens=300)

    flags = ["--draft", folder, "--quantization", "int8", "--draft-len-schedule", "1:4,2:2", "--draft-width", 2]
    with (
        Server(SMALL, *flags) as server,
        outrider.Client(server.wait_ready().grpc) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        alone = list(start("Peru"))
        stream = start("Peru")
        crowded = [next(stream), next(stream)]
        others = pool.map(lambda country: list(start(country)), ["Japan", "Kenya", "Italy", "Chile"])
        crowded += stream
        answers = ["".join(chunk.text for chunk in chunks) for chunks in (alone, crowded, *others)]
    assert answers[0] == answers[1]
    assert 0 < crowded[-1].speculation.rounds < alone[-1].speculation.rounds / 2
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
