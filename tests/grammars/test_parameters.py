"""Arguments in the notations that are not JSON: between tags, or with a delimiter for quotes."""

import numpy as np
import pytest

from outrider.grammars.source import GrammarSource, SchemaRule, TaggedParameters
from tests.support.grammars import byte_grammars, schema_language
from tests.support.schemas import INTEGER, STRING

TAGS = TaggedParameters("<parameter=", [">\n", ">"], "\n</parameter>")
SCHEMA = {
    "type": "object",
    "properties": {
        "text": STRING,
        "code": STRING | {"pattern": "^a", "maxLength": 3},
        "count": {"type": ["integer", "null"]},
        "minutes": INTEGER | {"multipleOf": 15},
        "either": {"anyOf": [STRING, {"type": "array", "items": INTEGER}, {"type": "boolean"}]},
    },
    "required": ["text"],
    "additionalProperties": INTEGER,
}


def tagged(tags=TAGS):
    rule = SchemaRule(SCHEMA, any_order=True, parameters=tags)
    return byte_grammars().compile(GrammarSource('start: arguments WS "</function>"', {"arguments": rule}))


def call(**arguments):
    return "".join(f"\n<parameter={name}>\n{text}\n</parameter>" for name, text in arguments.items()) + "\n</function>"


def test_a_tagged_string_is_any_text_up_to_its_end():
    language = tagged()
    for text in ("", 'if a < b:\n\tprint("é\\n")\n', "</function>", "\n</paramete", "5"):
        assert language.allows(call(count=1, text=text))
    assert not language.allows(call(text="a\n</parameter>b"))
    assert not language.allows(call(count=1))
    assert language.allows("<parameter=text>\nx</parameter><parameter=code>\nabc</parameter></function>")


def test_tagged_values_keep_to_their_schemas():
    language = tagged()
    valid = [{"code": 'a"'}, {"count": None}, {"count": "null"}, {"minutes": 45}, {"other": 1}]
    valid += [{"either": text} for text in ("[1, 2]", "[a]", "True", "true story", "5")]
    invalid = [{"code": "b"}, {"code": "abcd"}, {"count": 1.5}, {"minutes": 40}, {"other": "x"}, {"either": '["a"]'}]
    assert [given for given in valid + invalid if language.allows(call(text="x", **given))] == valid
    types = language.compiled.parameter_types["arguments"]
    assert (types.of("count"), types.of("other")) == ({"integer", "null"}, {"integer"})


def test_a_format_may_say_which_values_are_strings():
    language = tagged(TaggedParameters("<p name=", [" string>"], "</p>", after_name_of_json=[" json>"]))
    start = "<p name=text string>x</p>"
    assert language.allows(start + '<p name=either string>["a"]</p></function>')
    assert language.allows(start + "<p name=either json>[1]</p></function>")
    assert not language.allows(start + "<p name=either json>x</p></function>")


def test_strings_may_stand_between_delimiters():
    language = schema_language(SCHEMA, any_order=True, quote="<q>")
    assert language.allows('{count:None,text:<q>a "b",\n}<q>,either:[1,2],an other:3}')
    assert not language.allows('{text:"a"}')
    assert not language.allows("{text:<q>a<q>,count:<q>1<q>}")


def test_a_string_may_be_bounded_at_a_million_characters():
    schema = {"properties": {"text": {"type": ["string", "integer"], "minLength": 2, "maxLength": 10**6}}}
    language = schema_language(schema, parameters=TAGS)
    texts = ["ab", "1.5", "7", "a", "a\n</parameter>", "ab\n</parameter>"]
    assert [text for text in texts if language.allows(f"<parameter=text>\n{text}\n</parameter>")] == texts[:3]
    assert schema_language(schema, quote="<q>").allows("{text:<q>ab<q>}")


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"pattern": r"\S", "maxLength": 500},
        STRING | {"pattern": r"\S", "maxLength": 10**5},
        {"type": ["string", "array"], "maxLength": 4096},
        {"anyOf": [STRING | {"maxLength": 10**5}, {"const": ""}]},
        {"anyOf": [INTEGER | {"multipleOf": 7}, STRING]},
    ],
)
def test_a_string_beside_other_rules_is_followed_to_its_end(schema):
    language = schema_language({"properties": {"a": schema}}, parameters=TAGS, strict=False)
    for text in ("Hello world", "14"):
        matcher = language.start()
        for byte in f"<parameter=a>\n{text}\n</parameter>".encode():
            matcher.fill_next_token_bitmask(np.zeros((1, 9), np.int32))
            assert matcher.accept_token(byte)
