"""Builds the Lark terminal that matches the numbers of a shape."""

import json
import math
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from outrider.grammars.shapes import Bound, Shape, exact

MAX_COUNTED_STEP = 10_000  # with a larger step, a mask can take a second

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_MAX_RESIDUES = 1000
_EXPONENTS = (-307, 307)  # in this range, every mantissa gives a normal float
_MAX_EXACT = 2**53


class StepError(Exception):
    """No regular expression of a sensible size matches the multiples of the step."""


def constant_texts(shape: Shape) -> list[str]:
    texts = []
    for value in shape.values or ():
        texts += [json.dumps(value), _decimal(exact(value))]
        if "type" in shape.pointers and not shape.integer and isinstance(value, int):
            texts.append(f"{value}.0")
    return list(dict.fromkeys(texts))


def bounds_of(shape: Shape) -> tuple[Fraction | None, Fraction | None]:
    """Returns the least and the greatest number that may be written."""
    step = step_of(shape)

    def least(bound: Bound) -> Fraction:
        if step:
            return (bound.value // step + 1 if bound.exclusive else math.ceil(bound.value / step)) * step
        if not bound.exclusive:
            return bound.value
        above = math.nextafter(bound.value, math.inf)  # a number any closer would be parsed as the bound itself
        return exact(min(above, sys.float_info.max))

    low = least(shape.low) if shape.low else None
    high = -least(Bound(-shape.high.value, shape.high.exclusive)) if shape.high else None
    return low, high


def step_of(shape: Shape) -> Fraction | None:
    if shape.integer:
        return Fraction(shape.step.numerator if shape.step else 1)
    return shape.step


def number_terminal(shape: Shape) -> str:
    """The shape's range must not be empty."""
    low, high = bounds_of(shape)
    step = step_of(shape)
    if low is None and high is None and not step and not shape.avoided_steps:
        return f"/-?{_WHOLE}{_FRACTION}([eE][+-]?[0-9]+)?/"

    zero = Fraction(0)
    sides = []  # a sign, and the range of magnitudes
    if high is None or high >= 0:
        sides.append(("", max(low or zero, zero), high))
    if low is None or low < 0:
        sides.append(('"-" ', max(-(high or zero), zero), None if low is None else -low))
    options = []
    for sign, least, most in sides:
        parts = [f"/{_WHOLE}/" if shape.integer else f"/{_WHOLE}{_FRACTION}/", *_within(least, most)]
        if step and not (shape.integer and step == 1):
            parts.append(_multiples(step, least, most))
        parts += [f"~{_multiples(avoided, least, most)}" for avoided in shape.avoided_steps]
        if shape.avoided_steps:  # so that reading it as a float cannot round it to a multiple
            parts.append("/[0-9.]{1,16}/")
        options.append(f"{sign}({' & '.join(parts)})")
        if not step and not shape.avoided_steps:
            options += [f"{sign}{form}" for form in _scientific(least, most)]
    return " | ".join(options)


def multiples_rule(shape: Shape) -> str | None:
    """Returns llguidance's own rule for multiples, which tracks remainders. It applies only to some whole steps."""
    step = step_of(shape)
    if not step or step.denominator > 1 or step > MAX_COUNTED_STEP or shape.avoided_steps:
        return None
    low, high = bounds_of(shape)
    schema = {"type": "integer", "multipleOf": int(step), "x-guidance": {"whitespace_flexible": False}}
    if low is not None and low > -_MAX_EXACT:
        schema["minimum"] = int(low)
    if high is not None and high < _MAX_EXACT:
        schema["maximum"] = int(high)
    if any(bound is not None and abs(bound) >= _MAX_EXACT for bound in (low, high)):
        if (low or 0) >= _MAX_EXACT or (high or 0) <= -_MAX_EXACT:
            return None
        schema = {"minimum": -_MAX_EXACT, "maximum": _MAX_EXACT} | schema
    return f"%json {json.dumps(schema)}" + ("" if shape.integer else ' ".0"?')


def _decimal(number: Fraction) -> str:
    """Writes the number without an exponent. Its denominator must divide a power of ten."""
    places = 0
    while number.denominator > 1:
        number, places = number * 10, places + 1
    return format(Decimal(f"{number.numerator}e-{places}"), "f")


def _within(least: Fraction, most: Fraction | None) -> list[str]:
    """Returns expressions that a plain decimal matches all of if and only if it lies in the range."""
    parts = [f"/{_at_least(least)}/"] if least else []
    if most is not None:
        parts.append(f"(~/{_at_least(most)}/ | /{_equal(_decimal(most))}/)")
    return parts


def _equal(decimal: str) -> str:
    return decimal.replace(".", r"\.") + ("0*" if "." in decimal else r"(\.0+)?")


def _at_least(number: Fraction) -> str:
    """A decimal is at least `number` if its whole part is longer, or if it is as long and sorts no earlier."""
    whole, _, fraction = _decimal(number).partition(".")
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}"]
    significant = whole if fraction else whole.rstrip("0")
    for index, digit in enumerate(significant):
        if digit != "9":
            options.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    if not fraction:
        return "|".join([*options, f"{significant}[0-9]{{{len(whole) - len(significant)}}}{_FRACTION}"])
    digits = fraction.lstrip("0")
    zeros = len(fraction) - len(digits)
    starts = [f"0{{{zeros}}}{digits[:i]}[{int(digit) + 1}-9]" for i, digit in enumerate(digits) if digit != "9"]
    starts.append(f"0{{{zeros}}}{digits}")
    if zeros:
        starts.append(f"0{{0,{zeros - 1}}}[1-9]")
    return "|".join([*options, rf"{whole}\.({'|'.join(starts)})[0-9]*"])


def _scientific(least: Fraction, most: Fraction | None) -> Iterator[str]:
    """Yields forms with one digit before the point. Only the range's first and last decades bound the mantissa."""
    if most == 0:
        return
    first = max(Decimal(_decimal(least)).adjusted(), _EXPONENTS[0]) if least else _EXPONENTS[0]
    last = _EXPONENTS[1] if most is None else min(Decimal(_decimal(most)).adjusted(), _EXPONENTS[1])
    for start, end in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        if not first <= start <= end <= last:
            continue
        scale = Fraction(10) ** start
        low = least / scale if least > scale else Fraction(0)
        high = most / scale if most is not None and most < scale * 10 else None
        mantissa = " & ".join([f"/[1-9]{_FRACTION}/", *_within(low, high)])
        for sign, smallest, largest in (("[+]?", max(start, 0), end), ("-", max(-end, 1), -start)):
            if smallest <= largest:
                digits = " & ".join([f"/{_WHOLE}/", *_within(Fraction(smallest), Fraction(largest))])
                yield f"({mantissa}) /[eE]{sign}0?/ ({digits})"


def _multiples(step: Fraction, least: Fraction, most: Fraction | None) -> str:
    """Returns an expression that a plain decimal in the range matches if and only if it is a multiple of `step`."""
    whole, _, fraction = _decimal(step).partition(".")
    if whole == "0" and fraction.lstrip("0") == "1":
        return rf"/[0-9]+(\.[0-9]{{1,{len(fraction)}}}0*)?/"
    for digits in range(len(whole) + 4):  # if the step divides a power of ten, the last digits decide
        count = 10**digits / step
        if count.denominator == 1 and count <= _MAX_RESIDUES:
            residues = [_decimal(step * index) for index in range(int(count))]
            short = "|".join(map(_equal, residues))
            padded = "|".join(_equal(_padded(residue, digits)) for residue in residues)
            return f"/{short}|[0-9]+({padded})/"
    if most is not None and (most - least) / step <= _MAX_RESIDUES:
        values = [_decimal(step * index) for index in range(math.ceil(least / step), most // step + 1)]
        return f"/{'|'.join(map(_equal, values))}/"
    raise StepError


def _padded(decimal: str, digits: int) -> str:
    whole, point, fraction = decimal.partition(".")
    return (whole.zfill(digits) if digits else "") + point + fraction
