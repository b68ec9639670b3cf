"""The normal form of a JSON schema, and the terms that the other modules use for it.

A *node* is a conjunction of subschemas and negations that one value must satisfy. It is read as a union of *shapes*,
each of which holds the constraints on one JSON type. A *gap* is a message about a keyword that a shape cannot enforce,
and becomes an error or a warning. A *case* is a shape that a grammar can write: it has no negations, and allows at
least one value.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from outrider.grammars.document import Subschema
from outrider.grammars.patterns import Pattern

_T = TypeVar("_T")

KINDS = ("null", "boolean", "number", "string", "array", "object")


@dataclass(frozen=True)
class Negation:
    """The values that are not valid for `node`. `keyword` and `pointer` say where the negation comes from."""

    node: "Node"
    keyword: str
    pointer: str


Node = tuple[Subschema | Negation, ...]
"""The values that are valid for all of these. Nodes are read lazily, so schemas may be recursive."""

ANYTHING: Node = ()
NOTHING: Node = (Subschema("false", False),)


def all_of(*nodes: Node) -> Node:
    return tuple(dict.fromkeys(term for node in nodes for term in node))


def gap(keyword: str, pointer: str, reason: str) -> str:
    """Returns the message for a keyword that the grammar does not enforce."""
    return f"the keyword {keyword!r} at {pointer} cannot be enforced: {reason}"


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False


def tightest_high(bounds: Iterable[Bound]) -> Bound | None:
    return min(bounds, key=lambda bound: (bound.value, not bound.exclusive), default=None)


class Contains(NamedTuple):
    node: Node
    least: int
    most: int | None


class Likelihood(enum.IntEnum):
    """Whether the schema's author is likely to want values of a type.

    A schema with `properties` and no `type` allows numbers too, but its author means an object.
    """

    NEUTRAL = 0
    UNLIKELY = 1
    MEANT = 2


@dataclass(frozen=True, eq=False)
class KeyRules:
    """One schema's constraints on an object's values, by their keys."""

    properties: Mapping[str, Node] = field(default_factory=dict)
    patterns: tuple[tuple[Pattern, Node], ...] = ()
    additional: Node | None = None  # for the keys that are neither listed nor matched

    def node_of(self, key: str) -> Node:
        nodes = [node for pattern, node in self.patterns if pattern.allows(key)]
        if key in self.properties:
            nodes.append(self.properties[key])
        return all_of(*nodes) if nodes else self.additional or ANYTHING


@dataclass(frozen=True, eq=False)
class Shape:
    kind: str
    likelihood: Likelihood = Likelihood.NEUTRAL
    gaps: tuple[str, ...] = ()  # the schema's constraints that this shape does not express
    pointers: Mapping[str, str] = field(default_factory=dict)  # each keyword's location, for messages
    negations: tuple[Negation, ...] = ()
    values: tuple[Any, ...] | None = None  # if set, the only values allowed; never set for arrays and objects
    # Numbers
    low: Bound | None = None
    high: Bound | None = None
    integer: bool = False
    step: Fraction | None = None
    avoided_steps: tuple[Fraction, ...] = ()  # the number is a multiple of none of these
    # Strings, arrays and objects
    min_size: int = 0
    max_size: int | None = None
    # Strings
    patterns: tuple[Pattern, ...] = ()
    # Arrays
    prefix: tuple[Node, ...] = ()
    items: Node | None = None  # after the prefix
    unique: bool = False
    contains: tuple[Contains, ...] = ()
    # Objects
    key_rules: tuple[KeyRules, ...] = ()
    key_names: Node = ANYTHING
    required: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()  # the keys that the schema names, in its order
    lists_keys: bool = False  # it has `properties` or `patternProperties`
    invites_keys: bool = False  # it explicitly allows keys beyond those

    @property
    def exceeds_max_size(self) -> bool:
        return self.max_size is not None and self.max_size < max(self.min_size, len(self.required))

    def needed_items(self) -> list[Node]:
        """Returns the nodes of the items that every array of this shape has."""
        count = min(self.min_size, len(self.prefix) + 1) if self.kind == "array" else 0
        return [self.item(index) for index in range(count)]

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.items or ANYTHING

    def node_of(self, key: str) -> Node:
        return all_of(*(rules.node_of(key) for rules in self.key_rules))

    def gap(self, keyword: str, reason: str) -> str:
        return gap(keyword, self.pointers.get(keyword, "#"), reason)


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def exact(number: float) -> Fraction:
    """Returns the number as it was written, so that 0.1 is exactly a tenth."""
    return Fraction(repr(number))


def object_requiring(*keys: str) -> Shape:
    return Shape("object", required=keys, listed=keys)


def object_forbidding(key: str) -> Shape:
    return Shape("object", key_rules=(KeyRules({key: NOTHING}),))


def intersect(a: Shape, b: Shape) -> Shape:
    """Returns the shape of the values that have both shapes. They must be of the same kind."""
    values = a.values if b.values is None else b.values
    if a.values is not None and b.values is not None:
        shared = set(b.values)
        values = tuple(value for value in a.values if value in shared)
    step = a.step or b.step
    if a.step and b.step:
        step = Fraction(math.lcm(a.step.numerator, b.step.numerator), math.gcd(a.step.denominator, b.step.denominator))
    return Shape(
        a.kind,
        likelihood=max(a.likelihood, b.likelihood),
        gaps=_joined(a.gaps, b.gaps),
        pointers={**b.pointers, **a.pointers},
        negations=_joined(a.negations, b.negations),
        values=values,
        low=max(filter(None, (a.low, b.low)), default=None),
        high=tightest_high(filter(None, (a.high, b.high))),
        integer=a.integer or b.integer,
        step=step,
        avoided_steps=_joined(a.avoided_steps, b.avoided_steps),
        min_size=max(a.min_size, b.min_size),
        max_size=min((size for size in (a.max_size, b.max_size) if size is not None), default=None),
        patterns=tuple({pattern.source: pattern for pattern in a.patterns + b.patterns}.values()),
        prefix=tuple(all_of(a.item(index), b.item(index)) for index in range(max(len(a.prefix), len(b.prefix)))),
        items=None if a.items is None and b.items is None else all_of(a.items or ANYTHING, b.items or ANYTHING),
        unique=a.unique or b.unique,
        contains=_joined(a.contains, b.contains),
        key_rules=_joined(a.key_rules, b.key_rules),
        key_names=all_of(a.key_names, b.key_names),
        required=_joined(a.required, b.required),
        listed=_joined(a.listed, b.listed),
        lists_keys=a.lists_keys or b.lists_keys,
        invites_keys=a.invites_keys or b.invites_keys,
    )


def _joined(a: tuple[_T, ...], b: tuple[_T, ...]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b


def allows_scalar(shape: Shape, value: Any) -> bool:
    """Checks the value against everything except the shape's `values` and `negations`."""
    if shape.kind == "string":
        fits = shape.min_size <= len(value) and (shape.max_size is None or len(value) <= shape.max_size)
        return fits and all(pattern.allows(value) for pattern in shape.patterns)
    if shape.kind != "number":
        return True
    number, low, high = exact(value), shape.low, shape.high
    return (
        (low is None or number > low.value or (number == low.value and not low.exclusive))
        and (high is None or number < high.value or (number == high.value and not high.exclusive))
        and (not shape.integer or number.denominator == 1)
        and (shape.step is None or number % shape.step == 0)
        and all(number % step for step in shape.avoided_steps)
    )
