import json
import random

import pytest

from outrider.api.chat.template import ChatTemplate
from outrider.api.schema.prompts import Chat, Function
from outrider.api.tools import LLAMA3, TAGGED, ToolCallParser
from tests.support import tiny
from tests.support.local import local_engine, open_checkpoint, script

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}, {"function": {"name": "time"}}]
CHAT = [{"role": "user", "content": "?"}]
LLAMA3_TEMPLATE = (
    '{% if tools %}Respond in the format {"name": function name, "parameters": arguments}.'
    "{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call at once') }}{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
STYLES = [(TAGGED, tiny.TEMPLATE), (LLAMA3, LLAMA3_TEMPLATE)]


async def run(target, template, written, **fields):
    fields = {"tools": TOOLS, "max_tokens": 200} | fields
    async with local_engine(target, target, chat_template=template, attention_window=256) as local:
        chat = Chat.parse({"messages": CHAT, "tools": TOOLS})
        script(local, len(local.engine.model.tokenize(chat)), [tiny.tokenizer().encode(c)[0] for c in written])
        completion = await local.complete(CHAT, speculation={"draft_len": 4}, **fields)
    assert completion.speculation.acceptance_rate == 1
    return completion.text, [(call.name, call.arguments) for call in completion.tool_calls], completion.finish_reason


@pytest.mark.parametrize(("style", "template"), STYLES, ids=["tagged", "llama3"])
class TestFormat:
    OSLO, TIME = ("weather", '{"city": "Oslo"}'), ("time", "{}")

    async def test_auto_allows_text_and_parallel_calls(self, target, style, template):
        written = f"Let me see.\n{style.write(*self.OSLO)}\n{style.write(*self.TIME)}"
        assert await run(target, template, written) == ("Let me see.", [self.OSLO, self.TIME], "tool_calls")
        assert (await run(target, template, written, parallel_tool_calls=False))[1] == [self.OSLO]
        assert await run(target, template, "No {need} <for> it. ") == ("No {need} <for> it. ", [], "stop")
        assert await run(target, template, written, tool_choice="none") == (written, [], "stop")

    async def test_a_call_that_has_begun_must_be_valid(self, target, style, template):
        _, [(name, arguments)], _ = await run(target, template, style.write("weather", '{"city": "Rome"}')[:-9])
        assert (name, json.loads(arguments)["city"] in ("Oslo", "Lima")) == ("weather", True)

    async def test_required_and_named(self, target, style, template):
        text, calls, reason = await run(
            target, template, "No.", tool_choice="required", structured_outputs={"choice": ["No."]}
        )
        assert (text, len(calls), reason) == ("", 1, "tool_calls")
        named = {"type": "function", "function": {"name": "time"}}
        _, [(name, arguments)], _ = await run(target, template, style.write(*self.OSLO), tool_choice=named)
        assert (name, json.loads(arguments)) == ("time", {})

    async def test_with_a_format_the_answer_is_calls_or_has_the_format(self, target, style, template):
        answer, fields = '{"name": "time"}', {"response_format": {"type": "json_object"}}
        assert await run(target, template, answer, **fields) == (answer, [], "stop")
        assert await run(target, template, style.write(*self.OSLO), **fields) == ("", [self.OSLO], "tool_calls")

    async def test_max_tokens_cuts_a_call_short(self, target, style, template):
        written, header = style.write(*self.OSLO), len(style.header("weather"))
        assert await run(target, template, written, max_tokens=header + 4) == ("", [("weather", '{"ci')], "length")
        assert await run(target, template, written, max_tokens=header - 4) == ("", [], "length")
        assert await run(target, template, written, max_tokens=3, tool_choice="required") == ("", [], "length")


@pytest.mark.parametrize("style", [TAGGED, LLAMA3])
def test_the_parser_does_not_care_where_the_stream_is_cut(style):
    arguments = json.dumps({"a": {"b": '}"\\'}, "c": TAGGED.write("f", "{}")})
    text = f"One <tool {{two\n{style.write('f', arguments)} and\n{style.write('g', '{}')}\n"
    for seed in range(50):
        cuts = [0, *sorted(random.Random(seed).sample(range(len(text)), seed * 2)), len(text)]
        parser, seen = ToolCallParser(style, [Function(name="f"), Function(name="g")], "mixed"), ""
        for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            for part in parser.feed(text[start:end], last=end == len(text)):
                seen += part.content + "".join(f"[{c.index}{c.name}]" * bool(c.id) + c.arguments for c in part.calls)
        assert seen == f"One <tool {{two[0f]{arguments} and[1g]{{}}"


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
    for part in ("Be brief.", "Oslo", TAGGED.write("weather", '{"city": "Lima"}'), "<tool_response>\n19 degrees"):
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
    assert ChatTemplate(tokenizer).render(Chat.parse({"messages": messages}))[0].endswith("?hm[weather Lima]19!")
