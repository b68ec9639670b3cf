"""What clients send beyond the plainest request, and what they are told about it."""

import logging
import re
import typing
from collections import abc

import pytest
import typing_extensions
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

import outrider
from outrider.api.engine import EngineSlot
from outrider.api.grpc_service import serving_grpc
from outrider.api.guard import Guard
from tests.support.local import until
from tests.support.scripted import MODEL, WEATHER, call, events_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

ASK = [{"role": "user", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WEATHER}} for name in ("a", "b")]
BODIES = {
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 1},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": ASK, "max_tokens": 1},
}


async def chat(api, **fields):
    return await api.http.post("/v1/chat/completions", json={"messages": ASK} | fields)


def examples(annotation, seen):
    """Values of one of a package's parameter types. Every field, member of a union and literal is in at least one.

    A class that is in `seen` has had its turn, and gives only its required fields.
    """
    origin, arguments = typing_extensions.get_origin(annotation), typing_extensions.get_args(annotation)
    if typing_extensions.is_typeddict(annotation):
        hints = typing_extensions.get_type_hints(annotation, include_extras=True)
        required = {name for name, hint in hints.items() if typing_extensions.get_origin(hint) is typing.Required}
        is_new = annotation not in seen
        seen.add(annotation)
        choices = {name: examples(hint, seen) for name, hint in hints.items() if is_new or name in required}
        least = {name: choices[name][0] for name in required}
        others = (least | {name: value} for name, values in choices.items() for value in values if is_new)
        return [least, *(other for other in others if other != least)]
    if origin is typing.Literal:
        return list(arguments)
    if origin in (typing.Required, typing.Annotated):
        return examples(arguments[0], seen)
    if origin is typing.Union:
        return [value for argument in arguments for value in examples(argument, seen)]
    if origin is dict:
        return [{"1": 1} if arguments[1] is int else {}]
    if origin in (list, abc.Iterable, abc.Sequence):
        return [[value] for value in examples(arguments[0], seen)]
    return {str: ["a"], int: [1], float: [0.5], bool: [False, True], object: [{}]}.get(annotation, [])


# Sent alone, some values lack what they refer to. That is a reason too.
REASONS = re.compile(
    r"not supported: \w|not in tools|allows no tool|was not found|needs logprobs|belongs in a message with the role"
    r"|are supported: |may hold only|json_schema\.schema: Field required|messages: List should have at least 1"
    r"|^input: List should have at least 1|tool_choice\.allowed_tools\.tools\.0\.function: Field required"
)


@pytest.mark.parametrize(
    ("route", "parameters"),
    [
        ("/v1/chat/completions", chat_create_params.CompletionCreateParamsStreaming),
        ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
        ("/v1/responses", ResponseCreateParamsStreaming),
        ("/v1/messages", MessageCreateParamsStreaming),
    ],
    ids=list(BODIES),
)
async def test_all_that_the_packages_can_send_is_served_or_refused_for_a_reason(api, route, parameters):
    not_in_the_body = {"model", "betas", "user_profile_id", "workspace_id"}
    served, unexplained, settled = 0, {}, set()
    for name, hint in typing_extensions.get_type_hints(parameters).items():
        for value in [] if name in not_in_the_body else examples(hint, set()):
            first = value[0] if isinstance(value, list) else None
            kind = first.get("type") if isinstance(first, dict) else None
            if kind in settled:  # as a whole, so that its hundreds of options need not be sent
                continue
            reply = await api.http.post(route, json=BODIES[route] | {name: value})
            if reply.status_code == 200:
                served += 1
            elif not REASONS.search(message := reply.json()["error"]["message"]):
                unexplained[message] = {name: value}
            if re.search(f"items of type {kind!r} are not|{kind!r} was left out", reply.text):
                settled.add(kind)
    assert unexplained == {}
    assert served > 20


async def test_bookkeeping_in_messages_is_ignored(api):
    function = {"name": "a", "arguments": "{}"}
    plain = [
        *ASK,
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "content": "b"},
    ]
    await chat(api, messages=plain, tools=TOOLS)
    prompt = api.prompt
    notes = {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "cache_control": {}, "id": "m"}
    notes |= {"reasoning_details": [{}], "images": [], "function_call": None, "prefix": False, "never_seen": 1}
    made = {"id": "1", "index": 0, "extra_content": {}, "function": function | {"parsed_arguments": {}, "note": 1}}
    noted = [ASK[0] | notes | {"context": 1}, plain[1] | notes | {"tool_calls": [made]}, plain[2] | {"status": "ok"}]
    reply = await chat(api, messages=noted, tools=[tool | {"cache_control": {}} for tool in TOOLS])
    assert (reply.status_code, api.prompt) == (200, prompt)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"messages": [{"role": "assistant", "contnet": "a"}]}, "the nearest is content"),
        ({"messages": [{"role": "assistant", "toolCalls": []}]}, "the nearest is tool_calls"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "use tool_calls"),
        ({"messages": [ASK[0] | {"images": ["..."]}]}, "only text"),
        ({"messages": [ASK[0] | {"prefix": True}]}, "use continue_final_message"),
        ({"provider_specific_fields": {}}, "is not a known field"),
        ({"guided_json": {}}, "use structured_outputs.json"),
        ({"n_predict": 1}, "use max_tokens"),
        ({"functions": [{}]}, "use tools"),
        ({"enable_thinking": False}, "use chat_template_kwargs.enable_thinking"),
        ({"tools": [{"type": "function", "name": "a"}]}, "use function.name"),
        (
            {
                "tools": TOOLS,
                "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "c"}}]}},
            },
            "not in tools",
        ),
    ],
)
async def test_a_field_that_would_be_lost_is_refused_with_what_to_use(api, fields, ending):
    assert (await chat(api, **fields)).json()["error"]["message"].endswith(ending)


async def test_allowed_tools_narrows_the_calls_and_leaves_the_prompt(api):
    async def called(**fields):
        reply = await api.openai.chat.completions.create(model=MODEL, messages=ASK, tools=TOOLS, **fields)
        return [made.function.name for made in reply.choices[0].message.tool_calls or []]

    def allowing(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [{"function": {"name": "b"}}]}}

    api.says = call("a", city="Oslo")
    assert await called() == ["a"]
    prompt = api.prompt
    assert (await called(tool_choice=allowing("required")), api.prompt) == (["b"], prompt)
    api.says = "no call"
    assert await called(tool_choice=allowing("auto")) == []


async def test_reasoning_has_both_of_its_names(api):
    api.says = "<think>hm</think>\n\nyes"
    message = (await chat(api, reasoning_config={})).json()["choices"][0]["message"]
    deltas = [
        event["choices"][0]["delta"] for _, event in events_of(await chat(api, reasoning_config={}, stream=True))[:-1]
    ]
    for name in ("reasoning", "reasoning_content"):
        assert message[name] == "".join(delta.get(name, "") for delta in deltas) == "hm"


UNIQUE = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}  # beyond any grammar


def with_unique_items(strict):
    function, schema = {"name": "label", "strict": strict}, {"schema": UNIQUE, "strict": strict}
    return [
        ("/v1/chat/completions", {"tools": [{"function": function | {"parameters": UNIQUE}}]}),
        ("/v1/completions", {"response_format": {"type": "json_schema", "json_schema": schema}}),
        ("/v1/responses", {"tools": [function | {"type": "function", "parameters": UNIQUE}]}),
        ("/v1/responses", {"text": {"format": {"type": "json_schema"} | schema}}),
        ("/v1/messages", {"tools": [function | {"input_schema": UNIQUE}]}),
    ]


@pytest.mark.parametrize(("route", "fields"), with_unique_items(strict=False))
async def test_every_protocol_shows_warnings_only_when_there_are_any(api, route, fields):
    for stream in (False, True):
        assert "warnings" not in (await api.http.post(route, json=BODIES[route] | {"stream": stream})).text
    [warning] = (await api.http.post(route, json=BODIES[route] | fields)).json()["warnings"]
    assert "uniqueItems" in warning
    _, first = events_of(await api.http.post(route, json=BODIES[route] | fields | {"stream": True}))[0]
    assert first.get("response", first.get("message", first))["warnings"] == [warning]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *with_unique_items(strict=True),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema", "schema": UNIQUE}}}),
    ],
)
async def test_every_protocol_refuses_what_strict_cannot_keep(api, route, fields):
    reply = await api.http.post(route, json=BODIES[route] | fields)
    message = reply.json()["error"]["message"]
    assert (reply.status_code, message.startswith(*fields), "uniqueItems" in message) == (400, True, True)


async def test_grpc_has_the_warnings_and_counts_its_refusals(api):
    [(_, lenient), *_], [(_, strict), *_] = with_unique_items(False), with_unique_items(True)
    guard = Guard()
    async with (
        serving_grpc(EngineSlot(api.local.engine), guard, "127.0.0.1", 0) as listener,
        outrider.AsyncClient(f"127.0.0.1:{listener.port}") as client,
    ):
        [warning] = (await client.generate(messages=ASK, max_tokens=1, **lenient)).warnings
        with pytest.raises(outrider.InvalidRequestError, match="uniqueItems"):
            await client.generate(messages=ASK, **strict)
        await until(lambda: guard.refusals)
    assert ("uniqueItems" in warning, guard.refusals) == (True, {("invalid_grammar", "tools"): 1})


async def test_a_field_without_effect_draws_a_warning(api):
    [warning] = (await chat(api, verbosity="low")).json()["warnings"]
    assert warning.startswith("verbosity: has no effect")


async def test_a_refusal_is_logged_and_counted_without_its_text(api, caplog):
    refusals = [
        ({"temperature": -1}, "code=invalid_request field=temperature"),
        ({"secret": 1}, "code=invalid_request"),
        ({"4111": 1}, "code=invalid_request"),
        ({"logit_bias": {"secret": 1}}, "code=invalid_request field=logit_bias"),
        ({"messages": [*ASK, {"role": "secret"}]}, "code=invalid_request field=messages.1.role"),
        ({"messages": [{"role": "user", "content": "secret" * 999}]}, "code=context_length_exceeded field=messages"),
        ({"model": "secret"}, "code=model_not_found"),
    ]
    with caplog.at_level(logging.INFO, "outrider.requests"):
        for fields, _ in refusals:
            await chat(api, **fields)
        metrics = (await api.http.get("/metrics")).text
    lines = [record.getMessage() for record in caplog.records if record.name == "outrider.requests"]
    assert [line.partition(" s ")[2] for line in lines] == [cause for _, cause in refusals]
    assert "secret" not in metrics + "".join(lines)
    counted = re.findall(r'outrider:request_refused_total\{code="(\w+)",field="(\w*)".* (\d+)', metrics)
    assert {("invalid_request", "", "2"), ("context_length_exceeded", "messages", "1")} < set(counted)
    assert sum(int(count) for *_, count in counted) == len(refusals)


async def test_an_echo_is_of_the_prompt_as_it_was_cut(api):
    fields = {"prompt": "the rider rides", "max_tokens": 1, "echo": True, "logprobs": 0, "truncate_prompt_tokens": 2}
    [choice] = (await api.http.post("/v1/completions", json=fields)).json()["choices"]
    assert (choice["text"], len(choice["logprobs"]["tokens"])) == ("".join(choice["logprobs"]["tokens"]), 3)


def called(**function):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "a", **function}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "meant"),
    [
        ("/v1/chat/completions", {"messages": called(args={"city": "Oslo"})}, "arguments"),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "parts": [{"text": "b"}]}]}, "content"),
        ("/v1/responses", {"input": [{"role": "assistant", "text": "b"}]}, "content"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "output": "b"}]}]},
            "content",
        ),
    ],
)
async def test_text_under_another_protocols_name_is_not_dropped_as_bookkeeping(api, route, fields, meant):
    reply = await api.http.post(route, json=BODIES[route] | fields)
    assert (reply.status_code, meant in reply.json()["error"]["message"]) == (400, True)


async def test_notes_beside_the_real_field_and_private_ones_are_ignored(api):
    assert (await chat(api, messages=called(arguments="{}", args={}), max_tokens=1)).status_code == 200
    saved = {"input": [{"role": "user", "content": "a", "parts": [], "_id": "7"}], "max_output_tokens": 1}
    assert (await api.http.post("/v1/responses", json=saved)).status_code == 200


@pytest.mark.parametrize(("route", "limit"), [("/v1/responses", "max_output_tokens"), ("/v1/messages", "max_tokens")])
async def test_a_time_out_can_be_told_from_the_token_limit(api, route, limit):
    api.says = "a " * 900
    assert "timed_out" not in (await api.http.post(route, json=BODIES[route])).json()
    assert (await api.http.post(route, json=BODIES[route] | {limit: 900, "timeout": 0.001})).json()["timed_out"]
