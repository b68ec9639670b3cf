"""Converts a subschema's own keywords to shapes, for drafts 4 to 2020-12.

`normal_form.py` handles the keywords that combine schemas.
"""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outrider.grammars.document import Subschema
from outrider.grammars.patterns import Pattern, PatternError, read_pattern
from outrider.grammars.shapes import (
    ANYTHING,
    KINDS,
    NOTHING,
    Bound,
    Contains,
    KeyRules,
    Likelihood,
    Node,
    Shape,
    exact,
    gap,
    kind_of,
    tightest_high,
)
from outrider.grammars.source import GrammarError
from outrider.grammars.string_formats import FORMATS, LONGEST_HOSTNAME

NodeOf = Callable[[Subschema], Node]

_LONGEST = 2**31  # no output has this many characters, items or keys
_KEYWORDS = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        "properties",
        "patternProperties",
        "additionalProperties",
        "propertyNames",
        "required",
        "minProperties",
        "maxProperties",
    },
}


def own_shapes(subschema: Subschema, node_of: NodeOf) -> list[Shape]:
    keywords = subschema.keywords
    if "type" in keywords:
        types = keywords["type"] if isinstance(keywords["type"], list) else [keywords["type"]]
        likelihoods = {"number" if name == "integer" else name: Likelihood.MEANT for name in types}
    else:
        types = []
        meant = [kind for kind, own in _KEYWORDS.items() if not own.isdisjoint(keywords)]
        others = Likelihood.UNLIKELY if meant else Likelihood.NEUTRAL
        likelihoods = dict.fromkeys(KINDS, others) | dict.fromkeys(meant, Likelihood.MEANT)

    shapes = []
    pointers = dict.fromkeys(keywords, subschema.pointer)
    for kind, likelihood in likelihoods.items():
        fields: dict[str, Any]
        match kind:
            case "null":
                fields = {"values": (None,)}
            case "boolean":
                fields = {"values": (True, False)}
            case "number":
                fields = _number(keywords) | {"integer": "integer" in types and "number" not in types}
            case "string":
                fields = _string(subschema)
            case "array":
                fields = _sizes(subschema, "Items") | _array(subschema, node_of)
            case _:
                fields = _sizes(subschema, "Properties") | _object(subschema, node_of)
        shapes.append(Shape(kind, likelihood, pointers=pointers, **fields))
    if keywords.get("required") is True:
        reason = "it must be a list of names, in the object's own schema"
        return with_gap(shapes, gap("required", subschema.pointer, reason))
    return shapes


def with_gap(shapes: list[Shape], message: str) -> list[Shape]:
    return [replace(shape, gaps=(*shape.gaps, message)) for shape in shapes]


def constant_shapes(subschema: Subschema, keyword: str) -> list[Shape]:
    """Returns the shapes of `enum` or `const`. A constant array or object becomes a shape with constant members."""
    constants = subschema.keywords["enum"] if keyword == "enum" else [subschema.keywords["const"]]
    scalars: dict[str, list[Any]] = {}
    shapes = []
    for index, value in enumerate(constants):
        if isinstance(value, float) and not math.isfinite(value):
            raise GrammarError(f"the keyword {keyword!r} at {subschema.pointer} has a number beyond a 64-bit float")
        if not isinstance(value, list | dict):
            scalars.setdefault(kind_of(value), []).append(value)
            continue
        if isinstance(value, list) and subschema.keywords.get("uniqueItems") and _has_repeats(value):
            continue
        members: dict[Any, Node] = {
            key: (Subschema(f"{subschema.pointer}/{keyword}/{index}/{position}", {"const": member}),)
            for position, (key, member) in enumerate(value.items() if isinstance(value, dict) else enumerate(value))
        }
        if isinstance(value, list):
            shape = Shape("array", prefix=tuple(members.values()), min_size=len(value), max_size=len(value))
        else:
            rules = KeyRules(members, additional=NOTHING)
            shape = Shape("object", key_rules=(rules,), required=tuple(value), listed=tuple(value))
        shapes.append(replace(shape, likelihood=Likelihood.MEANT))
    return shapes + [Shape(kind, Likelihood.MEANT, values=tuple(dict.fromkeys(own))) for kind, own in scalars.items()]


def _has_repeats(items: list[Any]) -> bool:
    return len({json.dumps(item, sort_keys=True) for item in items}) < len(items)


def _sizes(subschema: Subschema, unit: str) -> dict[str, Any]:
    least, most = subschema.keywords.get(f"min{unit}", 0), subschema.keywords.get(f"max{unit}", _LONGEST)
    if least >= _LONGEST:
        raise GrammarError(gap(f"min{unit}", subschema.pointer, "no output can be that long"))
    return {"min_size": int(least), "max_size": int(most) if most < _LONGEST else None}


def _number(keywords: dict[str, Any]) -> dict[str, Any]:
    def bounds(inclusive: str, exclusive: str) -> list[Bound]:
        found = [Bound(exact(keywords[inclusive]), keywords.get(exclusive) is True)] if inclusive in keywords else []
        if not isinstance(keywords.get(exclusive, False), bool):  # in draft 4 it is a flag
            found.append(Bound(exact(keywords[exclusive]), True))
        return found

    return {
        "low": max(bounds("minimum", "exclusiveMinimum"), default=None),
        "high": tightest_high(bounds("maximum", "exclusiveMaximum")),
        "step": exact(keywords["multipleOf"]) if "multipleOf" in keywords else None,
    }


def _string(subschema: Subschema) -> dict[str, Any]:
    keywords = subschema.keywords
    sizes = _sizes(subschema, "Length")
    patterns: list[Pattern] = []
    gaps = []
    if "pattern" in keywords:
        try:
            patterns.append(read_pattern(keywords["pattern"]))
        except PatternError as error:
            gaps.append(gap("pattern", subschema.pointer, str(error)))
    if keywords.get("format") in FORMATS and keywords.keys().isdisjoint({"enum", "const"}):
        patterns.append(replace(read_pattern(FORMATS[keywords["format"]]), format=keywords["format"]))
        if keywords["format"] == "hostname" and (sizes["max_size"] is None or sizes["max_size"] > LONGEST_HOSTNAME):
            sizes["max_size"] = LONGEST_HOSTNAME
    return sizes | {"patterns": tuple(patterns), "gaps": tuple(gaps)}


def _array(subschema: Subschema, node_of: NodeOf) -> dict[str, Any]:
    keywords = subschema.keywords
    # Before 2020-12, a list under `items` is the prefix.
    prefix, rest = ("items", "additionalItems") if isinstance(keywords.get("items"), list) else ("prefixItems", "items")
    fields = {
        "prefix": tuple(node_of(subschema.child(prefix, index)) for index in range(len(keywords.get(prefix, ())))),
        "items": node_of(subschema.child(rest)) if rest in keywords else None,
        "unique": keywords.get("uniqueItems", False) and keywords.keys().isdisjoint({"enum", "const"}),
    }
    least, most = int(keywords.get("minContains", 1)), keywords.get("maxContains")
    if "contains" in keywords and (least or most is not None):
        fields["contains"] = (
            Contains(node_of(subschema.child("contains")), least, None if most is None else int(most)),
        )
    return fields


def _object(subschema: Subschema, node_of: NodeOf) -> dict[str, Any]:
    keywords = subschema.keywords
    properties = {name: node_of(subschema.child("properties", name)) for name in keywords.get("properties", ())}
    additional = node_of(subschema.child("additionalProperties")) if "additionalProperties" in keywords else None
    patterns, gaps = [], []
    for source in keywords.get("patternProperties", ()):
        try:
            patterns.append((read_pattern(source), node_of(subschema.child("patternProperties", source))))
        except PatternError as error:
            gaps.append(gap("patternProperties", subschema.pointer, str(error)))
            additional = ANYTHING  # any key might match the pattern that could not be read
    required = tuple(dict.fromkeys(keywords["required"])) if isinstance(keywords.get("required"), list) else ()
    has_rules = properties or patterns or additional is not None
    return {
        "gaps": tuple(gaps),
        "key_rules": (KeyRules(properties, tuple(patterns), additional),) if has_rules else (),
        "key_names": node_of(subschema.child("propertyNames")) if "propertyNames" in keywords else ANYTHING,
        "required": required,
        "listed": tuple(dict.fromkeys([*properties, *required])),
        "lists_keys": bool(properties or patterns),
        "invites_keys": additional not in (None, NOTHING),
    }
