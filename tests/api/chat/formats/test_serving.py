"""Each family's format through the engine, with a drafter."""

import json

import pytest

from tests.support.local import finish, local_engine, outcome, script
from tests.support.prompts import tool, user
from tests.support.template_models import FAMILIES, model_of, rendered_turn

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [tool("weather", description="Forecasts", parameters=CITY)]
CHAT = [user("?")]
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL, PREAMBLE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"days":2}<|call|>'
BOOLEAN = {"structured_outputs": {"json": {"type": "boolean"}}}


def engine(name, **flags):
    return local_engine(model_of(name), model_of(name), pages=512, **flags)


async def answer(local, tokens, prompt=CHAT, **fields):
    """Of a model that wants to write `tokens`, which may be given as text, and then end."""
    tokenizer, fields = local.engine.model.tokenizer, {"max_tokens": 200} | THINKS | fields
    tokens = tokenizer.encode(tokens, add_special_tokens=False) if isinstance(tokens, str) else tokens
    fields = fields if isinstance(prompt[0], dict) else {"max_tokens": 200}
    length = (await local.complete(prompt, **fields | {"max_tokens": 1})).usage.prompt_tokens
    script(local, length, [*tokens, *[tokenizer.eos_token_id] * 200])
    completion = await local.complete(prompt, speculation={"draft_len": 4}, **fields)
    assert outcome(completion) == outcome(await local.plain(prompt, **fields))
    assert completion.speculation.acceptance_rate == 1
    return completion


def summary(completion):
    calls = [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]
    return completion.reasoning.strip(), completion.text, calls


@pytest.mark.parametrize("name", FAMILIES)
async def test_reasoning_and_a_call(name):
    arguments = {"city": "São\nPaulo", "days": 2}
    tokens = rendered_turn(name, CHAT, TOOLS, [("weather", arguments, json.dumps(arguments))], "Hm.")
    async with engine(name) as local:
        completion = await answer(local, tokens, tools=TOOLS)
    assert summary(completion) == ("" if name == "llama3_1" else "Hm.", "", [("weather", arguments)])
    assert (completion.token_ids, completion.finish_reason) == (tokens, "tool_calls")


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("glm4moe", "\n<think>", "</think>"),
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("seed", "<seed:think>", "</seed:think>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
        ("gptoss", ANALYSIS, NEXT + FINAL),
    ],
)
async def test_reasoning_is_split_and_budgeted(name, start, end):
    async with engine(name) as local:
        assert summary(await answer(local, f"{start}xxxxx{end}\nYes")) == ("xxxxx", "Yes", [])
        assert summary(await answer(local, f"{start}xx{end}\n\nYes", tools=TOOLS)) == ("xx", "Yes", [])
        assert summary(await answer(local, f"{start}xx{end}\ntrue", **BOOLEAN)) == ("xx", "true", [])
        cut = await answer(local, start + "x" * 60, thinking_token_budget=3)
    assert (cut.reasoning, cut.usage.reasoning_tokens, set(cut.text)) == ("xxx", 3, {"x"})


async def test_harmonys_channels():
    tools, call = {"tools": TOOLS}, [("weather", {"days": 2})]
    async with engine("gptoss") as local:
        for written, fields, expected in [
            (f"{FINAL}Yes", {}, ("", "Yes", [])),
            (f"{FINAL}Yes", tools, ("", "Yes", [])),
            (f"{FINAL}b", {"structured_outputs": {"choice": ["a", "b"]}}, ("", "b", [])),
            ("<|channel|>final <|constrain|>json<|message|>true", tools | BOOLEAN, ("", "true", [])),
            (CALL, tools | BOOLEAN, ("", "", call)),
            (f"{ANALYSIS}Hm.{NEXT}{CALL}", tools | {"tool_choice": "required"}, ("Hm.", "", call)),
            (f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}One moment.{NEXT}{CALL}", tools, ("Hm.", "One moment.", call)),
            (f"{PREAMBLE}Well.{NEXT}{FINAL} No.", tools, ("", "Well. No.", [])),
        ]:
            assert summary(await answer(local, written, **fields)) == expected
        refusing = await answer(
            local, f"{FINAL}No.", tools=[tool("time")], tool_choice="required", reasoning_effort="none"
        )
        assert (refusing.text, [each.name for each in refusing.tool_calls]) == ("", ["time"])


async def test_without_tools_a_formats_special_tokens_stay_special():
    async with engine("granite") as local:
        assert (await answer(local, "a<|tool_call|>b")).text == "ab"
        assert (await answer(local, "a<|tool_call|>b", prompt="x")).text == "ab"
        assert (await answer(local, "a<|tool_call|>b", skip_special_tokens=False)).text == "a<|tool_call|>b"
        string = {"json": {"type": "string", "maxLength": 20}}
        assert "tool_call" not in (await answer(local, '"<|tool_call|>', structured_outputs=string)).text


async def test_what_a_tools_grammar_cannot_enforce_is_a_warning_unless_it_is_strict():
    unique = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
    async with engine("qwen3") as local:
        completion = await finish(await local.start(CHAT, tools=[tool("f", parameters=unique)], max_tokens=1))
        with pytest.raises(Exception, match=r"the tool 'f'.*uniqueItems"):
            await local.start(CHAT, tools=[tool("f", parameters=unique, strict=True)])
    [warning] = completion.warnings
    assert "the tool 'f'" in warning
    assert "uniqueItems" in warning
