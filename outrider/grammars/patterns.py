"""Adapting a schema's `pattern` to what xgrammar compiles correctly. Errors are `re.error`."""

import re
from collections.abc import Iterator
from typing import Any

ENFORCED_FORMATS = frozenset(
    {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri", "uri-reference"}
)
STAND_INS = {
    "email": r"^[A-Za-z0-9]{1,24}([._-][A-Za-z0-9]{1,24}){0,2}@([A-Za-z0-9]{1,24}\.){1,2}[a-z]{2,8}$",
    "uri": r"^https?://[a-z0-9][a-z0-9.-]{0,39}(/[A-Za-z0-9._~/?=&%#-]{0,79})?$",
}
"""The everyday values of a format, as a pattern of bounded length."""

_ATOM = r"\\.|\[\^?(?:\\.|[^]\\])*]"  # an escape or a class
_ONE_REPEAT = re.compile(rf"\^?({_ATOM}|\.)(?:[*+]|{{\d+,\d*}})\$?")
_parse = re._parser.parse  # type: ignore[attr-defined]


def _parts(node: Any) -> Iterator[tuple[str, Any]]:
    """Each operation of a parsed pattern and its argument, but for the insides of classes."""
    for operation, argument in node:
        yield str(operation), argument
        nested = argument if isinstance(argument, tuple) else ()
        for child in (c for item in nested for c in (item if isinstance(item, list) else [item])):
            if hasattr(child, "getwidth"):
                yield from _parts(child)


def has_lookaround(pattern: str) -> bool:
    return re.search(r"(?<!\\)\(\?<?[=!]", pattern) is not None


def within_length(pattern: str, shortest: int, longest: float) -> str | None:
    """A pattern that also keeps to these lengths, if there is an easy one."""
    least, most = _parse(pattern).getwidth()
    if least >= shortest and most <= longest:
        return pattern
    least, most = max(least, shortest), min(most, longest)
    if (repeat := _ONE_REPEAT.fullmatch(pattern)) and least <= most:
        return f"^{repeat[1]}{{{least},{most if most < 2**31 else ''}}}$"
    return None


def for_xgrammar(pattern: str) -> str:
    """xgrammar applies a pattern to a string's JSON text, not to its value, so nothing may need an escape."""
    if has_lookaround(pattern):
        raise re.error("it has a lookaround")
    for operation, argument in _parts(_parse(pattern)):
        if operation == "LITERAL" and (argument < 32 or chr(argument) in '"\\'):
            raise re.error("it needs a quote, a backslash or a control character")
    # It lets the loop at either end of a `(...)?` run even when the group is skipped; `{0,1}` is right.
    return re.sub(rf"{_ATOM}|\)\?", lambda found: "){0,1}" if found[0] == ")?" else found[0], pattern)
