"""A schema's grammar has JSON Schema's own meaning, or says what it leaves out."""

import json
import math
import random
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, HttpUrl

from outrider.grammars.source import GrammarError
from tests.support.grammars import in_a_structural_tag, schema_language
from tests.support.schemas import INTEGER, NUMBER, SCHEMAS, STRING, ZOD_EMAIL, array, obj, string

AWKWARD = [
    {"minimum": 3},
    {"type": "string", "pattern": r"^[A-Z]{2}(-\d+)?$"},
    {"type": "string", "pattern": r"^-?(0|[1-9]\d*)(\.\d+)?[)?]$"},
    {"type": "string", "pattern": r"^\d{2}T(?:[01]\d:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?:Z))$", "format": "date-time"},
    {"type": "string", "pattern": "^[a-z_]+$", "minLength": 2, "maxLength": 4},
    {"type": "string", "format": "password", "minLength": 3},
    {"type": "string", "format": "email", "maxLength": 254},
    {"type": "string", "format": "hostname"},
    {"anyOf": [{"not": {}}, INTEGER]},
    {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": False},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER, "required": ["a", "b"]},
    {"allOf": [{"properties": {name: INTEGER}, "required": [name]} for name in "ab"]},
    {"maxLength": 2},
    {"type": "object", "required": ["a"]},
    {"type": "object", "properties": {"a": INTEGER, "b": False}, "additionalProperties": True},
    {"type": "object", "patternProperties": {"^a+$": INTEGER}},
    {"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": INTEGER},
    {"type": "array", "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [INTEGER, INTEGER], "maxItems": 1, "uniqueItems": False},
    {"type": "string", "pattern": "^[^a]{2}$", "maxLength": 5},
    {"type": "integer", "anyOf": [{"maximum": -5}, {"minimum": 5}]},
    {"type": "integer", "maximum": 2**70},
    {"type": "array", "prefixItems": [INTEGER], "maxItems": 1.0},
    {"type": "array", "items": False, "maxItems": 10**400},
    {"type": "number", "minimum": 1.5, "maximum": 1.5},
    {"enum": [1, 2, 3], "not": {"const": 2}},
    {"enum": [[1, {"a": None}], {"b": [True]}]},
    obj(**{"not": INTEGER, "uniqueItems": STRING}),
    obj(children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
]


@pytest.mark.parametrize("compile_schema", [schema_language, in_a_structural_tag])
@pytest.mark.parametrize("schema", [*SCHEMAS.values(), *AWKWARD], ids=lambda schema: json.dumps(schema)[:60])
def test_random_sentences_are_valid(schema, compile_schema):
    language, rng = compile_schema(schema), random.Random(0)
    sentences = list(filter(None, (language.sentence(rng, limit=1000) for _ in range(8))))
    for sentence in sentences:
        jsonschema.validate(json.loads(sentence), schema, jsonschema.Draft202012Validator)
    assert len(sentences) >= 4


class Everyday(BaseModel):
    page: HttpUrl = "http://a.b"
    sizes: set[Literal["s", "m", "l"]] = set()
    price: Annotated[float, Field(multiple_of=0.01, ge=0)] = 0
    code: Annotated[str, Field(pattern=r"^[a-z]+\d+$", max_length=4)] = "a1"
    amount: Annotated[str, Field(json_schema_extra={"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"})] = "0"


AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
MEANINGS = [  # a schema, valid values, invalid values
    (string(minLength=1), ['Buy "oat" milk\nCall home', "\\", "é😀"], [""]),
    (string(maxLength=3), ['"\n\\', "😀😀😀", "\x00"], ["abcd", "😀😀😀😀"]),
    (string(pattern=r"\S"), ["Water the plants", ' "a'], ["", " \n"]),
    (string(pattern="^a|b$"), ["ax", "xb"], ["xa", "bx", "b\n"]),
    (string(pattern=r"(^|/)a(\.|$)"), ["a", "x/a.y"], ["xa", "ab"]),
    (string(pattern='^a"b\\\\\n$'), ['a"b\\\n'], ["ab"]),
    (string(pattern=r"^(?=.*\d)(?!.*x).{3,}$"), ["ab1"], ["abc", "ax1", "a1"]),
    (string(pattern=r"^(?<word>\p{L}+)\u{21}[\w-.]$"), ["Zoë!-", "名前!a"], ["a1!-"]),
    (string(pattern=r"(?i)^ab[^c]$"), ["aBd"], ["abC"]),
    (string(pattern=r"^[+-\d][\s-_\-]$"), ["5_", "+-", "- "], [",_", "5A"]),
    ({"enum": [[1, 1], [1, 2]], "uniqueItems": True}, [[1, 2]], [[1, 1]]),
    (NUMBER | {"anyOf": [{"enum": [0.5, 1]}, {"multipleOf": 3}]}, [1.0, 1, 3.0, 9], [2, 3.5]),
    ({"patternProperties": dict.fromkeys("abc", INTEGER)}, [{"abc": 1}], [{"abc": "x"}]),
    (string(pattern="^a+b+$", maxLength=3), ["aab", "ab"], ["aabb"]),
    (string(format="email", pattern=ZOD_EMAIL), ["o'neil+x@mail.example.org"], [".a@b.cd", "a..b@c.de"]),
    (string(format="email"), ["first.last+tag@sub-domain.example.co.uk"], ["a@", "a b@c.d"]),
    (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-31", "2023-02-29", "1900-02-29", "2023-04-31"]),
    (string(format="date", pattern="^2023"), ["2023-01-31"], ["2024-01-31", "2023x"]),
    (string(format="date-time"), ["2023-01-31T23:59:59.123+05:30"], ["2023-01-31T24:00:00Z", "2023-01-31"]),
    (string(format="hostname"), ["localhost", "a-1.example.org"], ["-a.b", "a." * 127 + "a"]),
    (string(format="duration"), ["P1Y2D", "PT1H30S", "P2W"], ["P", "PT"]),
    (string(format="ipv6"), ["::", "2001:db8::1", "::ffff:1.2.3.4", "1:2:3:4:5:6:7::"], ["1::2::3", "1:2:3"]),
    (string(format="uri"), ["urn:isbn:1", "https://u:p@[::1]:80/a%20b?c=d&e#f", "file:///a"], ["a b:c", "/a"]),
    (
        Everyday.model_json_schema(),
        [
            {
                "page": "http://example.org:8080/menu",
                "sizes": ["l", "s"],
                "price": 19.99,
                "code": "ab12",
                "amount": "1.5",
            }
        ],
        [{"sizes": ["s", "s"]}, {"price": 0.001}, {"code": "abc12"}, {"amount": "."}],
    ),
    (NUMBER | {"minimum": 1e-9, "maximum": 2e-9}, [1.5e-9, 2e-9], [2.1e-9, 0]),
    (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [1e-30, 0.1234567890123], [0, 0.0, 1, 1.0, -0.5]),
    (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, [1e30], [0]),
    (NUMBER | {"multipleOf": 0.25}, [2.0, 1.5, -0.75, 3], [0.2, 1.125]),
    (NUMBER | {"multipleOf": 2.5}, [2.5, 10, 107.5], [2, 101]),
    (NUMBER | {"multipleOf": 0.3, "minimum": 0, "maximum": 3}, [0.9, 3], [1, 3.3]),
    (INTEGER | {"multipleOf": 60, "minimum": 1}, [60, 86400], [0, 90]),
    (INTEGER | {"minimum": 2**63}, [2**63, 10**30], [2**63 - 1]),
    ({"enum": [12345678901234567890, 1.0, "é"]}, [12345678901234567890, 1, 1.0, "é"], [True, 2]),
    ({"oneOf": [INTEGER, NUMBER]}, [1.5], [1, 1.0]),
    ({"oneOf": [string(maxLength=2), string(pattern="^a")]}, ["b", "abc"], ["ab", "bcd"]),
    (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    ({"oneOf": [array(STRING), array(INTEGER)]}, [["a"], [1, 2]], [[], ["a", 1]]),
    ({"oneOf": [{"additionalProperties": STRING}, {"additionalProperties": INTEGER}]}, [{"a": 1}], [{}]),
    ({"not": {"enum": ["a", 2, None]}}, ["b", 2.5, 3, [1]], ["a", 2, None]),
    (AB | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
    (AB | {"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    (AB | {"dependentSchemas": {"a": {"maxProperties": 1}}}, [{"a": 1}], [{"a": 1, "b": 1}]),
    (AB | {"additionalProperties": STRING}, [{"a": 1, "ab": "x", "": "y"}], [{"a": "x"}, {"c": 1}]),
    (AB | {"patternProperties": {"^a": {"minimum": 5}}}, [{"a": 5, "ax": 6}], [{"a": 4}, {"ax": 4}]),
    (AB | {"minProperties": 2}, [{"a": 1, "b": 1}], [{"a": 1}]),
    ({"allOf": [AB], "unevaluatedProperties": STRING}, [{"a": 1, "c": "x"}], [{"c": 1}]),
    ({"allOf": [{"minimum": 1}, {"minimum": 2}]}, [2], [1]),
    (array(INTEGER, contains={"const": 0}, maxContains=1), [[1, 0, 2]], [[], [1], [0, 0]]),
    (array([STRING], additionalItems=INTEGER), [[], ["a", 1]], [[1], ["a", "b"]]),
    ({"$id": "http://a.b/c", "$ref": "d#e", "$defs": {"x": {"$id": "d", "$anchor": "e"} | INTEGER}}, [1], ["a"]),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), MEANINGS, ids=[json.dumps(row[0])[:60] for row in MEANINGS])
@pytest.mark.parametrize("any_order", [False, True])
def test_keywords_mean_what_json_schema_says(schema, valid, invalid, any_order):
    language = schema_language(schema, any_order=any_order)
    for options in ({}, {"ensure_ascii": False, "indent": 4}, {"separators": ",:"}):
        assert [value for value in valid + invalid if language.allows(json.dumps(value, **options))] == valid


def test_keys_come_in_any_order_only_if_asked_and_never_twice():
    schema = obj(start=INTEGER, count=INTEGER)
    assert not schema_language(schema).allows('{"count": 1, "start": 2}')
    language = schema_language(schema, any_order=True)
    assert language.allows('{"count": 1, "start": 2}')
    assert not language.allows('{"count": 1}')
    assert not language.allows('{"count": 1, "start": 2, "count": 3}')


@pytest.mark.parametrize("any_order", [False, True])
def test_an_object_may_have_thousands_of_properties(any_order):
    schema = {"properties": {f"k{index}": INTEGER for index in range(3000)}, "required": ["k2999"]}
    language = schema_language(schema, any_order=any_order)
    assert language.allows('{"k5": 1, "k2000": 2, "k2999": 3}')
    assert language.allows('{"k2999": 3, "k2000": 2}') == any_order
    assert not language.allows('{"k5": 1}')


def test_a_listed_key_cannot_be_spelled_as_an_unlisted_one():
    language = schema_language({"properties": {"a/é": INTEGER}, "additionalProperties": True})
    assert language.allows('{"a/è": "x"}')
    assert not any(language.allows(f'{{"{key}": "x"}}') for key in ("a/é", r"\u0061/é", r"a\/é", r"a/\u00E9"))


def test_white_space_is_bounded():
    language = schema_language(array(INTEGER))
    assert language.allows("[1," + " " * 16 + "2]")
    assert not language.allows("[1," + " " * 17 + "2]")


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (obj(a=array(STRING, uniqueItems=True)), "'uniqueItems' at #/properties/a"),
        (array(STRING, contains={"const": "a"}, maxItems=3), "'contains' at #"),
        (NUMBER | {"multipleOf": 0.3}, "'multipleOf' at #"),
        (string(pattern=r"(a)\1"), "'pattern' at # .* back reference"),
        (string(pattern=r"\bword"), "'pattern' at # .* word boundary"),
        (string(pattern="[[:alpha:]]"), "'pattern' at # .* POSIX"),
        (string(pattern="(a"), "'pattern' at # .* not a valid"),
        (string(pattern="a{99999999999}"), "'pattern' at #"),
        (string(pattern="(?a)(?u)a"), "'pattern' at #"),
        ({"enum": ["a"], "pattern": "(a"}, "'pattern' at #"),
        ({"not": {"pattern": "(?<=a)b"}, "type": "string"}, "'pattern' at #/not"),
        ({"patternProperties": {"(a": INTEGER}}, "'patternProperties' at #"),
        ({"type": "object", "minProperties": 2}, "'minProperties' at #"),
        ({"oneOf": [{"properties": {key: INTEGER}, "type": "object"} for key in "ab"]}, "'oneOf' at #"),
        ({"oneOf": [{"allOf": [{"$ref": "#"}, AB]}]}, "'\\$ref' at # .* part of itself"),
        ({"enum": ["ab"], "pattern": "(?<=a+)b"}, "'pattern' at # .* lookbehind"),
        ({"$ref": "other.json"}, "'\\$ref' at #"),
        ({"$dynamicRef": "#a"}, "'\\$dynamicRef' at #"),
        ({"properties": {"a": {"required": True}}}, "'required' at #/properties/a"),
        ({"type": "object", "dependentRequired": {f"a{i}": [f"b{i}"] for i in range(9)}}, "more than 64 cases"),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_reported_if_not(schema, named):
    with pytest.raises(GrammarError, match=f"^the tool 't': the keyword .*{named}"):
        schema_language(schema, owner="the tool 't'")
    language = schema_language(schema, owner="the tool 't'", strict=False)
    assert language.warnings[0].startswith("the tool 't': the keyword")
    json.loads(language.sentence(random.Random(1), limit=5000))


def test_the_rest_of_a_schema_is_enforced_beside_a_warning():
    language = schema_language(array(INTEGER, uniqueItems=True, maxItems=2), strict=False)
    assert [language.allows(text) for text in ("[1, 1]", "[1, 2, 3]", '["a"]')] == [True, False, False]


def test_a_property_that_can_never_be_written_draws_a_warning_unless_that_is_meant():
    language = schema_language({"properties": {"a": string(pattern="/^a$/"), "b": False, "c": {"not": {}}}})
    assert language.warnings == ["the schema at #/properties/a allows no value, so it is never written"]


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize("keyword", ["anyOf", "allOf"])
def test_a_schema_that_is_reached_in_many_ways_is_read_once(keyword):
    levels = {f"{level}": {keyword: [reference(level + 1)] * 2} for level in range(40)} | {"40": obj(a=STRING)}
    assert schema_language(reference(0) | {"$defs": levels}).allows('{"a": ""}')


def test_the_search_for_a_value_does_not_try_every_path_through_a_cycle():
    operators = [reference(index) for index in range(20)]
    parts = {
        f"{index}": obj(op={"const": index}, of={"anyOf": [*operators, reference("group")]}) for index in range(20)
    }
    schema = {"anyOf": [*operators, INTEGER], "$defs": parts | {"group": obj(of={"$ref": "#"})}}
    assert schema_language(schema).allows('{"op": 3, "of": {"of": 1}}')


def test_warnings_are_bounded():
    schema = obj(**{f"{index}" + "k" * 1000: array(STRING, uniqueItems=True) for index in range(100)})
    warnings = schema_language(schema, strict=False).warnings
    assert (len(warnings), max(map(len, warnings)), warnings[-1]) == (33, 500, "and 68 more")


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"$ref": "#"}, "defined by itself"),
        (array(True, contains={}, maxItems=0), "allows no value"),
        ({"type": "text"}, "'type' at # is invalid"),
        ({"type": "string", "enum": [1]}, "at # allows no value"),
        (obj(a=obj(b=string(pattern="a^b"))), "at #/properties/a/properties/b allows no value"),
        (string(format="date", maxLength=9), "allows no value"),
        (obj(next={"$ref": "#"}), "allows no value"),
        (array({"enum": [1, 2]}, uniqueItems=True, minItems=3), "allows no value"),
        *(({"type": kind, "minimum": 10**400}, "'minimum' at #") for kind in ("number", "integer")),
        ({"type": "integer", "exclusiveMaximum": -math.inf}, "'exclusiveMaximum' at #"),
        ({"type": "number", "maximum": math.nan}, "'maximum' at #"),
        ({"type": "array", "minItems": 10**400}, "'minItems' at #"),
        ({"$ref": "#/title", "title": "text"}, "the schema at #/title is invalid"),
        ({"$ref": "#/parts/a", "parts": {"a": {"properties": 1}}}, "'properties' at #/parts/a is invalid"),
        ({"enum": [math.inf], "multipleOf": 0.5}, "'enum' at #"),
    ],
)
def test_a_schema_that_is_wrong_is_refused_even_if_not_strict(schema, named):
    with pytest.raises(GrammarError, match=named):
        schema_language(schema, strict=False)
