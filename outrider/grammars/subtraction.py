"""Resolves a shape's negations, which come from `not`, `oneOf` and `if`, into shapes that a grammar can follow.

A value lies outside a negated shape if it breaks one of that shape's rules, so each rule gives one case. A way of
breaking a rule that no shape can express, such as repeating an item, is left out. So the result may be narrower than
the schema, but never wider.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from outrider.grammars.keywords import with_gap
from outrider.grammars.normal_form import MAX_SHAPES, TOO_MANY_CASES, NormalForm
from outrider.grammars.patterns import one_of
from outrider.grammars.shapes import (
    ANYTHING,
    NOTHING,
    Bound,
    KeyRules,
    Negation,
    Node,
    Shape,
    allows_scalar,
    exact,
    gap,
    intersect,
    object_forbidding,
    object_requiring,
)


def without_negations(form: NormalForm, shape: Shape) -> list[Shape]:
    cases = [replace(shape, negations=())] if shape.negations else [shape]
    for negation in shape.negations:
        for other in form.shapes(negation.node):
            if other.kind != shape.kind:
                continue
            narrowed = [piece for case in cases for piece in _subtract(form, case, other, negation)]
            if len(narrowed) > MAX_SHAPES:
                return with_gap(cases, gap(negation.keyword, negation.pointer, TOO_MANY_CASES))
            if not narrowed and negation.keyword == "oneOf" and any(_differs_unlisted(case, other) for case in cases):
                reason = "a value with the keys of one branch is valid for another too"
                return with_gap(cases, gap(negation.keyword, negation.pointer, reason))
            cases = narrowed
    return cases


def _differs_unlisted(shape: Shape, other: Shape) -> bool:
    """Whether only a key that the grammar would not write could tell a value of `shape` from one of `other`."""
    return any(
        other.node_of(key) and NOTHING[0] not in shape.node_of(key) for key in set(other.listed) - set(shape.listed)
    )


def _subtract(form: NormalForm, shape: Shape, other: Shape, cause: Negation) -> list[Shape]:
    unwritten = [key for key in other.required if key not in shape.listed]
    if unwritten and _writes_listed_keys_only(shape):
        return [intersect(shape, object_forbidding(unwritten[0]))]
    overlap = intersect(shape, replace(other, negations=(), likelihood=shape.likelihood))
    if form.is_contradictory(overlap):
        return [shape]
    if other.gaps:
        return [replace(shape, gaps=shape.gaps + other.gaps)]
    if shape.values is not None:
        removed = {value for value in overlap.values or () if allows_scalar(overlap, value)}
        pieces = [replace(shape, values=tuple(value for value in shape.values if value not in removed))]
    else:
        pieces = [intersect(shape, violation) for violation in _violations(other, shape, cause)]
    for negation in other.negations:  # values that `other` itself excludes are allowed again
        for inner in form.shapes(negation.node):
            if inner.kind == shape.kind:
                pieces += without_negations(form, intersect(overlap, inner))
    return [piece for piece in pieces if not form.is_contradictory(piece)]


def _writes_listed_keys_only(shape: Shape) -> bool:
    return shape.lists_keys and not shape.invites_keys and not any(rules.patterns for rules in shape.key_rules)


def _violations(other: Shape, shape: Shape, cause: Negation) -> Iterator[Shape]:
    """Yields the ways in which a value of `shape` can break a rule of `other`."""

    def negated(node: Node) -> Node:
        return (replace(cause, node=node),)

    kind = other.kind
    if other.min_size:
        yield Shape(kind, max_size=other.min_size - 1)
    if other.max_size is not None:
        yield Shape(kind, min_size=other.max_size + 1, pointers={"minProperties": cause.pointer})
    if kind == "number":
        yield from _number_violations(other, cause)
    elif kind == "string":
        patterns = other.patterns if other.values is None else (*other.patterns, one_of(other.values))
        yield from (Shape(kind, pointers=other.pointers, patterns=(pattern.negated(),)) for pattern in patterns)
    elif kind == "array":
        for index in range(max(len(other.prefix), len(shape.prefix)) + 1):
            if node := other.item(index):
                yield Shape(kind, min_size=index + 1, prefix=(ANYTHING,) * index + (negated(node),))
        yield from (Shape(kind, items=negated(contains.node)) for contains in other.contains if contains.least)
    else:
        yield from map(object_forbidding, other.required)
        for key in shape.listed if _writes_listed_keys_only(shape) else dict.fromkeys(shape.listed + other.listed):
            if node := other.node_of(key):
                yield intersect(object_requiring(key), Shape(kind, key_rules=(KeyRules({key: negated(node)}),)))
        if not _writes_listed_keys_only(shape):
            yield from _unlisted_key_violations(other, shape, cause)


def _number_violations(other: Shape, cause: Negation) -> Iterator[Shape]:
    if other.low:
        yield Shape("number", high=Bound(other.low.value, not other.low.exclusive))
    if other.high:
        yield Shape("number", low=Bound(other.high.value, not other.high.exclusive))
    pointers = {"multipleOf": other.pointers.get("multipleOf", cause.pointer)}
    for step in filter(None, (Fraction(1) if other.integer else None, other.step)):
        yield Shape("number", pointers=pointers, avoided_steps=(step,))
    yield from (Shape("number", pointers=pointers, step=step) for step in other.avoided_steps)
    if other.values is not None:
        bounds = [None, *(Bound(value, True) for value in sorted(map(exact, other.values))), None]
        yield from (Shape("number", low=low, high=high) for low, high in itertools.pairwise(bounds))


def _unlisted_key_violations(other: Shape, shape: Shape, cause: Negation) -> Iterator[Shape]:
    """Yields objects that have a key which neither shape lists, and whose every such key has a value that `other`
    refuses.
    """
    optional = [key for key in dict.fromkeys(shape.listed + other.listed) if key not in shape.required]
    for rules in other.key_rules:
        if rules.additional and not rules.patterns:
            refused = (replace(cause, node=rules.additional),)
            violation = Shape(
                "object",
                min_size=len(shape.required) + 1,
                key_rules=(KeyRules(dict.fromkeys(shape.required, ANYTHING), additional=refused),),
            )
            for key in optional:
                violation = intersect(violation, object_forbidding(key))
            yield violation
