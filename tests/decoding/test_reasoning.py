import json
import random
import re

import numpy as np
import pytest

from outrider.decoding.guide import Guide
from outrider.decoding.matchers import Matchers
from outrider.grammars.build import GrammarBuilder
from outrider.grammars.source import GrammarSource
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import PHASE_OPENING, PHASE_THINKING, Reasoning
from tests.support import tiny
from tests.support.local import local_engine, outcome, script

CHAT = [{"role": "user", "content": "is <think> a marker?"}]
THINKING = tiny.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
OPENING = tiny.TEMPLATE + "{# <think> </think> #}"
TAGS = {"answer_tags": ["<tool_call>", "<response>"]}
BOOLEAN = {"structured_outputs": {"json": {"type": "boolean"}}}


def scripted(local, text):
    """A token for each character, so that a marker can fall anywhere in a draft."""
    prompt = local.engine.model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    script(local, len(prompt), [tiny.tokenizer().encode(character)[0] for character in text])


@pytest.mark.parametrize("end", ["</think>", "#"])
async def test_the_rule_holds_with_the_end_marker_at_every_position_of_a_draft(target, end):
    fields = {"reasoning_config": {"end": end, **TAGS}, "max_tokens": 80, **BOOLEAN}
    async with local_engine(target, target, chat_template=THINKING) as local:
        for before in range(11):
            scripted(local, "x" * before + end + "the model would rather not")
            completion = await local.complete(CHAT, speculation={"draft_len": 4}, **fields)
            raw = tiny.tokenizer().decode(completion.token_ids)
            assert re.fullmatch(rf"x{{{before}}}{end}\n\n<(tool_call|response)>\s*(true|false)<\|end\|>", raw)
            assert (completion.reasoning, type(json.loads(completion.text))) == ("x" * before, bool)
            assert completion.usage.reasoning_tokens == before
            assert outcome(completion) == outcome(await local.plain(CHAT, **fields))
            assert completion.speculation.acceptance_rate == 1
            assert completion.speculation.rounds == -(-(len(completion.token_ids) - 1) // 5)  # every round was full


@pytest.mark.parametrize("template", [THINKING, OPENING])
@pytest.mark.parametrize("budget", [0, 1, 5])
async def test_a_budget_is_kept_exactly(target, template, budget):
    opening = "<think>" * (template == OPENING)
    async with local_engine(target, target, chat_template=template) as local:
        scripted(local, opening + "x" * 30)
        completion = await local.complete(CHAT, thinking_token_budget=budget, speculation={"draft_len": 3})
    assert re.fullmatch(rf"{opening}x{{{budget}}}</think>x+<\|end\|>", tiny.tokenizer().decode(completion.token_ids))
    assert (completion.reasoning, completion.usage.reasoning_tokens) == ("x" * budget, budget)
    assert set(completion.text) == {"x"}
    assert completion.speculation.acceptance_rate == 1


@pytest.mark.parametrize(
    ("written", "fields", "reasoning", "content"),
    [
        ("<think>a</think>\n\nb\n\nc", {}, "a", "b\n\nc"),
        ("<thin air", {}, "", "<thin air"),
        ("\n<think>a</think>b", {}, "a", "b"),
        ("\n\n\n<thin", {}, "", "\n\n\n<thin"),
        ("<thin", {}, "", "<thin"),
        ("b<think>a</think>", {}, "", "b<think>a</think>"),
        ("<think>a</</th</think>b</think>", {}, "a</</th", "b</think>"),
        ("<think>a</th", {}, "a</th", ""),
        ("<think>stop</think>no stop here", {"stop": "stop"}, "stop", "no "),
        ("<think>a</think>\n\n<response>b", {"reasoning_config": TAGS}, "a", "<response>b"),
        ("true", BOOLEAN, "", "true"),
        ("<think>a</think>true", BOOLEAN, "a", "true"),
        ("<think>a</think>\n true", BOOLEAN, "a", "true"),
        ("<think>a</think>\nb", {"structured_outputs": {"choice": ["\nb", "c"]}}, "a", "\nb"),
        ("<t>", {"structured_outputs": {"choice": ["<t>", "b"]}}, "", "<t>"),
    ],
)
async def test_reasoning_is_split_from_content(target, written, fields, reasoning, content):
    async with local_engine(target, target, chat_template=OPENING) as local:
        scripted(local, written)
        completion = await local.complete(CHAT, speculation={"draft_len": 3}, **fields)
    assert (completion.reasoning, completion.text, completion.finish_reason) == (reasoning, content, "stop")


async def test_thinking_cannot_end_the_output_while_an_answer_is_owed(target):
    async with local_engine(target, chat_template=THINKING) as local:
        scripted(local, "xx")
        assert len((await local.complete(CHAT, max_tokens=9)).token_ids) == 3
        assert (await local.complete(CHAT, max_tokens=9, **BOOLEAN)).finish_reason == "length"
        assert (await local.complete(CHAT, reasoning_effort="none", **BOOLEAN)).text in ("true", "false")


async def test_without_markers_in_the_template_there_is_no_reasoning(target):
    async with local_engine(target) as local:
        scripted(local, "<think>a</think>b")
        assert (await local.complete(CHAT)).text == "<think>a</think>b"


PIECES = "EOS|CTL|<|t|>|/|<t>|<t>x|t>|</t>|.</|/t|t>\n|t>x|>\n<a|\n|\n<|<a>|<b>|a>1|a>x|"
PIECES += ">1|1|12|x|a|b|</t>\n<b>12|</t>1|<1|\n<t>"


@pytest.mark.parametrize("seed", range(60))
def test_masks_agree_with_the_phases_for_tokens_that_cross_them(seed):
    rng, pieces = random.Random(seed), [piece.encode() for piece in PIECES.split("|")]
    vocabulary = Vocabulary(pieces, frozenset({0, 1}), frozenset({0}))
    tags, budget, opening = rng.choice([[], [b"<a>", b"<b>"]]), rng.choice([None, 0, 3]), rng.random() < 0.5
    rules = Reasoning(start=b"<t>", end=b"</t>", separator=b"\n", answer_tags=tags, budget=budget)
    rules.first_phase = PHASE_OPENING if opening else PHASE_THINKING
    rules.always_tagged = bool(tags) and rng.random() < 0.5
    rules.leads.extend(rng.choice([[], [b"\n"]]))
    grammar = (
        GrammarBuilder(vocabulary).build(GrammarSource(structure={"type": "regex", "pattern": "<?[12]{1,4}"})).grammar
    )
    guide, tokens = Guide(vocabulary, rules, Matchers(vocabulary).start(grammar)), []
    while not guide.ended:
        allowed = guide.mask()
        pushable = [guide.push(token) and not guide.pop() for token in range(len(pieces))]
        closing = budget is not None and allowed.sum() == 1  # then only the shortest spelling is allowed
        assert (allowed <= pushable).all() if closing else allowed.tolist() == pushable
        tokens.append(int(rng.choice(np.flatnonzero(allowed))))
        assert guide.push(tokens[-1])
    thought = rb"((?!</t>).)*</t>" + (rb"\n<[ab]>" if tags else b"")
    if opening:
        thought = rb"(%s<t>%s|%s)" % (
            rb"\n?" if rules.leads else b"",
            thought,
            rb"<[ab]>" if rules.always_tagged else b"",
        )
    assert re.fullmatch(thought + rb"<?[12]{1,4}EOS", vocabulary.spell(tokens), re.S)


async def test_white_space_does_not_lead_into_reasoning_that_the_prompt_has_closed(target):
    closed = tiny.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think></think>{% endif %}")
    async with local_engine(target, chat_template=closed) as local:
        scripted(local, "\n<think>a</think>b")
        assert (await local.complete(CHAT)).text == "\n<think>a</think>b"


async def test_a_grammar_of_token_ids_after_an_opening(target):
    tag = {"format": {"type": "sequence", "elements": [{"type": "token", "token": token} for token in (300, 301)]}}
    async with local_engine(target, chat_template=OPENING) as local:
        script(local, 0, [300] * 99)
        assert (await local.complete(CHAT, structured_outputs={"structural_tag": tag})).token_ids == [
            300,
            301,
            tiny.EOS,
        ]
        await local.assert_idle(epoch=1)
