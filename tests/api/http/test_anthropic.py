"""Anthropic's Messages API, through the `anthropic` package."""

import asyncio
import json

import anthropic
import pytest
from pydantic import BaseModel

from outrider.api.generation import Generation
from outrider.api.http import event_stream
from outrider.api.http.anthropic.request import MessagesBody
from tests.support.local import intercept, until
from tests.support.prompts import real
from tests.support.scripted import CONTEXT, KEY, MODEL, WEATHER, call, events_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

ASK = [{"role": "user", "content": "the herd"}]
BASE = {"model": MODEL, "max_tokens": 500, "messages": ASK}
TOOLS = [{"name": "weather", "description": "Tells it.", "input_schema": WEATHER}, {"name": "time", "input_schema": {}}]
MARKERS = {"reasoning_config": {}}  # the tiny model has none of its own
CACHED = {"cache_control": {"type": "ephemeral"}}

both_ways = pytest.mark.parametrize("stream", [False, True])


async def create(api, stream=False, **fields):
    if not stream:
        return await api.anthropic.messages.create(**BASE | fields)
    async with api.anthropic.messages.stream(**BASE | fields) as events:
        return await events.get_final_message()


async def post(api, **fields):
    return await api.http.post("/v1/messages?beta=true", json=BASE | fields)


def text(content):
    return {"type": "text", "text": content}


@both_ways
async def test_a_message_is_the_chat_completion(api, stream):
    api.says = "rides é 🐎 ahead"
    messages = [{"role": "system", "content": "be brief\nand kind, whatever the road"}, *ASK]
    chat = await api.openai.chat.completions.create(model=MODEL, messages=messages)
    prompt, system = api.prompt, [text("be brief") | CACHED, text("and kind, whatever the road")]
    message = await create(api, stream, system=system, metadata={"user_id": "u"})
    assert (api.prompt, [block.text for block in message.content]) == (prompt, [api.says])
    assert (message.role, message.stop_reason, message.stop_sequence) == ("assistant", "end_turn", None)
    usage, count = message.usage, await api.anthropic.messages.count_tokens(model=MODEL, messages=ASK, system=system)
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens == count.input_tokens
    assert (usage.cache_read_input_tokens > 0, usage.output_tokens) == (True, chat.usage.completion_tokens)
    assert "warnings" not in message.model_extra


@both_ways
async def test_a_tool_loop(api, stream):
    api.says = f"Looking.\n{call('weather', city='Tromsø')}\n{call('time')}"
    message = await create(api, stream, tools=TOOLS)
    said, weather, time = message.content
    assert (message.stop_reason, said.text) == ("tool_use", "Looking.")
    assert (weather.name, weather.input, time.name, time.input) == ("weather", {"city": "Tromsø"}, "time", {})

    results = [
        {"type": "tool_result", "tool_use_id": weather.id, "content": [text("19 degrees")]},
        {"type": "tool_result", "tool_use_id": time.id, "content": "no clock", "is_error": True} | CACHED,
    ]
    history = [
        *ASK,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [*results, text("so?")]},
    ]
    written, api.says = api.says, "Mild."
    assert (await create(api, stream, tools=TOOLS, messages=history)).stop_reason == "end_turn"
    places = [api.prompt.index(part) for part in ("Tells it.", written, "19 degrees", "Error: no clock", "so?")]
    assert places == sorted(places)


async def test_the_tool_runner_goes_on_though_its_thread_is_not_kept(api):
    @anthropic.beta_async_tool
    async def count(after: int) -> str:
        return f"reached {after + 1}"

    api.says = lambda prompt: "Done." if "reached 2" in prompt else call("count", after=prompt.count("reached"))
    message = await api.anthropic.beta.messages.tool_runner(**BASE, tools=[count], max_iterations=4).until_done()
    assert (message.content[0].text, "the herd" in api.prompt, "reached 1" in api.prompt) == ("Done.", True, True)


async def test_tool_choice(api):
    async def blocks(**choice):
        return [getattr(b, "name", b.type) for b in (await create(api, tools=TOOLS, tool_choice=choice)).content]

    api.says = f"{call('time')}\n{call('time')}"
    assert await blocks(type="any") == ["time", "time"]
    assert await blocks(type="any", disable_parallel_tool_use=True) == ["time"]
    assert await blocks(type="none") == ["text"]
    api.says = call("time").replace("time", "weather")
    assert await blocks(type="tool", name="time") == ["time"]


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_thinking_comes_first_and_goes_back(api, stream, display, monkeypatch):
    api.says = "<think>sø hm</think>\n\nyes"
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": display}
    message = await create(api, stream, thinking=thinking, extra_body=MARKERS)
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("sø hm" if display == "summarized" else "", "yes")
    assert (bool(thought.signature), api.requests[-1].settings.reasoning.budget) == (True, 1024)

    template, chats = api.local.engine.model.template, []
    monkeypatch.setattr(template, "render", lambda chat, real=template.render: chats.append(chat) or real(chat))
    await create(api, messages=[*ASK, {"role": "assistant", "content": message.content}, *ASK])
    assert (chats[0].messages[1].reasoning, chats[0].messages[1].content) == ("sø hm", "yes")


async def test_thinking_is_off_unless_it_is_asked_for(api):
    api.says = "<think>hm</think>\n\nyes"
    assert {block.type for block in (await create(api, extra_body=MARKERS)).content} == {"text"}
    await create(api, thinking={"type": "adaptive"}, output_config={"effort": "low"}, extra_body=MARKERS)
    assert api.requests[-1].settings.reasoning.budget == 1024


@both_ways
async def test_why_a_message_stops(api, stream):
    api.says = "one two three"
    stopped = await create(api, stream, stop_sequences=["x", " two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " two")
    assert (await create(api, stream, max_tokens=2)).stop_reason == "max_tokens"
    warmed = await create(api, stream, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)

    api.says = call("weather", city="x" * 200)
    cut = await create(api, stream, tools=TOOLS, max_tokens=120)
    assert (cut.stop_reason, cut.content[-1].type, cut.content[-1].input) == ("max_tokens", "tool_use", {})


async def test_max_tokens_is_clamped_to_the_context(api):
    api.says = "z" * 100
    message = await create(api, max_tokens=128_000, messages=[{"role": "user", "content": "z" * (CONTEXT - 40)}])
    usage = message.usage
    assert (message.stop_reason, usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens) == (
        "max_tokens",
        CONTEXT,
    )
    too_long = [{"role": "user", "content": "z" * CONTEXT}]
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: .* {CONTEXT} tokens"):
        await create(api, messages=too_long)
    assert (await api.anthropic.messages.count_tokens(model=MODEL, messages=too_long)).input_tokens > CONTEXT


async def test_a_last_message_of_the_assistant_is_continued(api):
    await create(api, messages=[*ASK, *ASK, {"role": "assistant", "content": "It is"}])
    assert api.prompt == "<|start|>user\nthe herd\nthe herd<|end|>\n<|start|>assistant\nIt is"
    await create(api, messages=[*ASK, {"role": "assistant", "content": []}])
    assert api.prompt == "<|start|>user\nthe herd<|end|>\n<|start|>assistant\n"


async def test_a_format_is_enforced(api):
    class Verdict(BaseModel):
        guilty: bool

    api.says = "no JSON at all"
    message = await api.anthropic.messages.parse(**BASE, output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict)


async def test_what_claude_code_sends(api):
    def system(content, **fields):
        return {"role": "system", "content": content, **fields}

    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "found"}]}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[1] | {"name": "added"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "time"}},
    ]
    reply = await post(
        api,
        max_tokens=32000,
        system=[text("x-anthropic-billing-header: cc_version=1;"), text("an agent") | CACHED],
        messages=[
            *ASK,
            system("a passing note", clear_at="next_user_message"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
            {"role": "user", "content": [found]},
            system([text("the environment") | CACHED, *changes]),
        ],
        tools=[*TOOLS, *(TOOLS[1] | {"name": name, "defer_loading": True} for name in ("found", "unfound"))],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        metadata={"user_id": "{}"},
    )
    anthropic.types.Message.model_validate(reply.json())
    assert "warnings" not in reply.json()
    assert all(part in api.prompt for part in ("an agent", "the environment", '"found"', '"added"'))
    assert not any(part in api.prompt for part in ("billing", "a passing note", '"unfound"', '"time"'))


@both_ways
async def test_built_in_tools_are_left_out_with_a_warning(api, stream):
    message = await create(api, stream, tools=[TOOLS[0], {"type": "web_search_20250305", "name": "web_search"}])
    [warning] = message.warnings
    assert ("web_search_20250305" in warning, "web_search" in api.prompt, "weather" in api.prompt) == (
        True,
        False,
        True,
    )


async def test_events_are_named_and_in_order(api):
    api.says = f"Hm.\n{call('weather', city='Oslo')}"
    events = events_of(await post(api, stream=True, tools=TOOLS))
    assert all(name == event["type"] for name, event in events)
    steps = [(name.removeprefix("content_block_"), event.get("index")) for name, event in events]
    blocks = [(step, index) for index in (0, 1) for step in ("start", "delta", "stop")]
    assert list(dict.fromkeys(steps)) == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0][1]["message"]["usage"]["input_tokens"] == len(api.requests[-1].prompt)


async def test_a_silent_stream_is_pinged_and_a_client_that_leaves_ends_it(api, monkeypatch):
    monkeypatch.setattr(event_stream, "_PING_SECONDS", 0.01)
    loop, host, pinged = asyncio.get_running_loop(), api.local.hosts["target"], asyncio.Event()
    cancelled, cancel = [], Generation.cancel
    monkeypatch.setattr(Generation, "cancel", lambda generation: cancelled.append(cancel(generation)))
    monkeypatch.setattr(host.worker, "verify", host.worker.verify)  # so that it is put back
    intercept(host, "verify", lambda *_: asyncio.run_coroutine_threadsafe(pinged.wait(), loop).result(60) and None)
    try:
        async with api.http.stream("POST", "/v1/messages", json=BASE | {"stream": True}) as reply:
            async for line in reply.aiter_lines():
                if line == "event: ping":
                    break
        assert line == "event: ping"
        await until(lambda: cancelled)
    finally:
        pinged.set()
    await api.local.assert_idle()


async def test_an_error_in_mid_stream_is_an_event(api):
    dead_end = {"structured_outputs": {"choice": ["xyz"]}, "bad_words": ["z"]}
    with pytest.raises(anthropic.APIStatusError, match="no token to choose"):
        await create(api, True, extra_body=dead_end)
    name, last = events_of(await post(api, stream=True, **dead_end))[-1]
    assert (name, last["error"]["type"]) == ("error", "invalid_request_error")


async def test_keys(api):
    async def status(path, **headers):
        request = api.http.build_request("POST", path, json=BASE)
        del request.headers["authorization"]
        request.headers.update({name.replace("_", "-"): value for name, value in headers.items()})
        return (await api.http.send(request)).status_code

    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert await status(path, x_api_key=KEY) == 200
        assert await status(path, x_api_key="other", authorization=f"Bearer {KEY}") == 200
        assert [await status(path), await status(path, x_api_key="")] == [401, 401]
    assert await status("/v1/chat/completions", x_api_key=KEY, anthropic_version="1") == 401
    with pytest.raises(anthropic.AuthenticationError, match=r"wrong: send it as .*x-api-key") as error:
        await api.anthropic.with_options(api_key="other").messages.create(**BASE)
    assert error.value.body["error"]["type"] == "authentication_error"
    assert error.value.request_id == error.value.body["request_id"]


async def test_models_and_what_is_not_found(api):
    [model] = (await api.anthropic.models.list()).data
    assert (model.id, model.type, model.max_input_tokens) == (MODEL, "model", CONTEXT)
    for attempt in (
        create(api, model="claude"),
        api.anthropic.models.retrieve("claude"),
        api.anthropic.messages.batches.list(),
    ):
        with pytest.raises(anthropic.NotFoundError) as error:
            await attempt
        assert error.value.body["error"]["type"] == "not_found_error"


def nested_results(depth):
    return {"type": "tool_result", "tool_use_id": "1", "content": [nested_results(depth - 1)]} if depth else text("a")


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"temprature": 1}, "temprature: is not a known field; the nearest is temperature"),
        ({"n": 2}, "n: is not supported"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content: is required"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages"),
        (user({"type": "image"}), "messages.0.content.0: blocks of type 'image' are not supported"),
        (user({"type": []}), "messages.0.content.0.type"),
        (user("a"), "messages.0.content.0: must be an object"),
        (user({"type": "text", "txet": "a"}), "messages.0.content.0.txet"),
        (user({"type": "document", "source": {"type": "base64"}}), "messages.0.content.0.source"),
        (user({"type": "tool_use", "id": "1", "name": "f", "input": {}}), "messages.0.content.0: belongs"),
        (
            user({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}),
            "messages.0.content.0.content.0",
        ),
        (user(text("\ud800")), "messages: has a lone surrogate"),
        (user(nested_results(300)), "messages.0.content.0.content.0: a result may hold only"),
        ({"system": [{"type": "thinking"}]}, "system: may hold only"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema"),
        ({"tools": [{"name": "f", "parameters": {}}]}, "tools.0.parameters: is not a known field; use input_schema"),
        ({"tools": TOOLS * 2}, "tools: two have the same name, weather"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice: asks for a tool"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop_sequences": [""]}, "stop_sequences.0"),
    ],
)
async def test_a_bad_field_is_named(api, fields, start):
    reply = await api.http.post("/v1/messages", content=json.dumps(BASE | fields))
    body = anthropic.types.ErrorResponse.model_validate(reply.json())
    assert (reply.status_code, body.error.type) == (400, "invalid_request_error")
    assert body.error.message.startswith(start)


async def test_thinking_is_switched_on_by_either_name_that_templates_read():
    fields = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 1, "thinking": {"type": "adaptive"}}
    assert real("deepseekv3_v5").template.render(MessagesBody.parse(fields).as_chat()).turn.endswith("<think>")
