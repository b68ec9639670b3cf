"""Regular expressions over Unicode characters as trees, with intersection and complement."""

from collections.abc import Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]
"""Code points, as sorted ranges that include both ends and do not touch."""

LAST_CHARACTER = 0x10FFFF


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["Regex", ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple["Regex", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Regex"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Intersection:
    parts: tuple["Regex", ...]


@dataclass(frozen=True)
class Complement:
    part: "Regex"


Regex = Characters | Concatenation | Choice | Repeat | Intersection | Complement

ANY_CHARACTER = Characters(((0, LAST_CHARACTER),))
ANY_TEXT = Repeat(ANY_CHARACTER)
EMPTY_TEXT = Concatenation(())
NO_TEXT = Characters(())


def literal(text: str) -> Regex:
    return Concatenation(tuple(Characters(((code, code),)) for code in map(ord, text)))


def concatenation(*parts: Regex) -> Regex:
    flat = [piece for part in parts for piece in (part.parts if isinstance(part, Concatenation) else [part])]
    return flat[0] if len(flat) == 1 else Concatenation(tuple(flat))


def choice(*parts: Regex) -> Regex:
    if not parts:
        return NO_TEXT
    return parts[0] if len(parts) == 1 else Choice(parts)


def intersection(*parts: Regex) -> Regex:
    narrowing = tuple(part for part in parts if part != ANY_TEXT)
    if not narrowing:
        return ANY_TEXT
    return narrowing[0] if len(narrowing) == 1 else Intersection(narrowing)


def matches_empty_text(regex: Regex) -> bool:
    match regex:
        case Characters():
            return False
        case Concatenation(parts) | Intersection(parts):
            return all(map(matches_empty_text, parts))
        case Choice(parts):
            return any(map(matches_empty_text, parts))
        case Repeat(part, least):
            return least == 0 or matches_empty_text(part)
        case Complement(part):
            return not matches_empty_text(part)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(last, result[-1][1]))
        else:
            result.append((first, last))
    return tuple(result)


def inverted(ranges: Ranges) -> Ranges:
    firsts = [0, *(last + 1 for _, last in ranges)]
    lasts = [*(first - 1 for first, _ in ranges), LAST_CHARACTER]
    return tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def common(one: Ranges, other: Ranges) -> Ranges:
    return inverted(merged(inverted(one) + inverted(other)))
