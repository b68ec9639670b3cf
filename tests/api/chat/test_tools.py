import json

import pytest

from outrider.api.chat.formats.hermes import HERMES
from outrider.api.chat.template import ChatTemplate
from outrider.api.schema.prompts import Chat
from tests.support import tiny
from tests.support.chats import TOOLS
from tests.support.local import local_engine, open_checkpoint, script

CHAT = [{"role": "user", "content": "?"}]
OSLO, TIME = ("weather", '{"city": "Oslo"}'), ("time", "{}")


def characters(text):
    return [token for character in text for token in tiny.tokenizer().encode(character)]


async def run(target, written, **fields):
    fields = {"tools": TOOLS, "max_tokens": 200} | fields
    async with local_engine(target, target, attention_window=256) as local:
        chat = Chat.parse({"messages": CHAT, "tools": TOOLS})
        script(local, len(local.engine.model.tokenize(chat)), characters(written))
        completion = await local.complete(CHAT, speculation={"draft_len": 4}, **fields)
    assert completion.speculation.acceptance_rate == 1
    return completion.text, [(call.name, call.arguments) for call in completion.tool_calls], completion.finish_reason


async def test_auto_allows_text_and_parallel_calls(target):
    written = f"Let me see.\n{HERMES.write([OSLO, TIME])}"
    assert await run(target, written) == ("Let me see.", [OSLO, TIME], "tool_calls")
    assert (await run(target, written, parallel_tool_calls=False))[1] == [OSLO]
    assert await run(target, "No {need} <for> it. ") == ("No {need} <for> it. ", [], "stop")
    assert await run(target, written, tool_choice="none") == (written, [], "stop")


async def test_a_call_that_has_begun_must_be_valid(target):
    _, [(name, arguments)], _ = await run(target, HERMES.write([("weather", '{"city": "Rome"}')])[:-9])
    assert (name, json.loads(arguments)["city"] in ("Oslo", "Lima")) == ("weather", True)


async def test_required_and_named(target):
    text, calls, reason = await run(target, "No.", tool_choice="required", structured_outputs={"choice": ["No."]})
    assert (text, len(calls), reason) == ("", 1, "tool_calls")
    named = {"type": "function", "function": {"name": "time"}}
    _, [(name, arguments)], _ = await run(target, HERMES.write([OSLO]), tool_choice=named)
    assert (name, json.loads(arguments)) == ("time", {})


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"regex": r"\{.*\}"}}]
)
async def test_with_a_format_the_answer_is_calls_or_has_the_format(target, fields):
    answer = '{"name": "<tool_call>"}'
    assert await run(target, answer, **fields) == (answer, [], "stop")
    assert await run(target, HERMES.write([OSLO]), **fields) == ("", [OSLO], "tool_calls")


async def test_max_tokens_cuts_a_call_short(target):
    written = HERMES.write([OSLO])
    header = written.index(OSLO[1])
    assert await run(target, written, max_tokens=header + 4) == ("", [("weather", '{"ci')], "length")
    assert await run(target, written, max_tokens=header - 4) == ("", [], "length")
    assert await run(target, written, max_tokens=3, tool_choice="required") == ("", [], "length")


@pytest.mark.parametrize(
    ("written", "fields", "content"),
    [
        ("\n<think>é</think>\n\nA é🐎 <tool", {"tools": TOOLS}, "A é🐎 <tool"),
        (f"<think>a</think>\nSo é\n{HERMES.write([OSLO])} and\n{HERMES.write([TIME])}", {"tools": TOOLS}, "So é and"),
        (HERMES.write([OSLO]), {"tools": TOOLS}, ""),
        ("\n<thin air", {}, "\n<thin air"),
        ("<think>a</think>one stone stop", {"stop": "stop"}, "one stone "),
    ],
)
async def test_a_chats_log_probabilities_are_those_of_its_content(target, written, fields, content):
    template = tiny.TEMPLATE + "{# <think> #}"
    async with local_engine(target, target, attention_window=256, chat_template=template) as local:
        chat = Chat.parse({"messages": CHAT, "tools": fields.get("tools", [])})
        script(local, len(local.engine.model.tokenize(chat)), characters(written))
        for draft_len in (0, 3, None):
            generation = await local.start(CHAT, logprobs=True, speculation={"draft_len": draft_len}, **fields)
            if draft_len is None:
                await generation.finished()
            updates = [update async for update in generation.updates()]
            spelled = [b"".join(entry.token for entry in generation.logprobs(u.logprobs)).decode() for u in updates]
            assert spelled == [update.text for update in updates]
            assert "".join(spelled) == content
        completion = await local.complete(CHAT, logprobs=True, **fields)
    assert [entry.token_id for entry in completion.logprobs] == completion.token_ids


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_tools_calls_and_results_reach_the_prompt_of_a_template_that_drops_some(name):
    calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *CHAT,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "19 degrees"},
    ]
    prompt, turn, _ = ChatTemplate(open_checkpoint(name).tokenizer).render(
        Chat.parse({"messages": messages, "tools": TOOLS})
    )
    for part in ("Be brief.", "Oslo", HERMES.write([("weather", '{"city": "Lima"}')]), "<tool_response>\n19 degrees"):
        assert prompt.count(part) == 1
    assert turn == "<|im_start|>assistant\n"


def test_a_template_that_knows_calls_and_reasoning_gets_them_as_it_expects(target):
    tokenizer = open_checkpoint.__wrapped__(target).tokenizer
    tokenizer.chat_template = (
        "<tool_call>{{ tools | tojson }}{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}"
        "{{ '!' if m.role == 'tool' }}"
        "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments.city }}]{% endfor %}{% endfor %}"
    )
    calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}]
    messages = [*CHAT, {"role": "assistant", "reasoning": "hm", "tool_calls": calls}, {"role": "tool", "content": "19"}]
    template = ChatTemplate(tokenizer, tool_parser="hermes")
    assert template.render(Chat.parse({"messages": messages})).text.endswith("?hm[weather Lima]19!")
