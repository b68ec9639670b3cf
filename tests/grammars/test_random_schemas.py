"""Schemas drawn at random, against an independent validator: in both directions."""

import itertools
import json
import random
import re
from fractions import Fraction

import pytest
from jsonschema import Draft202012Validator

from outrider.grammars.source import GrammarError
from tests.support.grammars import schema_language

KEYS = ["a", "ab", "b", 'q"/', "é"]
CHARACTERS = 'ab1 -"\\/\n\té😀'
PATTERNS = ["a", "^a", "b$", "^[ab]+$", r"\S", r"^\d+-?", '"', r"^[^\\]*$", "^(?!a).", "é|1{2}", r"^(a|b )*\n?b"]
NUMBERS = [0, 1, -1, 2, 7, 10, 12, 99, 100, -35, 1000, 0.5, -0.25, 1.5, 0.001, 12.75, 99.99, 1e-7, -2.5e-9, 3e20]


def text(rng):
    return "".join(rng.choices(CHARACTERS, k=rng.randrange(6)))


def scalar(rng):
    return rng.choice([None, True, False, text(rng), text(rng), rng.choice(NUMBERS), rng.choice(NUMBERS)])


def some(rng, chance, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < chance}


def draw(rng, depth, logic):
    """A schema, and a function that draws values which may well be valid for it."""
    kinds = ["string", "number", "enum", *(["array", "object", "object", "union"] if depth else [])]
    kind = rng.choice(kinds)
    if kind == "string":
        keywords = some(rng, 0.4, minLength=rng.randrange(3), maxLength=rng.randint(2, 5), pattern=rng.choice(PATTERNS))
        return {"type": "string"} | keywords, lambda: text(rng)
    if kind == "number":
        low, high = sorted(rng.sample(NUMBERS, 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        schema = {"type": rng.choice(["number", "integer"])} | some(rng, 0.5, **bounds)
        # A large float is whole, but no ordinary way to write an integer.
        return schema | some(rng, 0.2, multipleOf=rng.choice([2, 5, 7, 0.25])), lambda: rng.choice(NUMBERS[:-1])
    if kind == "enum":
        values = [scalar(rng) for _ in range(rng.randint(1, 4))]
        return {"enum": values}, lambda: rng.choice(values)
    if kind == "array":
        (first, first_value), (items, item) = draw(rng, depth - 1, logic), draw(rng, depth - 1, logic)
        schema = {"type": "array", "items": items}
        schema |= some(rng, 0.3, prefixItems=[first], minItems=rng.randrange(3), maxItems=rng.randint(1, 3))
        schema |= some(rng, 0.7 * ("enum" in items and "prefixItems" not in schema), uniqueItems=True)
        head = first_value if "prefixItems" in schema else item
        return schema, lambda: [head(), item(), item()][: rng.randrange(4)]
    if kind == "object":
        return draw_object(rng, depth, logic)
    parts = [draw(rng, depth - 1, logic) for _ in range(rng.randint(2, 3))]
    schemas = [schema for schema, _ in parts]
    options = [{"anyOf": schemas}]
    if logic:
        options += [{"oneOf": schemas}, {"allOf": schemas[:2]}, schemas[0] | {"not": schemas[1]}]
        options.append(dict(zip(["if", "then", "else"], schemas, strict=False)))
    return rng.choice(options), lambda: rng.choice(parts)[1]()


def draw_object(rng, depth, logic):
    listed = {key: draw(rng, depth - 1, logic) for key in rng.sample(KEYS, rng.randint(1, 4))}
    others, other = draw(rng, depth - 1, logic)
    required = [key for key in listed if rng.random() < 0.4]
    schema = {"type": "object", "properties": {key: own for key, (own, _) in listed.items()}, "required": required}
    schema |= some(rng, 0.25, minProperties=rng.randint(1, len(required) + 1), maxProperties=rng.randint(1, 4))
    schema |= some(rng, 0.2, dependentRequired={rng.choice(list(listed)): [rng.choice(list(listed))]})
    schema |= rng.choice([{"additionalProperties": others}, {"patternProperties": {"^x": others}}, {}])
    schema.setdefault("additionalProperties", False)
    if logic and rng.random() < 0.3:
        schema["oneOf"] = [{"required": [key]} for key in rng.sample(KEYS, 2)]

    def value():
        members = {key: own() for key, (_, own) in listed.items() if key in required or rng.random() < 0.6}
        return members | {key: other() for key in ("x", 'x"é') if rng.random() < 0.2}

    return schema, value


def shuffled(rng, value):
    if isinstance(value, dict):
        return {key: shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}
    return [shuffled(rng, item) for item in value] if isinstance(value, list) else value


def validator(schema):
    """Python's `$` would match before a last newline, and its classes are Unicode's."""
    in_python = json.dumps(schema)
    for pattern in PATTERNS:
        translated = "(?a)" + pattern.replace("$", r"\Z")
        in_python = in_python.replace(f'"pattern": {json.dumps(pattern)}', f'"pattern": {json.dumps(translated)}')
    return Draft202012Validator(json.loads(in_python))


def language_of(schema, any_order):
    """None if the schema allows no value."""
    try:
        language = schema_language(schema, strict=False, any_order=any_order)
    except GrammarError as error:
        assert "allows no value" in str(error)
        return None
    return language


@pytest.mark.parametrize("seed", range(4))
def test_a_value_is_allowed_just_if_it_is_valid(seed):
    rng, valid = random.Random(seed), 0
    for _ in range(60):
        (schema, draw_value), any_order = draw(rng, 2, logic=False), rng.random() < 0.5
        language, check = language_of(schema, any_order), validator(schema)
        for _ in range(15):
            value = shuffled(rng, draw_value()) if any_order else draw_value()
            written = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
            is_allowed = bool(language and language.allows(written))
            valid += check.is_valid(value)
            assert is_allowed == check.is_valid(value) or (is_allowed and language.warnings), (schema, written)
    assert valid > 250


@pytest.mark.parametrize("seed", range(4))
def test_nothing_invalid_is_allowed_and_there_is_no_dead_end(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(60):
        schema, draw_value = draw(rng, 2, logic=True)
        language, check = language_of(schema, any_order=rng.random() < 0.5), validator(schema)
        if not language or language.warnings:
            continue
        drawn = filter(language.allows, (json.dumps(draw_value()) for _ in range(10)))
        for written in itertools.chain(drawn, filter(None, (language.sentence(rng, 200) for _ in range(3)))):
            # The validator divides floats, and knows only ASCII's white space.
            if not re.search(r"\d[\d.]{15}|\\u(00a0|1680|20|3000|feff)", json.dumps(json.loads(written))):
                assert check.is_valid(json.loads(written)), (schema, written)
                checked += 1
    assert checked > 150


@pytest.mark.parametrize("seed", range(2))
def test_a_number_is_allowed_just_if_it_is_in_range(seed):
    rng = random.Random(seed)

    def number():
        return float(f"{rng.choice('+-')}{rng.choice([0, 1, 9, 10, 105, 199])}e{rng.choice([-9, -3, -1, 0, 1, 17])}")

    for _ in range(50):
        low, high = sorted([number(), number()])
        language = schema_language({"type": "number", "minimum": low, "maximum": high})
        for value in [low, high, *(number() for _ in range(20))]:
            for written in (repr(value), f"{value:.12f}", f"{value:.4E}" if value else "0"):
                expected = Fraction(repr(low)) <= Fraction(written) <= Fraction(repr(high))
                assert language.allows(written) == expected or not Fraction(written), (low, high, written)
