"""The Responses API: its state, its kinds of tool, and what Codex sends."""

import json
import random

import openai
import pytest

from outrider.api.http.responses import history
from outrider.api.http.responses.items import Item
from outrider.api.http.responses.store import ResponseStore, StoredResponse
from tests.support.scripted import CONTEXT, MODEL, WEATHER, call, events_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOOL = {"type": "function", "name": "weather", "parameters": WEATHER}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": [TOOL, TOOL | {"name": "rain"}]}
PATCH = {"type": "custom", "name": "patch"}

both_ways = pytest.mark.parametrize("stream", [False, True])


async def create(api, input="a", stream=False, **fields):
    if not stream:
        return await api.openai.responses.create(model=MODEL, input=input, **fields)
    events = [
        event async for event in await api.openai.responses.create(model=MODEL, input=input, stream=True, **fields)
    ]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    return events[-1].response


def user(content):
    return {"role": "user", "content": content}


def result(item, output):
    return {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}


@both_ways
async def test_three_ways_to_go_on_give_one_prompt(api, stream):
    api.says = f"Looking.\n{call('weather', city='Oslo')}"
    first = await create(api, "where?", stream, tools=[TOOL], instructions="once only")
    answer, api.says = result(first.output[1], "19"), "Mild."
    second = await create(api, [answer], stream, tools=[TOOL], previous_response_id=first.id)
    await create(api, "and?", stream, tools=[TOOL], previous_response_id=second.id)
    prompt = api.prompt
    assert second.previous_response_id == first.id
    assert [part in prompt for part in ("where?", "Oslo", "19", "Mild.", "once only")] == [True] * 4 + [False]

    for sent in (
        lambda item: item,
        lambda item: {"type": "item_reference", "id": item.id},
        lambda item: {"id": item.id},
    ):
        items = [user("where?"), *map(sent, first.output), answer, *map(sent, second.output), user("and?")]
        await create(api, items, stream, tools=[TOOL])
        assert api.prompt == prompt


@both_ways
async def test_a_response_is_retrieved_listed_and_deleted(api, stream):
    responses = api.openai.responses
    first = await create(api, [user(str(number)) for number in range(3)], stream, metadata={"k": "v"})
    second = await create(api, "3", stream, previous_response_id=first.id)
    assert (await responses.retrieve(first.id), first.metadata, first.store) == (first, {"k": "v"}, True)
    listed = [item.content[0].text async for item in responses.input_items.list(second.id, limit=2, order="asc")]
    assert listed == ["0", "1", "2", "fine", "3"]
    count = await responses.input_tokens.count(model=MODEL, input="3", previous_response_id=first.id)
    assert count.input_tokens == second.usage.input_tokens

    await responses.delete(first.id)
    for attempt in (
        responses.retrieve(first.id),
        responses.delete(first.id),
        create(api, [{"id": first.output[0].id}]),
    ):
        with pytest.raises(openai.NotFoundError, match="was not found"):
            await attempt
    await create(api, previous_response_id=second.id)
    assert "user\n0" in api.prompt


async def assert_hidden(api, response, **fields):
    with pytest.raises(openai.BadRequestError) as error:
        await create(api, previous_response_id=response.id, extra_body=fields)
    assert (error.value.code, error.value.param) == ("previous_response_not_found", "previous_response_id")
    with pytest.raises(openai.NotFoundError):
        await create(api, [{"id": response.output[0].id}], extra_body=fields)
    for method, path in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
        assert (await api.http.request(method, f"/v1/responses/{response.id}{path}", params=fields)).status_code == 404


@both_ways
async def test_store_false_keeps_nothing(api, stream):
    await assert_hidden(api, await create(api, stream=stream, store=False))


async def test_salts_and_keys_keep_callers_apart(api):
    response = await create(api, extra_body={"cache_salt": "mine"})
    await assert_hidden(api, response)
    await assert_hidden(api, response, cache_salt="theirs")
    assert await api.openai.responses.retrieve(response.id, extra_query={"cache_salt": "mine"}) == response
    assert await create(api, previous_response_id=response.id, extra_body={"cache_salt": "mine"})

    store = ResponseStore()
    mine, respelled, theirs = (
        history.ResponseHistory.of(store, key, None) for key in ("Bearer a", "bearer  a", "Bearer b")
    )
    assert mine.owner == respelled.owner != theirs.owner


async def test_references_cannot_multiply_a_small_body(api, monkeypatch):
    api.says = "z" * 300
    [item] = (await create(api)).output
    monkeypatch.setattr(history, "MAX_REQUEST_BYTES", 1000)
    with pytest.raises(openai.BadRequestError, match="with what it refers to") as error:
        await create(api, [{"id": item.id}] * 4)
    assert error.value.code == "request_too_large"


async def test_the_store_keeps_to_its_bounds_and_forgets_the_least_recently_used():
    rng, store, recent, ever_full = random.Random(0), ResponseStore(max_responses=6, max_bytes=20_000), [], set()
    for number in map(str, range(2000)):
        if recent and rng.random() < 0.5:
            used = recent.pop(rng.randrange(len(recent)))
            action = rng.choice([store.get, store.output_item, store.delete])
            assert action(b"", used)
            recent += [] if action == store.delete else [used]
            continue
        items = [Item("message", "", "x" * rng.choice([1, 2, 5000, 6000])) for _ in range(rng.randrange(3))]
        store.put(b"", number, StoredResponse("{}", items, [Item("message", number, "x" * rng.choice([1, 3000]))]))
        kept = [each for each in [*recent, number] if store.get(b"", each)]
        assert kept == [*recent, number][-len(kept) :]
        assert (len(kept) <= 6, store.bytes <= 20_000) == (True, True)
        ever_full |= {len(kept) == 6} if len(kept) <= len(recent) else set()
        recent = kept
    assert ever_full == {False, True}  # each bound was the cause at some time
    assert all(store.delete(b"", each) for each in recent)
    assert (store.bytes, store._shared, store._outputs) == (0, {}, {})


async def test_a_conversation_is_kept_once_however_many_turns_hold_it():
    store = ResponseStore()
    for turn in range(100):
        store.put(
            b"", str(turn), StoredResponse("{}", [Item("message", "", f"{each:10000}") for each in range(turn)], [])
        )
    assert 10**6 < store.bytes < 1.3 * 10**6


@both_ways
async def test_what_codex_sends(api, stream):
    api.says = call("sky__rain", city="Oslo")
    fields = {
        "instructions": "an agent",
        "tools": [TOOL | {"strict": False}, NAMESPACE, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    items = [{"type": "message", "id": "m", "role": "developer", "content": [{"type": "input_text", "text": "rules"}]}]
    response = await create(api, [*items, user("go")], stream, **fields)
    [made], [warning] = response.output, response.warnings
    assert (made.namespace, made.name, json.loads(made.arguments)) == ("sky", "rain", {"city": "Oslo"})
    assert [api.prompt.count(part) for part in ("an agent", "rules", "Of the sky.", "web_search")] == [1, 1, 1, 0]
    assert "web_search" in warning

    foreign = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "?"}
    await create(api, [*items, user("go"), foreign, made, result(made, "wet")], stream, **fields)
    assert api.says in api.prompt


@both_ways
async def test_a_custom_tool_takes_free_text(api, stream):
    patch = '*** Begin\n+ "é" \\'
    api.says = call("patch", input=patch)
    lark = PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"}}
    response = await create(api, "a", stream, tools=[lark], tool_choice=PATCH)
    [made] = response.output
    assert (made.type, made.name, made.input) == ("custom_tool_call", "patch", patch)
    assert ("start: HUNK" in api.prompt, "not enforced" in response.warnings[0]) == (True, True)
    await create(api, [result(made, "applied")], stream, tools=[PATCH], previous_response_id=response.id)
    assert api.says in api.prompt

    for fewer in [] if stream else range(15, 22):  # which cut it inside escapes too
        [cut] = (await create(api, tools=[PATCH], max_output_tokens=response.usage.output_tokens - fewer)).output
        assert (cut.status, len(cut.input) > 9, patch.startswith(cut.input.rstrip("�"))) == ("incomplete", True, True)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "function", "name": "rain"}, ("sky", "rain")),
        ({"type": "function", "name": "weather"}, (None, "weather")),
        ({"type": "function", "name": "weather", "namespace": "sky"}, ("sky", "weather")),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "rain"}, {"type": "mcp"}],
            },
            ("sky", "rain"),
        ),
    ],
)
async def test_tool_choice_finds_a_tool_in_a_namespace(api, choice, expected):
    api.says = call("other", city="Oslo")
    added = {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]}
    made = (await create(api, [added, user("a")], tools=[TOOL], tool_choice=choice, max_output_tokens=90)).output[0]
    assert (made.namespace, made.name) == expected


async def test_truncation_drops_the_oldest_turns(api):
    items = [{"role": "developer", "content": "rules"}]
    for turn in range(12):
        items += [user(f"question {turn}:"), {"role": "assistant", "content": "z" * 200}]
    items.append(user("the task"))
    with pytest.raises(openai.BadRequestError, match="input: the maximum context"):
        await create(api, items)
    response = await create(api, items, truncation="auto", max_output_tokens=500)
    assert CONTEXT - 500 - 250 < response.usage.input_tokens <= CONTEXT - 500
    assert api.prompt.startswith("<|start|>system\nrules<|end|>\n<|start|>user\nquestion")
    assert response.warnings == [
        f"truncation: {24 - 2 * api.prompt.count('question')} of the oldest messages were dropped to fit the context"
    ]

    for step in map(str, range(12)):
        items.append({"type": "function_call", "call_id": step, "name": "f", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": step, "output": "z" * 200})
    await create(api, items, truncation="auto")
    assert ("question" in api.prompt, "the task" in api.prompt) == (False, True)
    assert 0 < api.prompt.count("<tool_call>") == api.prompt.count("<tool_response>") < 12
    assert "warnings" not in (await create(api, truncation="auto")).model_extra
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        await create(api, "z" * CONTEXT, truncation="auto")


async def test_a_stream_that_fails_ends_with_response_failed(api):
    body = {"input": "a", "stream": True, "structured_outputs": {"choice": ["xyz"]}, "bad_words": ["z"]}
    name, last = events_of(await api.http.post("/v1/responses", json=body))[-1]
    assert (name, "no token to choose" in last["response"]["error"]["message"]) == ("response.failed", True)
    assert api.guard.refusals["no_token_allowed", ""] == 1


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"input": None}, "input: is required"),
        ({"messages": []}, "messages: is not a known field; use input"),
        ({"input": [user("a"), {"type": "function_call", "name": "f"}]}, "input.1.call_id: Field required"),
        ({"input": [user([{"type": "input_image"}])]}, "input.0.content: parts of type 'input_image'"),
        ({"input": [{"type": "web_search_call"}]}, "input.0: items of type 'web_search_call' are not supported"),
        ({"input": [{"role": "assistant"}, {"role": "user"}]}, "input.1.content: is required"),
        ({"tools": [NAMESPACE] * 129}, "tools: with those in namespaces"),
        ({"input": [{"type": {}}]}, "input.0.type"),
        ({"tools": [{"type": "mcp"}, TOOL | {"name": "a b"}]}, "tools.1.name"),
        ({"tools": [{"type": "functoin"}]}, "tools.0.type: is not a known type of tool; the nearest is function"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.function: is not a known field; use"),
        ({"tools": [NAMESPACE | {"tools": [NAMESPACE]}]}, "tools.0.tools.0"),
        ({"tools": [NAMESPACE, TOOL | {"name": "sky__rain"}]}, "tools: two have the same name, sky__rain"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice: is not supported"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": []}}, "tool_choice: asks for a tool"),
        ({"tool_choice": {"type": "allowed_tools", "tools": 1}}, "tool_choice: its tools must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"max_output_tokens": CONTEXT}, "max_output_tokens: the maximum context"),
    ],
)
async def test_a_bad_field_is_named(api, fields, start):
    reply = await api.http.post("/v1/responses", json={"input": "a"} | fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(start)


async def test_text_after_a_call_does_not_part_it_from_its_result(api):
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    api.says = f"Before.{call('weather', city='Oslo')}After."
    first = await api.openai.responses.create(model=MODEL, input="?", tools=tools, temperature=0)
    assert [item.type for item in first.output] == ["message", "function_call", "message"]
    await api.openai.responses.create(
        model=MODEL, input=[result(first.output[1], "Rain")], previous_response_id=first.id, max_output_tokens=1
    )
    assert api.prompt.index("Before.\nAfter.") < api.prompt.index("Oslo") < api.prompt.index("Rain")


@pytest.mark.parametrize("reference", [{"name": "a"}, {"type": "functions", "name": "a"}])
async def test_an_allowed_tool_with_a_wrong_type_is_not_taken_for_a_built_in_one(api, reference):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [reference]}
    fields = {"input": "?", "tools": [{"type": "function", "name": "a"}], "tool_choice": choice}
    assert (await api.http.post("/v1/responses", json=fields)).json()["error"]["param"] == "tool_choice"
