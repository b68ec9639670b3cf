"""Whatever a schema's grammar can write, an independent validator accepts."""

import json
import math
import random

import jsonschema
import numpy as np
import pytest

from outrider.decoding.guide import Guide
from outrider.decoding.matchers import Matchers
from outrider.grammars.build import Builder
from outrider.grammars.schema import GrammarError
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Grammar, Reasoning
from tests.support.schemas import INTEGER, SCHEMAS, STRING, obj

PIECES = [*(bytes([byte]) for byte in range(128)), "é".encode(), b"<|im_start|>", b"<|im_end|>"]
VOCABULARY = Vocabulary(PIECES, frozenset({129, 130}), frozenset({130}))
AWKWARD = [
    {"minimum": 3},
    {"type": "string", "pattern": r"^[A-Z]{2}(-\d+)?$"},
    {"type": "string", "pattern": r"^-?(0|[1-9]\d*)(\.\d+)?[)?]$"},
    {"type": "string", "pattern": r"^\d{2}T(?:[01]\d:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?:Z))$", "format": "date-time"},
    {"type": "string", "pattern": "^[a-z_]+$", "minLength": 2, "maxLength": 4},
    {"type": "string", "format": "password", "minLength": 3},
    {"type": "string", "format": "email", "maxLength": 254},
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
    obj(**{"not": INTEGER, "uniqueItems": STRING}),
    obj(children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
]


def build(schema):
    return Builder(VOCABULARY).build({"type": "json_schema", "json_schema": schema})


@pytest.mark.parametrize("schema", [*SCHEMAS.values(), *AWKWARD], ids=lambda schema: json.dumps(schema)[:60])
def test_random_sentences_are_valid(schema):
    grammar, matchers, rng, ended = Grammar(compressed=build(schema)), Matchers(VOCABULARY), random.Random(0), 0
    weights = np.array(
        [0.3 if piece.isspace() else 12 if piece in b'"]},@.a' or i == 130 else 1 for i, piece in enumerate(PIECES)]
    )
    for _ in range(30):
        guide, tokens = Guide(VOCABULARY, Reasoning(), matchers.start(grammar)), []
        while not guide.ended and len(tokens) < 500:
            allowed = guide.mask()
            assert not allowed[129]
            tokens += rng.choices(range(len(PIECES)), (weights * allowed).tolist())
            assert guide.push(tokens[-1])
        if guide.ended:
            jsonschema.validate(json.loads(VOCABULARY.spell(tokens[:-1])), schema, jsonschema.Draft202012Validator)
            ended += 1
    assert ended > 20


def test_the_keywords_of_older_drafts():
    old = {"type": "array", "items": [{"minimum": 0, "exclusiveMinimum": True}], "additionalItems": False}
    assert build(old) == build({"type": "array", "prefixItems": [{"exclusiveMinimum": 0}], "items": False})


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else INTEGER


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (obj(a={"type": "array", "uniqueItems": True}), "'uniqueItems' at #/properties/a"),
        ({"not": STRING}, "'not'"),
        ({"if": STRING, "then": {"maxLength": 1}}, "'if'"),
        ({"type": "array", "contains": STRING}, "'contains'"),
        ({"dependentRequired": {"a": ["b"]}}, "'dependentRequired'"),
        ({"allOf": [{"minimum": 1}, {"minimum": 2}]}, "'allOf'"),
        ({"allOf": [obj(a=STRING), {"properties": {"b": STRING}}]}, "'allOf'"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "'oneOf'"),
        ({"type": "number", "multipleOf": 0.5}, "'multipleOf'"),
        ({"type": "integer", "multipleOf": 5, "minimum": 1}, "'multipleOf'"),
        ({"type": "number", "minimum": 1e-9, "maximum": 2e-9}, "'maximum'"),
        ({"type": "string", "pattern": "^(?!a)[ab]$"}, "'pattern'"),
        ({"type": "string", "pattern": '^a"b$'}, "'pattern'"),
        ({"type": "string", "pattern": "(a"}, "'pattern'"),
        ({"type": "string", "pattern": "^a+b+$", "maxLength": 3}, "'maxLength'"),
        ({"type": "string", "pattern": '^a{450}"$'}, "'pattern'"),
        ({"type": "string", "pattern": "a^b"}, "'pattern'"),
        ({"enum": [12345678901234567890]}, "'enum'"),
        ({"type": "string", "format": "email", "maxLength": 9}, "'maxLength'"),
        ({"type": "string", "format": "date", "maxLength": 9}, "'format'"),
        ({"patternProperties": {"^a": INTEGER}, "properties": {"a": STRING}}, "'patternProperties'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"$ref": "other.json"}, "'\\$ref'"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"type": "text"}, "invalid at \\$.type"),
        ({"type": "string", "enum": [1]}, "allows no value"),
        (nested(40), "too deep"),
        *(({"type": kind, "minimum": 10**400}, "'minimum' at #") for kind in ("number", "integer")),
        ({"type": "integer", "exclusiveMaximum": -math.inf}, "'exclusiveMaximum' at #"),
        ({"type": "number", "maximum": math.nan}, "'maximum' at #"),
        ({"type": "integer", "minimum": 2**63}, "'minimum' at #"),
        ({"type": "array", "minItems": 10**400}, "'minItems' at #"),
        ({"$ref": "#/title", "title": "text"}, "the schema at #/title is invalid"),
        ({"$ref": "#/parts/a", "parts": {"a": {"properties": 1}}}, "the schema at #/parts/a is invalid"),
        ({"enum": ["a"], "$ref": "#/missing"}, "cannot be used"),
        ({"enum": ["a"], "pattern": "(a"}, "cannot be used"),
        ({"enum": [math.inf], "multipleOf": 0.5}, "cannot be used"),
        ({"properties": {"a": {"enum": [1], "$ref": "#/x"}}, "x": 5}, "cannot be used"),
        ({"type": "string", "pattern": "a{99999999999}"}, "'pattern'"),
        ({"type": "string", "pattern": "(?a)(?u)a"}, "'pattern'"),
    ],
)
def test_what_cannot_be_enforced_is_named(schema, named):
    with pytest.raises(GrammarError, match=named):
        build(schema)
