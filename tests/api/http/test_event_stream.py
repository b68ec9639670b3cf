"""Events that are filled into templates say the same as events that are serialised whole."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from starlette.datastructures import State

from outrider.api.background import BackgroundExecutor
from outrider.api.http import event_stream, json_writer
from outrider.api.http.anthropic.protocol import AnthropicProtocol
from outrider.api.http.event_stream import EventStream, EventTemplate
from outrider.api.http.json_writer import LazyList
from outrider.api.http.responses.protocol import ResponsesProtocol
from tests.support.scripted import WEATHER, call, events_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

AWKWARD = 'a "b" \\ %s {0}\n\ndata: \r\x01 é \u2028 🐎'
ASK = [{"role": "user", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


@pytest.mark.parametrize("text", ["", AWKWARD, "\ud800"], ids=["empty", "awkward", "surrogate"])
async def test_a_template_escapes_its_text(text):
    def event(text, number):
        return {"type": "t", "model": AWKWARD, "number": number, "delta": {"one": text, "other": text}}

    template = EventTemplate(ResponsesProtocol(), event(EventTemplate.TEXT, EventTemplate.NUMBER))
    assert template.fill(text, 0) == f"event: t\ndata: {json.dumps(event(text, 0))}\n\n"


@pytest.mark.parametrize(
    ("route", "fields", "some_filled"),
    [
        ("/v1/chat/completions", {"messages": ASK, "tools": TOOLS, "max_tokens": 300}, "Hé🐎ãU"),
        ("/v1/completions", {"prompt": ["a", "b"], "echo": True, "max_tokens": 20}, "Hé"),
    ],
)
async def test_a_stream_is_the_same_without_templates(api, monkeypatch, route, fields, some_filled):
    """Events that list their tokens are never filled into a template."""
    monkeypatch.setattr("outrider.cluster.requests.sequence_group._DELTA_TOKENS", 1)
    filled, fill = [], EventTemplate.fill
    monkeypatch.setattr(EventTemplate, "fill", lambda template, text: filled.append(text) or fill(template, text))
    api.says = f"<think>Hm, é</think>{AWKWARD}{call('weather', city='São')}\n{call('weather', city='Ulm')}"

    async def choices(**more):
        reply = await api.http.post(route, json=fields | {"stream": True, "n": 2} | more)
        events = events_of(SimpleNamespace(text=re.sub(r"call_[0-9a-f]{24}", "call", reply.text)))[:-1]
        assert len({(data["id"], data["object"], data["created"], data["model"]) for _, data in events}) == 1
        return sorted((data["choices"][0] for _, data in events), key=lambda choice: choice["index"])

    whole = await choices(return_token_ids=True)
    assert not filled
    assert await choices() == [{name: choice[name] for name in choice.keys() - {"token_ids"}} for choice in whole]
    assert set(some_filled) <= set("".join(filled))


async def test_a_ping_never_lands_inside_an_event(monkeypatch):
    monkeypatch.setattr(event_stream, "_PING_SECONDS", 0)
    monkeypatch.setattr(json_writer, "CHUNK_CHARACTERS", 1)
    sent, tasks = [], asyncio.all_tasks()

    async def events():
        for _ in range(3):
            yield {"type": "long", "items": LazyList(range(5))}

    async def slow_send(message):
        await asyncio.sleep(0)
        sent.append(message.get("body", b"").decode())

    state = State({"protocol": AnthropicProtocol()})
    await EventStream(events(), state, BackgroundExecutor().pacer()).stream_response(slow_send)
    received = events_of(SimpleNamespace(text="".join(sent)))
    assert "".join(sent).endswith("\n\n")
    assert ("ping", {"type": "ping"}) in received
    assert [data["items"] for name, data in received if name != "ping"] == [[0, 1, 2, 3, 4]] * 3
    await asyncio.sleep(0)
    assert asyncio.all_tasks() <= tasks
