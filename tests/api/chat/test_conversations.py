"""What agents send reaches real templates whole."""

import itertools
import json
import random
import re

import pytest

from outrider.api.chat.traits import EFFORTS
from outrider.api.schema.prompts import Chat
from outrider.errors import InvalidRequestError
from tests.support.local import open_checkpoint
from tests.support.prompts import (
    REAL,
    Prompter,
    assistant,
    call,
    real,
    result,
    system,
    tokenizer_for,
    tool,
    user,
)

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [tool("weather", description="Forecasts", parameters=CITY), tool("time")]


def conversation(seed):
    """Any order of turns. Each piece of text that must be shown is a word like W3W."""
    rng, numbers = random.Random(seed), itertools.count()

    def word():
        return f"W{next(numbers)}W"

    messages = [system(word()) for _ in range(rng.randint(0, 2))]
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice(["user", "user", "assistant", "calls", "calls", "developer", "result", "empty"])
        if kind == "calls":
            ids = [f"call_{next(numbers)}" for _ in range(rng.randint(1, 3))]
            calls = [call(i, "weather", rng.choice([{"city": word()}] * 5 + ['{"city": "' + word()])) for i in ids]
            reasoning = rng.choice([{}, {"reasoning": "hm"}])
            messages.append(assistant(rng.choice([None, word()]), *calls, **reasoning))
            messages += [result(i, word()) for i in rng.sample(ids, len(ids))]
        elif kind == "empty":
            messages += [assistant(""), user(word())]
        else:
            messages.append(result("lost", word()) if kind == "result" else {"role": kind, "content": word()})
    return messages


def words(text):
    return sorted(re.findall(r"W\d+W", text))


@pytest.mark.parametrize("name", REAL)
class TestRealTemplate:
    def test_the_probes_render(self, name):
        """Or else every conversation would be flattened, and the other tests would still pass."""
        assert real(name).template.traits.efforts

    @pytest.mark.parametrize("own_tools", [True, False])
    def test_every_piece_of_text_appears_once(self, name, own_tools):
        for seed in range(60):
            # Some templates refuse a conversation in which all that the user says is results that Outrider wrote.
            messages = conversation(seed) + ([] if own_tools else [user("?")])
            text = real(name, own_tools).text(messages, tools=TOOLS if seed % 4 else [])
            assert words(text) == words(json.dumps(messages)), seed

    @pytest.mark.parametrize("own_tools", [True, False])
    def test_results_that_show_no_id_come_in_the_order_of_their_calls(self, name, own_tools):
        calls = [call(each * 9, "weather", {"city": each}) for each in "ab"]
        messages = [user("?"), assistant(None, *calls), result("b" * 9, "W2W"), result("a" * 9, "W1W")]
        text = real(name, own_tools).text(messages, tools=TOOLS)
        assert text.index("W1W") < text.index("W2W") or text.count("b" * 9) == 2

    def test_awkward_schemas_render(self, name):
        schemas = [
            {
                "properties": {
                    "W1W": {"type": ["string", "null"]},
                    "b": {"type": "array", "items": {"type": ["integer"]}},
                }
            },
            {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"properties": {"W1W": {"type": "string"}}}}},
            {
                "properties": {"a": {"$ref": "#/$defs/A"}},
                "$defs": {"A": {"properties": {"W1W": {"$ref": "#/$defs/A"}}}},
            },
            {"type": "object", "properties": {"W1W": {}, "b": True, "c": {"type": "array"}, "d": {"type": "object"}}},
            {"type": "object", "properties": {"W1W": {"enum": [1, None], "default": 1}, "b": {"items": True}}},
            {
                "type": "object",
                "properties": {"W1W": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}},
            },
        ]
        for schema in schemas:
            text = real(name).text(
                [user("?")], tools=[tool("bare"), tool("empty", parameters={}), tool("f", parameters=schema)]
            )
            assert all(part in text for part in ("W1W", "bare", "empty")), schema

    def test_no_effort_is_refused(self, name):
        for effort in EFFORTS:
            chat = Chat.parse({"messages": [user("W1W")]}).model_copy(update={"reasoning_effort": effort})
            assert "W1W" in real(name).template.render(chat).text


def test_an_effort_becomes_the_nearest_that_the_template_takes():
    source = (
        "{{ raise_exception('no') if reasoning_effort | default('none') not in ['none', 'medium', 'high'] }}"
        "{{ reasoning_effort }}{{ messages[0].content }}"
    )
    prompter = Prompter(tokenizer_for(source))
    shown = [prompter.text([user("")], reasoning_effort=effort) for effort in ("none", "minimal", "medium", "xhigh")]
    assert shown == ["none", "medium", "medium", "high"]
    with pytest.raises(InvalidRequestError, match="the chat template says: no"):
        prompter.text([user("")], chat_template_kwargs={"reasoning_effort": "low"})


def test_system_messages_stay_where_the_template_can_show_them():
    messages = [system("A"), system("B"), user("C"), assistant("D"), system("E"), user("F")]
    assert real("phi4_mini").text(messages).count("<|system|>") == 3
    assert real("deepseek_r1_distill").text(messages).startswith("<s>A\n\nB<")
    assert "E\n\nF<" in real("deepseek_r1_distill").text(messages)
    assert real("gemma").text(messages).startswith("<s><start_of_turn>user\nA\n\nB\n\nC<end_of_turn>")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma", "gptoss", "deepseek_r1_distill", "mistral"])
def test_later_system_messages_stay_in_their_place(name):
    """Or else each would change the start of the prompt, and spoil the prefix cache."""
    loop = [assistant(None, call("a", "time", {})), result("a", "W6W"), system("W7W")]
    messages = [system("W0W"), user("W1W"), system("W2W"), assistant("W3W"), system("W4W"), user("W5W"), *loop]
    assert re.findall(r"W\dW", real(name).text(messages, tools=TOOLS)) == [f"W{index}W" for index in range(8)]


def test_a_system_message_between_a_call_and_its_result_waits_for_the_result():
    messages = [user("W0W"), assistant(None, call("a", "time", {})), system("W2W"), result("a", "W1W")]
    assert re.findall(r"W\dW", real("qwen3_5_think").text(messages, tools=TOOLS)) == ["W0W", "W1W", "W2W"]


def test_a_template_that_takes_one_call_gets_each_with_its_result():
    calls = [call("a", "weather", {"city": "W1W"}), call("b", "time", {"zone": "W3W"})]
    messages = [user("?"), assistant(None, *calls), result("b", "W4W"), result("a", "W2W")]
    for prompter in (real("gptoss"), real("llama3_1")):
        assert re.findall(r"W\dW", prompter.text(messages, tools=TOOLS)) == ["W1W", "W2W", "W3W", "W4W"]
    assert '<|start|>functions.time to=assistant<|channel|>commentary<|message|>"W4W"' in real("gptoss").text(messages)


def test_gpt_oss_is_shown_the_reasoning_before_its_call():
    messages = [user("?"), assistant(None, call("a", "time", {}), reasoning="W1W"), result("a", "noon")]
    assert "<|channel|>analysis<|message|>W1W<|end|>" in real("gptoss").text(messages, tools=TOOLS)


STRICT = """{{ tools | tojson }}{% set ns = namespace(turn=0) %}{% for m in messages %}
{%- if m.role != 'tool' and not m.tool_calls %}
    {{- raise_exception('roles must alternate') if (m.role == 'user') != (ns.turn % 2 == 0) }}
    {%- set ns.turn = ns.turn + 1 %}
{%- endif %}
{%- for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}
    {{- '(call ' + c.id }} [TOOL_CALLS][{{ c.function | tojson }}])
{%- endfor %}
{%- if m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}
    {{- '(result ' + m.tool_call_id + ' ' + m.name + ')' }}
{%- endif %}{{ m.content }}{% endfor %}"""


def test_ids_of_nine_characters_and_names_are_supplied_where_they_are_demanded():
    prompter = Prompter(tokenizer_for(STRICT))
    calls = [call("call_0123456789", "weather", {}), call("abcdefghi", "time", {})]
    messages = [user("?"), assistant(None, *calls), result("abcdefghi", "W1W"), result("call_0123456789", "W2W")]
    text = prompter.text(messages, tools=TOOLS)
    first, second = re.findall(r"\(call ([0-9a-zA-Z]{9}) ", text)
    assert (second, re.findall(r"\(result (\w+) (\w+)", text)) == ("abcdefghi", [(second, "time"), (first, "weather")])
    assert words(prompter.text([*messages, user("W3W")], tools=TOOLS)) == ["W1W", "W2W", "W3W"]


def test_references_that_multiply_are_not_written_out():
    levels = {f"d{i}": {"properties": {key: {"$ref": f"#/$defs/d{i + 1}"} for key in "ab"}} for i in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d40": {"type": "string"}}}
    assert json.dumps(schema) in real("gptoss").text([user("?")], tools=[tool("f", parameters=schema)])


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM3-3B", pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow)],
)
def test_a_model_whose_template_renders_no_calls_is_shown_them(name):
    prompter = Prompter(open_checkpoint(name).tokenizer)
    loop = [user("W2W"), assistant(None, call("1", "weather", {"city": "W3W"})), result("1", "W4W"), user("W5W")]
    text = prompter.text([system("W0W"), {"role": "developer", "content": "W1W"}, *loop], tools=TOOLS)
    assert re.findall(r"W\dW", text) == [f"W{index}W" for index in range(6)]
    assert prompter.template.tool_format.write([("weather", '{"city": "W3W"}')]) in text
    assert prompter.ids([system("A"), user("B")]) == prompter.tokenizer.apply_chat_template(
        [system("A"), user("B")], add_generation_prompt=True, return_dict=False
    )
