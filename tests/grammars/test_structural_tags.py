"""Structural tags, on either engine."""

import itertools
import json
import random

import pytest

from outrider.grammars.source import GrammarError, GrammarSource, SchemaRule
from tests.support.grammars import byte_grammars, for_xgrammar, in_a_structural_tag
from tests.support.schemas import INTEGER, NUMBER, array, string


def tag(begin, schema):
    return {"type": "tag", "begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": "</>"}


TAGS = [tag("<f=a>", INTEGER), tag("<f=ab>", array(INTEGER)), tag("@", {"type": "null"})]
LISTS = [{"type": "triggered_tags", "triggers": ["<f", "@"]}, {"type": "tags_with_separator", "separator": ","}]
COMMON = [
    kind | {"tags": TAGS, "at_least_one": at_least_one, "stop_after_first": only_one}
    for kind, at_least_one, only_one in itertools.product(LISTS, [False, True], [False, True])
]


@pytest.mark.parametrize("structure", [TAGS[0], *COMMON])
def test_the_common_tags_mean_in_lark_what_they_mean_to_xgrammar(structure):
    ours, theirs = (byte_grammars().compile(GrammarSource(structure=s)) for s in (structure, for_xgrammar(structure)))
    assert (bool(ours.compiled.grammar.lark), bool(theirs.compiled.grammar.lark)) == (True, False)
    pieces = ["<f=a>1</>", "<f=ab>[2]</>", "@null</>", ",", "<", "<f", "text\n", "<f=a>[]</>"]
    texts = ["".join(parts) for count in range(4) for parts in itertools.product(pieces, repeat=count)]
    assert list(filter(ours.allows, texts)) == list(filter(theirs.allows, texts)) != []


def test_a_schema_in_a_common_tag_has_its_full_meaning():
    language = byte_grammars().compile(GrammarSource(structure=tag("<a>", string(maxLength=3))))
    assert language.allows(r'<a>"\"a\n"</>')
    with pytest.raises(GrammarError, match="the tag '<a>': the keyword 'uniqueItems' at #"):
        byte_grammars().compile(GrammarSource(structure=tag("<a>", array(INTEGER, uniqueItems=True))))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (array({"enum": [1, 2]}, uniqueItems=True), "'uniqueItems'"),
        (string(pattern="^a+b+$", maxLength=3), "'maxLength'"),
        (string(pattern="^(?!a)[ab]$"), "'pattern'"),
        (NUMBER | {"multipleOf": 0.5}, "'multipleOf'"),
    ],
)
def test_a_structural_tag_refuses_what_xgrammar_cannot_enforce(schema, named):
    with pytest.raises(GrammarError, match=named):
        in_a_structural_tag(schema)


def test_a_string_in_a_structural_tag_keeps_its_escapes_and_its_pattern_may_match_anywhere():
    assert in_a_structural_tag(string(minLength=1)).allows(json.dumps('Buy "oat" milk\nCall home'))
    assert in_a_structural_tag(string(pattern=r"\S")).allows('"Water the plants"')
    [warning] = in_a_structural_tag(string(maxLength=5)).warnings
    assert "'maxLength' at # can have no quotes" in warning


def test_an_answer_may_keep_to_either_engine():
    source = GrammarSource("start: value", {"value": SchemaRule(array(INTEGER))}, {"type": "regex", "pattern": r"\[a+"})
    language = byte_grammars().compile(source)
    assert [language.allows(text) for text in ("[1]", "[aa", "[a]", "[1")] == [True, True, False, False]
    assert {language.sentence(random.Random(seed))[1] == "a" for seed in range(20)} == {True, False}
