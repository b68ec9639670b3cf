"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable

from outrider.grammars.regex import (
    ANY_TEXT,
    Characters,
    Choice,
    Complement,
    Concatenation,
    Intersection,
    Ranges,
    Regex,
    Repeat,
    common,
)

Spelling = Callable[[Ranges], str]
"""Returns a regular expression for the ways to write any one of the given characters."""

_SCALAR_VALUES = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # all code points except surrogates
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_NO_CHARACTER = r"[^\x00-\x{10ffff}]"


def quoted(text: str) -> str:
    return json.dumps(text)


def repeated(symbol: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    if most is None:
        return f"{symbol}*" if least == 0 else f"{symbol}{{{least},}}"
    return symbol if least == most == 1 else f"{symbol}{{{least},{most}}}"


class Lark:
    """Collects rules and terminals. Equal definitions share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._regexes: dict[tuple[Regex, Spelling], str] = {}
        self._count = 0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, options: Iterable[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(options)}")

    def rule(self, *options: str) -> str:
        return self._named("r", " | ".join(options))

    def terminal(self, *options: str) -> str:
        return self._named("T", " | ".join(options))

    def regex(self, regex: Regex, spelling: Spelling) -> str:
        """Returns a terminal. Each part gets a terminal of its own, because Lark limits how deeply parentheses nest."""
        if (regex, spelling) not in self._regexes:
            self._regexes[regex, spelling] = self.terminal(self._expression(regex, spelling))
        return self._regexes[regex, spelling]

    def _expression(self, regex: Regex, spelling: Spelling) -> str:
        match regex:
            case Characters(ranges):
                return f"/{spelling(ranges)}/"
            case Concatenation(parts):
                return " ".join(self.regex(part, spelling) for part in parts) or '""'
            case Choice(parts):
                return " | ".join(self.regex(part, spelling) for part in parts)
            case Intersection(parts):
                return " & ".join(self.regex(part, spelling) for part in parts)
            case Repeat(part, least, most):
                return repeated(self.regex(part, spelling), least, most)
            case Complement(part):
                return f"{self.regex(ANY_TEXT, spelling)} & ~{self.regex(part, spelling)}"

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], [body])
        return self._names[prefix, body]


def as_text(ranges: Ranges) -> str:
    """Spells each character as itself."""
    spans = (rf"\x{{{a:x}}}" if a == b else rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in common(ranges, _SCALAR_VALUES))
    return f"[{inside}]" if (inside := "".join(spans)) else _NO_CHARACTER


def as_unescaped(ranges: Ranges) -> str:
    """Spells only the characters that need no escape in a JSON string."""
    return as_text(common(ranges, _UNESCAPED))


def as_json(ranges: Ranges) -> str:
    """Spells characters for a JSON string. Printable ASCII has no \\u form, so a pattern's fixed text is forced."""
    return _json_spellings(ranges, common(ranges, ((0, 0x1F), (0x7F, 0x10FFFF))))


def as_any_json(ranges: Ranges) -> str:
    """Spells characters in every way that a JSON string allows."""
    return _json_spellings(ranges, ranges)


def _json_spellings(ranges: Ranges, numbered: Ranges) -> str:
    options = [as_text(plain)] if (plain := common(ranges, _UNESCAPED)) else []
    letters = [letter for character, letter in _SHORT_ESCAPES.items() if _holds(ranges, ord(character))]
    if letters:
        options.append(r"\\[" + "".join(rf"\x{ord(letter):02x}" for letter in letters) + "]")
    units = [_hexadecimal(*span) for span in common(numbered, ((0, 0xD7FF), (0xE000, 0xFFFF)))]
    for first, last in common(numbered, ((0x10000, 0x10FFFF),)):  # as pairs of surrogates
        for high, low in _split(first - 0x10000, last - 0x10000, 0x400):
            leading = _hexadecimal(0xD800 + high[0], 0xD800 + high[1])
            units.append(rf"{leading}\\u{_hexadecimal(0xDC00 + low[0], 0xDC00 + low[1])}")
    if units:
        options.append(rf"\\u({'|'.join(units)})")
    return "|".join(options) or _NO_CHARACTER


def _holds(ranges: Ranges, code: int) -> bool:
    return any(first <= code <= last for first, last in ranges)


def _split(first: int, last: int, base: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Splits a range into at most three pairs of a range of quotients by `base` and a range of remainders."""
    (top, start), (bottom, end) = divmod(first, base), divmod(last, base)
    if top == bottom:
        return [((top, top), (start, end))]
    pairs = []
    if start > 0:
        pairs.append(((top, top), (start, base - 1)))
        top += 1
    if end < base - 1:
        pairs.append(((bottom, bottom), (0, end)))
        bottom -= 1
    return [*pairs, ((top, bottom), (0, base - 1))] if top <= bottom else pairs


def _hexadecimal(first: int, last: int, width: int = 4) -> str:
    if width == 0:
        return ""
    options = []
    for (low, high), rest in _split(first, last, 16 ** (width - 1)):
        digits = "0123456789abcdef"[low : high + 1]
        options.append(f"[{digits}{digits.lstrip('0123456789').upper()}]{_hexadecimal(*rest, width - 1)}")
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"
