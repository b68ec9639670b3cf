"""The decoding features as clients reach them."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

import outrider
from tests.support import tiny
from tests.support.chats import CITY, ENDLESS, MESSAGES, TOOLS
from tests.support.server import wait_until

BASE = {"model": "tiny", "temperature": 0}
THINKING = {"thinking_token_budget": 4, "reasoning_config": {"start": "assistant\n"}}  # so every turn opens it


class Verdict(BaseModel):
    guilty: bool
    plea: Literal["yes", "no"]


def test_parse_streamed_or_not_after_reasoning(server):
    fields = {"messages": MESSAGES, "response_format": Verdict, "extra_body": THINKING, **BASE}
    whole = server.openai.chat.completions.parse(**fields)
    with server.openai.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices[0].message
    message = whole.choices[0].message
    assert isinstance(message.parsed, Verdict)
    assert (streamed.parsed, streamed.reasoning) == (message.parsed, message.reasoning)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    assert server.openai.chat.completions.create(messages=[*MESSAGES, message, *MESSAGES], max_tokens=1, **BASE)


def test_a_tool_call_round_trip(server):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}, **BASE}
    [choice] = server.openai.chat.completions.create(messages=MESSAGES, **fields).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    with server.openai.chat.completions.stream(
        messages=MESSAGES,
        **fields
        | {
            "tools": [
                TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}},
                {"type": "function", "function": {"name": "time", "strict": True}},
            ]
        },
    ) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.tool_calls[0].function.arguments == call.function.arguments

    for message in (choice.message, streamed):
        messages = [*MESSAGES, message, {"role": "tool", "tool_call_id": call.id, "content": "19"}]
        reply = server.openai.chat.completions.create(messages=messages, tools=TOOLS, max_completion_tokens=3, **BASE)
        assert reply.usage.completion_tokens == 3


def test_responses_text_streamed_or_not(server):
    fields = {"input": "the herd", "instructions": "ride", "max_output_tokens": 30, "extra_body": THINKING, **BASE}
    whole = server.openai.responses.create(**fields)
    messages = [{"role": "system", "content": "ride"}, {"role": "user", "content": "the herd"}]
    chat = server.openai.chat.completions.create(messages=messages, max_tokens=30, extra_body=THINKING, **BASE)
    assert [item.type for item in whole.output] == ["reasoning", "message"]
    assert whole.output[0].content[0].text == chat.choices[0].message.reasoning
    assert (whole.output_text, whole.usage.input_tokens) == (chat.choices[0].message.content, chat.usage.prompt_tokens)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    with server.openai.responses.stream(**fields) as stream:
        events = list(stream)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    openai.types.responses.Response.model_validate(
        server.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 3}).json()
    )


def test_responses_with_a_format_and_with_tools(server):
    assert isinstance(server.openai.responses.parse(input="?", text_format=Verdict, **BASE).output_parsed, Verdict)
    fields = {"tools": [{"type": "function", "name": "weather", "parameters": CITY}], **BASE}
    with server.openai.responses.stream(
        input=MESSAGES, tool_choice={"type": "function", "name": "weather"}, **fields
    ) as stream:
        [call] = stream.get_final_response().output
    assert (call.type, call.name, list(json.loads(call.arguments))) == ("function_call", "weather", ["city"])
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "19"}
    assert (
        server.openai.responses.create(
            input=[*MESSAGES, call, result], max_output_tokens=2, **fields
        ).usage.output_tokens
        == 2
    )
    for refused in [{"previous_response_id": "resp_1"}, {"tools": [{"type": "functoin"}]}, {"input": []}]:
        with pytest.raises(openai.BadRequestError, match=next(iter(refused))):
            server.openai.responses.create(**{"input": "a", **BASE, **refused})


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_choices_with_echo_and_logprobs(server, stream):
    prompts = ["the herd", tiny.tokenizer().encode("a road")]
    fields = {"n": 2, "echo": True, "logprobs": 1, "max_tokens": 5, "seed": 1, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(
        model="tiny", prompt=prompts, stream=stream, stream_options={"include_usage": True}, **fields
    )
    parts = list(reply) if stream else [reply]
    lengths = [len(tiny.tokenizer().encode("the herd")), len(prompts[1])]
    assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (sum(lengths), 20)
    for index, text in enumerate(["the herd", "the herd", "a road", "a road"]):
        choices = [choice for part in parts for choice in part.choices if choice.index == index]
        logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
        assert choices[0].text.startswith(text)
        assert (len(logprobs), logprobs[0]) == (lengths[index // 2] + 5, None)
        assert choices[0].logprobs.text_offset[lengths[index // 2]] == len(text)
        assert choices[-1].cumulative_logprob == pytest.approx(sum(logprobs[-5:]))


def test_grpc_takes_every_feature_as_http_does(server):
    requests = [
        {
            "logit_bias": {"5": 3},
            "bad_words": ["the"],
            "stop": "e",
            "min_p": 0.1,
            "frequency_penalty": 1,
            "min_tokens": 9,
        },
        {"use_beam_search": True, "beam_width": 3, "n": 2, "early_stopping": True, "length_penalty": 0.5},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "v", "schema": CITY}}, **THINKING},
        {"structured_outputs": {"json": CITY}, "seed": 2**64 - 1, "n": 2},
        {"structured_outputs": {"grammar": 'root ::= "a" [0-9]+ "b"'}, "chat_template_kwargs": {"unused": 1}},
        {
            "structured_outputs": {
                "structural_tag": {"structures": [{"begin": "<f>", "schema": CITY, "end": "."}], "triggers": ["<f"]}
            }
        },
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "time"}}, "max_tokens": 200},
        {"messages": [*MESSAGES, {"role": "assistant", "content": "the"}], "continue_final_message": True},
    ]
    with outrider.Client(server.grpc) as client:
        for request in requests:
            fields = {"messages": MESSAGES, "max_tokens": 30, "seed": 1, "logprobs": True} | request
            reply = server.http.post("/v1/chat/completions", json=fields).json()
            for ours, theirs in zip(client.generate(**fields).choices, reply["choices"], strict=True):
                message = theirs["message"]
                assert (ours.text, ours.reasoning) == (message["content"] or "", message["reasoning"] or "")
                assert (ours.finish_reason, ours.stop_reason) == (theirs["finish_reason"], theirs["stop_reason"])
                assert [c.arguments for c in ours.tool_calls] == [
                    c["function"]["arguments"] for c in message.get("tool_calls", [])
                ]
                of_content = [entry["logprob"] for entry in theirs["logprobs"]["content"]]
                of_all = iter(entry.logprob for entry in ours.logprobs)
                assert bool(of_content) == bool(ours.text)
                assert all(logprob in of_all for logprob in of_content)  # in the same order


def test_tokenize_and_detokenize(server):
    tokens = server.http.post("/tokenize", json={"prompt": "the herd é"}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "the herd é"}
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    chat = server.http.post("/tokenize", json={"messages": MESSAGES}).json()
    with outrider.Client(server.grpc) as client:
        assert client.tokenize(messages=MESSAGES) == chat["tokens"]
        assert client.detokenize(client.tokenize("the herd é")) == "the herd é"
        assert client.generate(messages=MESSAGES, max_tokens=1).usage.prompt_tokens == chat["count"]


def test_bad_grammars_beside_a_live_stream(server):
    def send(**outputs):
        return server.http.post("/v1/completions", json={"prompt": "a", "structured_outputs": outputs})

    deep = nested = {"type": "integer"}
    for level in range(200):
        deep = {"type": "array", "items": deep, "maxItems": 50}
        nested = deep if level == 2 else nested
    refusals = {
        "parenthesis": {"regex": "(a"},
        "null characters": {"regex": "\0a"},
        "EBNF": {"grammar": "root ::="},
        "allows no text": {"grammar": 'root ::= root "a"'},
        "uniqueItems": {"json": {"type": "array", "uniqueItems": True}},
        "too deep": {"json": deep},
        "too large": {"choice": ["x" * 1000] * 2000},
        "needs a format": {"structural_tag": {}},
    }
    with outrider.Client(server.grpc) as client:
        stream = client.stream(**ENDLESS | {"seed": 1})
        tokens = next(stream).token_ids
        for cause, outputs in refusals.items():
            reply = send(**outputs)
            assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text
        assert send(json=nested).json()["choices"][0]["text"].startswith("[")
        while len(tokens) < 300:
            tokens += next(stream).token_ids
        stream.close()
        assert client.generate(**ENDLESS | {"seed": 1, "max_tokens": 300}).token_ids == tokens[:300]
    wait_until(lambda: not server.status()["running"])


def test_a_dead_end_in_mid_stream_is_an_error_event(server):
    extra = {"structured_outputs": {"choice": ["xyz"]}, "bad_words": ["z"]}
    with pytest.raises(openai.APIError, match="no token to choose") as error:
        list(server.openai.chat.completions.create(messages=MESSAGES, stream=True, extra_body=extra, **BASE))
    assert error.value.code == "no_token_allowed"


def test_a_body_above_the_limit_gets_413(server):
    assert server.http.post("/v1/completions", content=b" " * (17 << 20)).status_code == 413
