import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny
from tests.support.chats import ENDLESS, EXTRA, MESSAGES, chat
from tests.support.local import random_tokens
from tests.support.server import wait_until


def test_chat(server):
    plain, reply = chat(server, {"speculation": {"max_draft_len": 0}}), chat(server)
    [choice] = reply.choices
    assert choice == plain.choices[0]
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == tiny.tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    prompt = tiny.tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 21)
    assert reply.usage.prompt_tokens_details.cached_tokens == 16
    assert reply.speculation == {
        "rounds": 5,
        "drafted": 15,
        "accepted": 15,
        "accepted_per_position": [5, 5, 5],
        "replays": 0,
        "acceptance_rate": 1,
        "mean_accepted_length": 4,
        "passes": 6,
        "tokens": 21,
        "forced": 0,
        "tokens_per_pass": 3.5,
        "unforced_tokens_per_pass": 3.5,
    }
    assert (plain.speculation["drafted"], plain.speculation["acceptance_rate"]) == (0, None)
    assert reply.timings.keys() == {"queue", "prefill", "decode"}
    assert reply.system_fingerprint.startswith("fp_")


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_chat_stream_adds_up_to_the_whole(server, include_usage):
    whole, chunks = chat(server), list(chat(server, stream=True, stream_options={"include_usage": include_usage}))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [token for choice in choices for token in choice.token_ids] == whole.choices[0].token_ids
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert chunks[-1].speculation == whole.speculation
    assert (chunks[-1].usage and chunks[-1].usage.completion_tokens) == (21 if include_usage else None)


def test_completions_take_text_or_ids_and_default_to_16_tokens(server):
    fields = {"model": "tiny", "temperature": 0, "extra_body": EXTRA}
    whole = server.openai.completions.create(prompt="the herd", **fields)
    chunks = server.openai.completions.create(prompt=tiny.tokenizer().encode("the herd"), stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert whole.usage.completion_tokens == 16


def test_the_end_of_sequence_stops_unless_it_is_ignored(server):
    fields = {"temperature": 50, "seed": 0, "max_tokens": 3000}
    stopped = chat(server, {"ignore_eos": False}, **fields).choices[0]
    assert (stopped.finish_reason, stopped.token_ids.index(tiny.EOS)) == ("stop", len(stopped.token_ids) - 1)
    assert "<|end|>" not in stopped.message.content
    ignored = chat(server, **fields | {"max_tokens": len(stopped.token_ids) + 5}).choices[0]
    assert ignored.token_ids[:-5] == stopped.token_ids


def test_one_seed_alone_and_under_load(server):
    def sample(seed):
        return tuple(chat(server, temperature=1, top_p=0.9, seed=seed, max_tokens=40).choices[0].token_ids)

    alone = list(map(sample, range(5)))
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(sample, range(5))) == alone
    assert len(set(alone)) == 5


def test_models_health_and_status(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [("tiny", 65536)]
    assert server.http.get("/health").status_code == 200
    workers = server.status()["workers"]
    assert [(worker["role"], worker["state"]) for worker in workers] == [("target", "ready"), ("draft", "ready")]
    assert all(worker["kernels"].startswith("cpu-") and worker["node"] for worker in workers)
    names = {process.pid: process.cmdline()[0] for process in server.family()}
    assert [names[pid][:5] for pid in {worker["pid"] for worker in workers}] == ["ray::", "ray::"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"temperature": "1"}, "temperature", "valid number"),
        ({"top_p": 7}, "top_p", "less than or equal to 1"),
        ({"temprature": 1}, "temprature", "nearest is temperature"),
        ({"max_tokens": 0}, "max_tokens", ""),
        ({"seed": 2**64}, "seed", ""),
        ({"messages": []}, "messages", ""),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "pirate", "content": "arr"}]}, "messages.0.role", "'user'"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages", "surrogate"),
        ({"stop_token_ids": [tiny.VOCAB]}, "stop_token_ids", "outside the vocabulary"),
        ({"speculation": {"draft_len": -1}}, "speculation.draft_len", ""),
        ({"speculation": {"draft_len": 9}}, "speculation.draft_len", "--max-draft-len is 8"),
        ({"speculation": {"draftlen": 1}}, "speculation.draftlen", "nearest is draft_len"),
        ({"max_completion_tokens": -1}, "max_completion_tokens", ""),
        ({"messages": ["a"] * 200_000}, "messages", ""),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content", "image_url"),
        ({"logit_bias": {str(tiny.VOCAB): 1}}, "logit_bias", "outside the vocabulary"),
        ({"logit_bias": {"a": 1}}, "logit_bias", ""),
        ({"n": 129}, "n", "128"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": [""]}, "stop", ""),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "above max_tokens"),
        ({"use_beam_search": True, "beam_width": 65}, "beam_width", "64"),
        ({"use_beam_search": True, "beam_width": [4, 2], "n": 3}, "n", "beam width"),
        ({"tool_choice": {"type": "function", "function": {"name": "none"}}}, "tool_choice", "not in tools"),
        ({"tool_choice": "required"}, "tool_choice", "not in tools"),
        ({"tool_choice": "always"}, "tool_choice", "required"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs", "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "cannot be set"),
        ({"reasoning_config": {"end": ""}}, "reasoning_config.end", ""),
        ({"modalities": ["audio"]}, "modalities", "not supported"),
    ],
)
def test_a_bad_field_is_named(server, fields, param, words):
    reply = server.http.post("/v1/chat/completions", content=json.dumps({"messages": MESSAGES} | fields))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(param)
    assert error["message"].startswith(param)
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 10**5,
        b'{"prompt": ""}',
        b'{"prompt": [-1]}',
        b'{"prompt": 1}',
        b'{"\\ud800": 1}',
    ],
    ids=lambda body: str(body[:20]),
)
def test_a_malformed_body_gets_400(server, body):
    assert server.http.post("/v1/completions", content=body).status_code == 400


def test_fields_that_ask_for_nothing_are_accepted(server):
    harmless = {"n": 1, "user": "u", "metadata": {"a": "b"}, "store": False, "frequency_penalty": 0.0, "stop": None}
    assert chat(server, {"top_k": 10**30}, **harmless).choices == chat(server).choices


@pytest.mark.parametrize("fields", [{"prompt": [5] * 65536}, {"prompt": "a", "max_tokens": 65536}])
def test_a_request_that_the_pool_can_never_hold_is_refused_at_once(server, fields):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 65536") as error:
        server.openai.completions.create(model="tiny", **fields)
    assert error.value.code == "context_length_exceeded"


def test_an_unknown_model_or_route_is_404(server):
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        server.openai.completions.create(model="other", prompt="a")
    assert "/v2" in server.http.get("/v2").json()["error"]["message"]


def post_and_hold(server, body):
    connection = socket.create_connection(server.url.removeprefix("http://").split(":"))
    payload = json.dumps(body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_clients_that_leave_free_everything(server, stream):
    with contextlib.ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(post_and_hold(server, ENDLESS | {"stream": stream}))
        wait_until(lambda: server.status()["running"] == 4)
        with post_and_hold(server, ENDLESS | {"stream": stream}), post_and_hold(server, ENDLESS):
            wait_until(lambda: server.status()["waiting"] == 2)
            refused = server.http.post("/v1/completions", json={"prompt": "a"})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        wait_until(lambda: server.status()["waiting"] == 0)
        assert server.status()["running"] == 4
    wait_until(lambda: server.status()["running"] == 0, seconds=10)
    server.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_prefill_ends_it(server, stream):
    prompt = random_tokens(60000, seed=int(stream))
    with post_and_hold(server, ENDLESS | {"prompt": prompt, "max_tokens": 9, "stream": stream}):
        wait_until(lambda: server.worker("draft")["kv_tokens_in_use"])
    server.wait_idle()
    again = server.openai.completions.create(model="tiny", prompt=prompt[:8000], max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens < 7984
