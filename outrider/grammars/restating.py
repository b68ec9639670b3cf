"""Rewrites the JSON schemas inside a structural tag with only the keywords that xgrammar fully enforces.

xgrammar ignores or weakens the others without an error. The result may allow less than the schema, but never more.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from outrider.grammars import regex
from outrider.grammars.cases import Cases, string_regex
from outrider.grammars.emptiness import TooComplexError, has_text
from outrider.grammars.lark import as_json, as_unescaped
from outrider.grammars.numbers import bounds_of, step_of
from outrider.grammars.patterns import read_pattern
from outrider.grammars.regex import ANY_TEXT, Characters, Choice, Complement, Concatenation, Regex, Repeat
from outrider.grammars.schemas import check_has_value
from outrider.grammars.shapes import Node, Shape
from outrider.grammars.source import GrammarError

Schema = dict[str, Any]

_MAX_WHITE_SPACE = 16  # the longest run, so that a model cannot stall in white space
_MAX_INTEGER = 2**63 - 1
_COMMON_FORMS = {
    "email": r"^[A-Za-z0-9]{1,24}([._-][A-Za-z0-9]{1,24}){0,2}@([A-Za-z0-9]{1,24}\.){1,2}[a-z]{2,8}$",
    "hostname": r"^([A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?\.){0,5}[A-Za-z0-9]{1,40}$",
    "uri": r"^https?://[a-z0-9][a-z0-9.-]{0,39}(:\d{1,5})?(/[A-Za-z0-9._~/?=&-]{0,79})?$",
}
"""The common values of each format, for a schema that combines the format with a length or a pattern."""


def enforceable(structure: Any, warnings: list[str]) -> Any:
    """Returns the structure with its schemas rewritten. It adds a warning wherever that excludes an ordinary value."""
    if isinstance(structure, list):
        return [enforceable(item, warnings) for item in structure]
    if not isinstance(structure, dict):
        return structure
    if structure.get("type") != "json_schema":
        return {key: enforceable(value, warnings) for key, value in structure.items()}
    is_json = structure.get("style", "json") == "json"
    schema = _Restatement(structure.get("json_schema"), is_json, warnings).schema()
    return structure | {"json_schema": schema, "max_whitespace_cnt": _MAX_WHITE_SPACE}


def _refusal(shape: Shape, *keywords: str) -> GrammarError:
    keyword = next((keyword for keyword in keywords if keyword in shape.pointers), keywords[0])
    return GrammarError(shape.gap(keyword, "xgrammar, which follows structural tags, cannot do so in this case"))


class _Restatement:
    def __init__(self, schema: Any, is_json: bool, warnings: list[str]) -> None:
        self._cases = Cases(schema)
        self._is_json = is_json
        self._spelling = as_json if is_json else as_unescaped
        self._warnings = warnings
        self._visited: set[Node] = set()
        self._names: dict[Node, str] = {}
        self._done: dict[Node, Schema] = {}

    def schema(self) -> Schema:
        check_has_value(self._cases)
        root = self._node(self._cases.root)
        return root | {"$defs": {name: self._done[node] for node, name in self._names.items()}}

    def _node(self, node: Node) -> Schema:
        """Arrays and objects are written out once, and referred to after that."""
        if not node:
            return {}
        cases = self._cases.of(node)
        if node in self._visited and any(case.kind in ("array", "object") for case in cases):
            return {"$ref": "#/$defs/" + self._names.setdefault(node, f"d{len(self._names)}")}
        self._visited.add(node)
        options = [self._shape(case) for case in cases]
        self._done[node] = options[0] if len(options) == 1 else {"anyOf": options}
        return self._done[node]

    def _shape(self, shape: Shape) -> Schema:
        if shape.gaps:
            raise GrammarError(shape.gaps[0])
        if (shape.kind, len(shape.values or ())) in (("null", 1), ("boolean", 2)):  # every value of the type
            return {"type": shape.kind}
        if shape.values is not None:
            if any(type(value) is int and abs(value) > _MAX_INTEGER for value in shape.values):
                raise _refusal(shape, "enum", "const")
            return {"enum": list(shape.values)}
        writers = {"number": _number, "string": self._string, "array": self._array, "object": self._object}
        return writers[shape.kind](shape)

    def _string(self, shape: Shape) -> Schema:
        if not shape.patterns and self._is_json and shape.min_size and shape.max_size is None:
            return {"type": "string", "pattern": f"^{self._pattern(string_regex(shape))}$"}
        if not shape.patterns:
            if self._is_json and shape.max_size:  # counting escapes too would take xgrammar 50 ms a token
                self._warn_narrowed(shape, "maxLength", "no quotes, backslashes or line breaks")
            shortest = {"minLength": shape.min_size} if shape.min_size else {}
            return {"type": "string"} | shortest | ({} if shape.max_size is None else {"maxLength": shape.max_size})
        longest = math.inf if shape.max_size is None else shape.max_size
        for candidate, is_narrower in _candidates(shape):
            least, most = _length_range(candidate)
            if shape.min_size <= least <= most <= longest and _satisfies_patterns(candidate, shape):
                if is_narrower:
                    self._warn_narrowed(shape, "format", "only the commonest forms")
                return {"type": "string", "pattern": f"^{self._pattern(candidate)}$"}
        raise _refusal(shape, "maxLength", "minLength", "pattern")

    def _warn_narrowed(self, shape: Shape, keyword: str, allowed: str) -> None:
        place = shape.pointers.get(keyword, "#")
        self._warnings.append(f"in this structural tag, the string with {keyword!r} at {place} can have {allowed}")

    def _pattern(self, texts: Regex) -> str:
        """xgrammar applies a pattern to a string's JSON text, not to its value."""
        match texts:
            case Characters(ranges):
                spelled = re.sub(r"\\x\{(\w+)}", lambda code: _escaped(int(code[1], 16)), self._spelling(ranges))
                return f"({spelled})" if "|" in spelled else spelled
            case Concatenation(parts):
                return "".join(map(self._pattern, parts))
            case Choice(parts):
                return f"({'|'.join(map(self._pattern, parts))})"
            case Repeat(part, least, most):  # never `?`, with which xgrammar lets a loop inside a skipped group run
                return f"({self._pattern(part)}){{{least},{'' if most is None else most}}}"
        raise AssertionError("intersections and complements are ruled out by `_length_range`")

    def _array(self, shape: Shape) -> Schema:
        most = self._cases.longest_array(shape)
        if shape.contains or (shape.unique and most not in (0, 1)):
            raise _refusal(shape, "contains" if shape.contains else "uniqueItems")
        prefix = [self._node(node) for node in shape.prefix[:most]]
        items = self._node(shape.item(len(prefix))) if most is None or most > len(prefix) else False
        schema = {"type": "array", "items": items, "minItems": shape.min_size}
        return schema | ({"prefixItems": prefix} if prefix else {}) | ({} if most is None else {"maxItems": most})

    def _object(self, shape: Shape) -> Schema:
        members = self._cases.members(shape)
        if shape.min_size > max(1, len(members.listed)):  # keys could repeat
            raise _refusal(shape, "minProperties")
        schema: Schema = {"type": "object", "additionalProperties": False}
        schema |= {"minProperties": shape.min_size} if shape.min_size else {}
        schema |= {} if shape.max_size is None else {"maxProperties": shape.max_size}
        if members.listed:  # unlisted keys are left out, because xgrammar would let them repeat a listed key
            properties = {key: self._node(node) for key, node in members.listed.items()}
            return schema | {"properties": properties, "required": list(shape.required)}
        if not members.others:
            return schema
        keys, node = members.others[0]
        names = [case for case in self._cases.of(shape.key_names) if case.kind == "string"]
        if keys == string_regex(names[0]):
            named = {} if keys == ANY_TEXT else {"propertyNames": self._shape(names[0])}
            return schema | named | {"additionalProperties": self._node(node)}
        if len(members.others) > 1 or math.isnan(_length_range(keys)[0]):
            raise _refusal(shape, "patternProperties", "propertyNames", "not")
        return schema | {"patternProperties": {f"^{self._pattern(keys)}$": self._node(node)}}


def _escaped(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\u{{{code:x}}}"


def _candidates(shape: Shape) -> Iterator[tuple[Regex, bool]]:
    """Yields sets of strings that may satisfy all of the shape's constraints, which xgrammar cannot intersect.

    Each comes with whether it is narrower than the schema.
    """
    for pattern in shape.patterns:
        if isinstance(texts := pattern.regex, Repeat) and isinstance(texts.part, Characters):
            limits = [limit for limit in (texts.most, shape.max_size) if limit is not None]
            yield Repeat(texts.part, max(texts.least, shape.min_size), min(limits, default=None)), False
        elif texts:
            yield texts, False
        if pattern.format in _COMMON_FORMS:
            yield read_pattern(_COMMON_FORMS[pattern.format]).regex or regex.NO_TEXT, True


def _satisfies_patterns(texts: Regex, shape: Shape) -> bool:
    """If the shape has both a format and a pattern, the format is treated as an annotation."""
    patterns = [pattern for pattern in shape.patterns if not pattern.format] or shape.patterns
    outside = [Complement(pattern.regex) for pattern in patterns if pattern.regex and pattern.regex != texts]
    try:
        return not any(has_text(regex.intersection(texts, others)) for others in outside)
    except TooComplexError:
        return False


def _length_range(texts: Regex) -> tuple[float, float]:
    """Returns the lengths of the shortest and the longest text, or NaN if there is an intersection or a complement."""
    match texts:
        case Characters():
            return 1, 1
        case Repeat(part, least, most):
            shortest, longest = _length_range(part)
            if longest == 0 or most == 0:
                return shortest * least, 0
            return shortest * least, longest * (most or math.inf)
        case Concatenation(parts) | Choice(parts):
            lows, highs = zip(*map(_length_range, parts), strict=True) if parts else ((0,), (0,))
            if isinstance(texts, Concatenation) or any(map(math.isnan, lows)):
                return sum(lows), sum(highs)
            return min(lows), max(highs)
    return math.nan, math.nan


def _number(shape: Shape) -> Schema:
    low, high = bounds_of(shape)
    step = step_of(shape)
    if shape.avoided_steps:
        raise _refusal(shape, "multipleOf", "type")
    if step is None:
        # xgrammar writes bounded numbers with six decimals.
        if low is not None and high is not None and high - low < 2e-6:
            return {"enum": [float(low)]}
        schema: Schema = {"type": "number"}
        if shape.low:
            schema["exclusiveMinimum" if shape.low.exclusive else "minimum"] = float(shape.low.value)
        if shape.high:
            schema["exclusiveMaximum" if shape.high.exclusive else "maximum"] = float(shape.high.value)
        return schema
    if (low or 0) > _MAX_INTEGER or (high or 0) < -_MAX_INTEGER:
        raise _refusal(shape, "minimum", "maximum")
    if step == 1:
        lowest = {} if low is None else {"minimum": max(int(low), -_MAX_INTEGER)}
        return {"type": "integer"} | lowest | ({} if high is None else {"maximum": min(int(high), _MAX_INTEGER)})
    if low is None and high is None and step.denominator == 1 and step <= 1024:
        return {"type": "integer", "multipleOf": int(step)}
    if low is not None and high is not None and (high - low) / step < 1000:
        values = [low + step * index for index in range((high - low) // step + 1)]
        return {"enum": [int(value) if value.denominator == 1 else float(value) for value in values]}
    raise _refusal(shape, "multipleOf")
