"""Rewriting a JSON schema into one that xgrammar enforces in full, or refusing it by keyword.

xgrammar ignores or weakens many keywords without an error. What comes out of here may allow less than the
schema does (properties in order, no unlisted ones), but never more.
"""

import itertools
import math
import re
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from referencing import Registry

from outrider.grammars.patterns import ENFORCED_FORMATS, STAND_INS, for_xgrammar, has_lookaround, within_length

Schema = dict[str, Any]

MAX_DEPTH = 32
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*_BOUNDS, "multipleOf"},
    "integer": {*_BOUNDS, "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {
        *("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
        *("patternProperties", "propertyNames"),
    },
    "boolean": set(),
    "null": set(),
}
_REFUSED = {
    *("not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_MEANINGFUL = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}.union(_REFUSED, *_KEYWORDS.values())


class GrammarError(Exception):
    pass


def _refuse(keyword: str, where: str, context: str = "") -> GrammarError:
    return GrammarError(f"the keyword {keyword!r} at {where} cannot be enforced{context}")


def _check(schema: Any, name: str) -> None:
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except SchemaError as error:
        raise GrammarError(f"{name} is invalid at {error.json_path}: {error.message}") from None


def _check_numbers(schema: Schema, where: str) -> None:
    """JSON puts no bound on a number. Python reads a large one as an integer of any size, or as infinity."""
    for keyword in (*_BOUNDS, "multipleOf"):
        if not abs(schema.get(keyword, 0)) <= sys.float_info.max:
            raise _refuse(keyword, where, ": it is beyond the range of a 64-bit float")
    for keyword in (keyword for keyword in _COUNTS if keyword in schema):
        schema[keyword] = int(schema[keyword])  # 1.0 is an integer too
        if schema[keyword] >= 2**31:
            if keyword.startswith("min"):
                raise _refuse(keyword, where, ": no output can be that long")
            del schema[keyword]  # which no output can reach


class Rewriter:
    def __init__(self, root: Schema | bool, spells: Callable[[str, str], bool]) -> None:
        """`spells(pattern, meant)` says whether xgrammar turns `pattern` into JSON strings that match `meant`."""
        root = _modern(root)
        _check(root, "the schema")
        self._root = root
        self._spells = spells
        self._validator = Draft202012Validator(root, registry=Registry())  # which fetches no remote reference
        self._checked = {"#"}
        self._names: dict[str, str] = {}
        self._definitions: Schema = {}

    def rewrite(self) -> Schema:
        return self._node(self._root, "#", 0) | {"$defs": self._definitions}

    def _allows(self, schema: Any, value: Any, where: str) -> bool:
        try:
            return self._validator.evolve(schema=schema).is_valid(value)
        except (MemoryError, RecursionError):
            raise
        except Exception as error:  # a '$ref' or a 'pattern' can be wrong in ways that the root's check does not see
            raise GrammarError(f"the schema at {where} cannot be used: {error}") from None

    def _node(self, node: Schema | bool, where: str, depth: int) -> Schema:
        if depth > MAX_DEPTH:
            raise GrammarError(f"the schema is too deep: it nests more than {MAX_DEPTH} levels")
        if node is False:
            raise GrammarError(f"the schema at {where} allows no value")
        schema = {} if node is True else {key: value for key, value in node.items() if key in _MEANINGFUL}
        _check_numbers(schema, where)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if "const" in schema or "enum" in schema:
            return self._enumeration(schema, where)
        for keyword in sorted(_REFUSED & schema.keys()):
            raise _refuse(keyword, where)

        if "$ref" in schema:
            reference = schema.pop("$ref")
            if not schema:
                return self._reference(reference, where)
            return self._node(_merged(self._resolve(reference, where), schema, "$ref", where), where, depth + 1)
        if "allOf" in schema:
            for branch in schema.pop("allOf"):
                schema = _merged(branch, schema, "allOf", where)
            return self._node(schema, where, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                alone = [branch for branch in schema.pop(keyword) if branch not in (False, {"not": {}})] or [False]
                branches = [_merged(branch, schema, keyword, where) for branch in alone]
                if keyword == "oneOf" and not all(
                    self._disjoint(*pair) for pair in itertools.combinations(branches, 2)
                ):
                    raise _refuse("oneOf", where, " unless types or a constant property tell its branches apart")
                return {"anyOf": [self._node(b, f"{where}/{keyword}/{i}", depth + 1) for i, b in enumerate(branches)]}

        kinds = _types(schema) or [
            kind for kind, keys in _KEYWORDS.items() if kind != "integer" and keys & schema.keys()
        ]
        typed = [self._typed(kind, schema, where, depth + 1) for kind in kinds]
        return {"anyOf": typed} if len(typed) > 1 else next(iter(typed), {})

    def _typed(self, kind: str, schema: Schema, where: str, depth: int) -> Schema:
        own = {"type": kind} | {key: value for key, value in schema.items() if key in _KEYWORDS[kind]}
        if kind == "string":
            return self._string(own, where)
        if kind == "array":
            return self._array(own, where, depth)
        return self._object(own, where, depth) if kind == "object" else _number(own, where)

    def _enumeration(self, schema: Schema, where: str) -> Schema:
        """Whatever else the schema says is settled by trying each value."""
        listed = [schema["const"]] if "const" in schema else schema["enum"]
        source = "const" if "const" in schema else "enum"
        others = {key: value for key, value in schema.items() if key != source}
        if any(type(value) is int and abs(value) >= 2**63 for value in listed):
            raise _refuse(source, where, " with an integer beyond 64 bits")
        if values := [value for value in listed if self._allows(others, value, where)]:
            return {"enum": values}
        raise GrammarError(f"the 'enum' or 'const' at {where} allows no value")

    def _string(self, schema: Schema, where: str) -> Schema:
        if schema.get("format") not in ENFORCED_FORMATS:
            schema.pop("format", None)
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength", math.inf)
        is_bounded = shortest > 0 or longest < math.inf
        if "pattern" not in schema and not ("format" in schema and is_bounded):
            return schema
        meant = schema.get("pattern", "")
        # Zod's pattern for an address has lookarounds, and xgrammar ignores the length of a format.
        stand_in = STAND_INS.get(schema.get("format", "")) if not meant or has_lookaround(meant) else None
        if not meant and not stand_in and "format" in schema:
            raise _refuse("format", where, " beside 'minLength' or 'maxLength'")
        try:
            pattern = within_length(stand_in or meant, shortest, longest) if is_bounded else stand_in or meant
            if pattern is None:
                raise _refuse(
                    "maxLength" if longest < math.inf else "minLength", where, " beside this pattern or format"
                )
            pattern = for_xgrammar(pattern)
        except (re.error, OverflowError, ValueError) as error:
            raise _refuse("pattern", where, f": {error}") from None
        if not self._spells(pattern, meant):
            raise _refuse("pattern", where, ": xgrammar would write strings that do not match it")
        return {"type": "string", "pattern": pattern}

    def _array(self, schema: Schema, where: str, depth: int) -> Schema:
        prefix = schema.pop("prefixItems", [])[: schema.get("maxItems")]
        if prefix:
            schema["prefixItems"] = [self._node(s, f"{where}/prefixItems/{i}", depth) for i, s in enumerate(prefix)]
        items = schema.get("items", len(prefix) < max(1, schema.get("minItems", 0)))
        return schema | {"items": items is not False and self._node(items, f"{where}/items", depth)}

    def _object(self, schema: Schema, where: str, depth: int) -> Schema:
        listed = schema.get("properties", {})
        others = schema.get("additionalProperties", not listed and "patternProperties" not in schema)
        properties = {name: value for name, value in listed.items() if value is not False}
        properties |= {
            name: listed.get(name, schema.get("additionalProperties", True)) for name in schema.get("required", [])
        }
        if schema.get("propertyNames") in (True, {}, {"type": "string"}):
            del schema["propertyNames"]
        if "propertyNames" in schema and "patternProperties" not in schema and (properties or others is False):
            names = schema["propertyNames"]
            if all(self._allows(names, name, where) for name in properties):  # then the listed keys will do
                del schema["propertyNames"]
                others = False
        keyed = [keyword for keyword in ("patternProperties", "propertyNames") if keyword in schema]
        if keyed and (listed or properties or len(keyed) + len(schema.get("patternProperties", "-")) > 2):
            raise _refuse(keyed[0], where, " beside other rules for the same object's keys")
        if schema.get("minProperties", 0) > max(1, len(properties)):  # keys could repeat
            raise _refuse("minProperties", where, " beyond the listed properties")

        if "propertyNames" in schema:
            names = _merged(schema["propertyNames"], {"type": "string"}, "propertyNames", where)
            schema["propertyNames"] = self._node(names, f"{where}/propertyNames", depth)
        for pattern, value in schema.pop("patternProperties", {}).items():
            pattern = self._string({"pattern": pattern}, f"{where}/patternProperties")["pattern"]
            schema["patternProperties"] = {pattern: self._node(value, f"{where}/patternProperties", depth)}
            others = False
        if properties:
            schema["properties"] = {k: self._node(v, f"{where}/properties/{k}", depth) for k, v in properties.items()}
        else:
            schema.pop("properties", None)
        # An unlisted key could spell a listed one again, with a value of the wrong kind.
        if others is False or any(value not in (True, {}, others) for value in listed.values()):
            return schema | {"additionalProperties": False}
        return schema | {"additionalProperties": self._node(others, f"{where}/additionalProperties", depth)}

    def _resolve(self, reference: str, where: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise _refuse("$ref", where, ": it must point into this schema, starting with '#/'")
        target: Any = self._root
        try:
            for part in unquote(reference).split("/")[1:]:
                target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"the '$ref' at {where} points to nothing: {reference}") from None
        if reference not in self._checked:  # it may lie under a keyword that the root's check passed over
            _check(target, f"the schema at {reference}")
            self._checked.add(reference)
        return target

    def _reference(self, reference: str, where: str) -> Schema:
        if reference not in self._names:
            name = self._names[reference] = f"d{len(self._names)}"
            self._definitions[name] = self._node(self._resolve(reference, where), reference, 0)
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _disjoint(self, one: Any, other: Any) -> bool:
        """Only if that is easy to see."""
        one, other = (self._resolve(s["$ref"], "#") if isinstance(s, dict) and "$ref" in s else s for s in (one, other))
        if not isinstance(one, dict) or not isinstance(other, dict):
            return False
        values = [[s["const"]] if "const" in s else s.get("enum") for s in (one, other)]
        if values[0] and values[1]:
            return not any(value in values[1] for value in values[0])
        kinds = [{"number" if kind == "integer" else kind for kind in _types(s)} for s in (one, other)]
        if all(kinds) and not kinds[0] & kinds[1]:
            return True
        shared = one.get("properties", {}).keys() & other.get("properties", {}).keys()
        required = shared & set(one.get("required", [])) & set(other.get("required", []))
        return kinds == [{"object"}] * 2 and any(
            self._disjoint(one["properties"][name], other["properties"][name]) for name in sorted(required)
        )


def _modern(node: Any) -> Any:
    """Tuples and exclusive bounds as drafts 4 to 7 write them, in today's keywords."""
    if isinstance(node, list):
        return [_modern(item) for item in node]
    if not isinstance(node, dict):
        return node
    data = ("enum", "const", "default", "examples")
    schema = {k: v if k in data else _modern(v) for k, v in node.items()}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if (
            isinstance(schema.get(exclusive), bool)
            and type(schema.get(bound)) in (int, float)
            and schema.pop(exclusive)
        ):
            schema[exclusive] = schema.pop(bound)
    return schema


def _types(schema: Schema) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else kinds


def _merged(branch: Schema | bool, siblings: Schema, keyword: str, where: str) -> Schema:
    """Both at once, where no keyword of one bears on a keyword of the other."""
    if branch is False:
        raise GrammarError(f"a branch of {keyword!r} at {where} allows no value")
    own = {} if branch is True else {key: value for key, value in branch.items() if key in _MEANINGFUL}
    both = [own, siblings]
    if not any(part.keys() & {"additionalProperties", "patternProperties"} for part in both):
        listed = [part.get("properties", {}) for part in both]
        if all(listed[0][name] == listed[1][name] for name in listed[0].keys() & listed[1].keys()) and any(listed):
            joined = {"properties": listed[1] | listed[0]}
            own, siblings = own | joined, {key: value for key, value in siblings.items() if key != "properties"}
    if all("required" in part for part in both):
        joined = {"required": list(dict.fromkeys(siblings["required"] + own["required"]))}
        own, siblings = own | joined, siblings | joined
    clashes = [key for key in own.keys() & siblings.keys() if own[key] != siblings[key]]
    for coupled in ({"properties", "patternProperties", "additionalProperties"}, {"items", "prefixItems"}):
        if coupled & own.keys() and coupled & siblings.keys():
            clashes += coupled & own.keys()
    if clashes:
        raise _refuse(keyword, where, f" where two of its parts constrain {min(clashes)!r}")
    return own | siblings


def _number(schema: Schema, where: str) -> Schema:
    if schema["type"] != "integer":
        low = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf))
        high = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf))
        if "multipleOf" in schema:
            raise _refuse("multipleOf", where, " on a number that need not be an integer")
        if high - low < 2e-6:  # xgrammar writes bounded numbers with six decimals
            if low == high and not schema.keys() & {"exclusiveMinimum", "exclusiveMaximum"}:
                return {"enum": [low]}
            raise _refuse("maximum", where, " so close to 'minimum'")
        return schema

    lows = [rounded(schema[key]) + step for key, rounded, step in _LOWER if key in schema]
    highs = [rounded(schema[key]) - step for key, rounded, step in _UPPER if key in schema]
    bounds = ({"minimum": max(*lows, 1 - 2**63)} if lows else {}) | (
        {"maximum": min(*highs, 2**63 - 1)} if highs else {}
    )
    if bounds.get("minimum", 0) >= 2**63 or bounds.get("maximum", 0) <= -(2**63):
        raise _refuse("minimum" if bounds.get("minimum", 0) > 0 else "maximum", where, " on an integer beyond 64 bits")
    step = schema.get("multipleOf", 1)
    if step == 1:
        return {"type": "integer", **bounds}
    if step == int(step) and not bounds and step <= 1024:
        return {"type": "integer", "multipleOf": int(step)}
    if step == int(step) and len(bounds) == 2:
        multiples = range(bounds["minimum"] + -bounds["minimum"] % int(step), bounds["maximum"] + 1, int(step))
        if multiples and not multiples[1000:]:
            return {"enum": list(multiples)}
    raise _refuse("multipleOf", where, ": it needs no bounds and at most 1024, or both and at most 1000 values")


_LOWER = [("minimum", math.ceil, 0), ("exclusiveMinimum", math.floor, 1)]
_UPPER = [("maximum", math.floor, 0), ("exclusiveMaximum", math.ceil, 1)]
