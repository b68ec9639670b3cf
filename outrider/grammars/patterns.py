"""Reads a schema's `pattern`, a JavaScript regular expression that may match anywhere in a string.

It is translated into Python's dialect, so that Python's parser can read it and `re` can test constants against it.
"""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from outrider.grammars import regex
from outrider.grammars.regex import ANY_TEXT, EMPTY_TEXT, NO_TEXT, Characters, Complement, Ranges, Regex

_MAX_BRANCHES = 64
_CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": regex.merged(
        [(9, 13), (0x2000, 0x200A), *((ord(c), ord(c)) for c in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
    ),
}
_CATEGORY_NAMES = {"Letter": "L", "Mark": "M", "Number": "N", "Punctuation": "P", "Symbol": "S", "Separator": "Z"}
_ESCAPE = r"\\(?:[pPu]\{[^}]*\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|c[A-Za-z]|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^]\\])*]|\(\?<(?![=!])|\{{,|[.$]", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"-?\\(?:[dDwWsS]|[pP]\{{[^}}]*\}})-?|{_ESCAPE}|\[:\w+:|\[", re.DOTALL)

_Item = tuple[Any, Any]  # an operation of Python's regex parser, and its argument


class PatternError(Exception):
    """The pattern cannot be used. The message says why."""


@dataclass(frozen=True)
class Pattern:
    """A set of strings."""

    source: str  # identifies it
    allows: Callable[[str], bool]
    regex: Regex | None  # matches whole strings; None if no regular expression is equivalent
    obstacle: str = ""  # the reason why `regex` is None
    format: str = ""  # the schema `format` that it implements, if any

    def negated(self) -> "Pattern":
        complement = self.regex and Complement(self.regex)
        return Pattern(f"not {self.source}", lambda text: not self.allows(text), complement, self.obstacle)


def one_of(texts: Sequence[str]) -> Pattern:
    return Pattern(repr(texts), set(texts).__contains__, regex.choice(*map(regex.literal, texts)))


@lru_cache(maxsize=256)
def read_pattern(source: str) -> Pattern:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of syntax that may become set operations
            translated = _in_python(source)
            items = re._parser.parse(translated, re.ASCII)  # type: ignore[attr-defined]
    except (re.error, OverflowError, ValueError) as error:
        raise PatternError(f"it is not a valid regular expression: {getattr(error, 'msg', error)}") from None

    def allows(text: str) -> bool:
        return re.search(translated, text, re.ASCII) is not None

    try:
        return Pattern(repr(source), allows, _whole_text(items, items.state.flags, searching=True))
    except PatternError as error:
        try:
            re.compile(translated, re.ASCII)
        except re.error:  # such as a lookbehind of varying length, which cannot be tried on constants either
            raise error from None
        return Pattern(repr(source), allows, None, str(error))


def _in_python(source: str) -> str:
    flags = inline[1] if (inline := re.match(r"\(\?([a-z]+)\)", source)) else ""
    plain = {
        ".": "." if "s" in flags else r"[^\n\r\u2028\u2029]",
        "$": "$" if "m" in flags else r"\Z",
        "(?<": "(?P<",
        "{,": r"\{,",
        "[]": _class(()),
        "[^]": _class(regex.ANY_CHARACTER.ranges),
        r"\z": r"\Z",
    }

    def outside_class(found: re.Match[str]) -> str:
        token = found[0]
        if token in plain:
            return plain[token]
        if token.startswith("["):
            return "[" + _CLASS_TOKEN.sub(inside_class, token[1:])
        return token if (ranges := _escaped_ranges(token)) is None else _class(ranges)

    def inside_class(found: re.Match[str]) -> str:
        token = found[0]
        if token == "[":
            return r"\["
        if token.startswith("["):
            raise PatternError(f"{token}] is a POSIX class, which JSON Schema does not have")
        escape = token if token == r"\-" else token.strip("-")  # a hyphen beside a class such as \d makes no range
        if (ranges := _escaped_ranges(escape)) is None:
            return token
        return _class(ranges)[1:-1] + (r"\-" if escape != token else "")

    return _TOKEN.sub(outside_class, source)


def _class(ranges: Ranges) -> str:
    if not ranges:
        return r"[^\x00-\U0010ffff]"
    return "[" + "".join(rf"\U{a:08x}" if a == b else rf"\U{a:08x}-\U{b:08x}" for a, b in ranges) + "]"


def _escaped_ranges(escape: str) -> Ranges | None:
    """Returns the characters of an escape, or None if it means the same in Python."""
    letter, rest = escape[1], escape[2:]
    if letter.lower() in _CLASSES or (letter in "pP" and rest):
        ranges = _CLASSES.get(letter.lower()) or _category(rest[1:-1])
        return regex.inverted(ranges) if letter.isupper() else ranges
    if not rest:
        return None
    if letter == "c":
        code = ord(rest) % 32
    elif rest.startswith("{"):
        code = int(rest[1:-1], 16)
    else:
        code = ord(bytes.fromhex(rest.replace("\\u", "")).decode("utf-16-be"))
    return ((code, code),)


def _category(name: str) -> Ranges:
    prefix = _CATEGORY_NAMES.get(name, name)
    found = [span for category, spans in _categories().items() if category.startswith(prefix) for span in spans]
    if not found or not prefix:
        raise PatternError(f"the Unicode property {name!r} is not a general category")
    return regex.merged(found)


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    spans: dict[str, list[tuple[int, int]]] = {}
    names = [*map(unicodedata.category, map(chr, range(regex.LAST_CHARACTER + 1))), ""]
    first = 0
    for code, name in enumerate(names):
        if name != names[first]:
            spans.setdefault(names[first], []).append((first, code - 1))
            first = code
    return spans


def _whole_text(items: Sequence[_Item], flags: int, searching: bool) -> Regex:
    """Returns the texts in which `items` match: anywhere if `searching`, and otherwise at the start."""
    return regex.choice(*(_anchored(branch, flags, searching) for branch in _branches(items)))


def _anchored(branch: Sequence[_Item], flags: int, searching: bool) -> Regex:
    """Builds the expression from the right, because an assertion constrains all the text that follows it."""
    rest: Regex = ANY_TEXT
    at_start = False
    for index, (operation, argument) in reversed(list(enumerate(branch))):
        name = str(argument if str(operation) == "AT" else operation)
        if name in ("AT_BEGINNING", "AT_END") and flags & re.MULTILINE:
            raise PatternError("it has anchors in multiline mode")
        if name in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
            if not searching:
                raise PatternError("it has '^' inside a lookahead")
            at_start = True
        elif name == "AT_END_STRING":
            rest = EMPTY_TEXT if regex.matches_empty_text(rest) else NO_TEXT
        elif name in ("ASSERT", "ASSERT_NOT") and argument[0] > 0:
            inner = list(argument[1])
            is_first = at_start or (index == 1 and str(branch[0][1]) == "AT_BEGINNING")
            if is_first and inner and str(inner[0][1]) == "AT_BEGINNING":
                del inner[0]
            ahead = _whole_text(inner, flags, searching=False)
            rest = regex.intersection(rest, ahead if name == "ASSERT" else Complement(ahead))
        elif not at_start:
            rest = regex.concatenation(_item(operation, argument, flags), rest)
        elif not regex.matches_empty_text(_item(operation, argument, flags)):
            return NO_TEXT
    return regex.concatenation(ANY_TEXT, rest) if searching and not at_start else rest


def _branches(items: Sequence[_Item]) -> list[list[_Item]]:
    """Expands the groups that contain assertions into alternatives, so that every assertion is at the top level."""
    branches: list[list[_Item]] = [[]]
    for operation, argument in items:
        name, options = str(operation), [[(operation, argument)]]
        if _has_assertion(operation, argument):
            if name == "BRANCH" or (name == "SUBPATTERN" and not argument[1] and not argument[2]):
                options = [branch for child in _children(argument) for branch in _branches(child)]
            elif name in ("MAX_REPEAT", "MIN_REPEAT") and argument[:2] == (0, 1):
                options = [[], *_branches(argument[2])]
        if len(branches) * len(options) > _MAX_BRANCHES:
            raise PatternError("it has too many alternatives with anchors")
        if len(options) == 1:
            for branch in branches:
                branch.extend(options[0])
        else:
            branches = [branch + option for branch in branches for option in options]
    return branches


def _children(argument: Any) -> Iterator[Any]:
    for value in argument if isinstance(argument, tuple) else ():
        yield from (child for child in (value if isinstance(value, list) else [value]) if hasattr(child, "getwidth"))


def _has_assertion(operation: Any, argument: Any) -> bool:
    return str(operation) in ("AT", "ASSERT", "ASSERT_NOT") or any(
        _has_assertion(*item) for child in _children(argument) for item in child
    )


def _sequence(items: Sequence[_Item], flags: int) -> Regex:
    return regex.concatenation(*(_item(operation, argument, flags) for operation, argument in items))


def _item(operation: Any, argument: Any, flags: int) -> Regex:
    match str(operation):
        case "LITERAL":
            return Characters(_cased([(argument, argument)], flags))
        case "NOT_LITERAL":
            return Characters(regex.inverted(_cased([(argument, argument)], flags)))
        case "ANY":
            return regex.ANY_CHARACTER
        case "IN":
            spans = [span if str(kind) == "RANGE" else (span, span) for kind, span in argument if span is not None]
            ranges = _cased(spans, flags)
            return Characters(regex.inverted(ranges) if str(argument[0][0]) == "NEGATE" else ranges)
        case "BRANCH":
            return regex.choice(*(_sequence(child, flags) for child in argument[1]))
        case "SUBPATTERN" if not (argument[1] | argument[2]) & ~re.IGNORECASE:
            return _sequence(argument[3], (flags | argument[1]) & ~argument[2])
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, child = argument
            return regex.Repeat(_sequence(child, flags), least, int(most) if most < 2**31 else None)
        case "FAILURE":
            return NO_TEXT
        case "AT":
            raise PatternError("it has a word boundary, or an anchor inside a repeat")
        case "ASSERT" | "ASSERT_NOT":
            raise PatternError("it has a lookbehind, or a lookahead inside a repeat")
        case "GROUPREF":
            raise PatternError("it has a back reference")
    raise PatternError("it has syntax that JavaScript's regular expressions do not have")


def _cased(spans: Sequence[tuple[int, int]], flags: int) -> Ranges:
    ranges = regex.merged(spans)
    if not flags & re.IGNORECASE:
        return ranges
    letters = regex.common(ranges, ((0x41, 0x5A), (0x61, 0x7A)))
    return regex.merged([*ranges, *((first ^ 0x20, last ^ 0x20) for first, last in letters)])
