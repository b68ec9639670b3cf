"""Reads a schema as a union of shapes. The result is exact, except for the gaps that each shape records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from outrider.grammars.document import SchemaDocument, Subschema
from outrider.grammars.keywords import constant_shapes, own_shapes, with_gap
from outrider.grammars.shapes import (
    ANYTHING,
    KINDS,
    NOTHING,
    KeyRules,
    Negation,
    Node,
    Shape,
    all_of,
    allows_scalar,
    gap,
    intersect,
    kind_of,
    object_forbidding,
    object_requiring,
)
from outrider.grammars.source import GrammarError

MAX_SHAPES = 64  # the most that combining two unions may produce, unless one of them already had more
TOO_MANY_CASES = f"it makes more than {MAX_SHAPES} cases"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_LOOKAHEAD = 3  # how many levels of required members are searched for a contradiction


class NormalForm:
    def __init__(self, schema: Any) -> None:
        self._document = SchemaDocument(schema)
        self._shapes: dict[Node, list[Shape]] = {}
        self._reading: set[Node] = set()
        self._looking_ahead = 0
        self._contradictory: dict[tuple[Node, int], bool] = {}
        self._everything = own_shapes(Subschema("true", True), self.node_of)
        self.root = self.node_of(self._document.root)

    def node_of(self, subschema: Subschema) -> Node:
        """A plain `$ref` gets the node of its target, so that both share one rule of the grammar."""
        followed = {subschema}
        while subschema.keywords.keys() == {"$ref"} and (target := self._document.target(subschema)):
            if target in followed:
                raise _circular(subschema)
            subschema = target
            followed.add(subschema)
        if subschema.schema is False:
            return NOTHING
        return (subschema,) if subschema.keywords else ANYTHING

    def shapes(self, node: Node) -> list[Shape]:
        if node not in self._shapes:
            if node in self._reading:
                if self._looking_ahead:
                    raise _circular(node[0])
                return with_gap(self._everything, gap("$ref", node[0].pointer, "this schema is a part of itself"))
            self._reading.add(node)
            try:
                self._shapes[node] = self._read(node)
            finally:
                self._reading.discard(node)
        return self._shapes[node]

    def may_allow(self, node: Node, value: Any) -> bool:
        """Whether the node allows a scalar `value`. The answer is True if a gap leaves it in doubt."""
        return any(
            shape.kind == kind_of(value)
            and (shape.values is None or value in shape.values)
            and allows_scalar(shape, value)
            and not self._negates(shape, value)
            for shape in self.shapes(node)
        )

    def _negates(self, shape: Shape, value: Any) -> bool:
        negated = (other for negation in shape.negations for other in self.shapes(negation.node))
        return any(other.kind == shape.kind and self._surely_has(other, value) for other in negated)

    def _surely_has(self, shape: Shape, value: Any) -> bool:
        return (
            (shape.values is None or value in shape.values)
            and not shape.gaps
            and allows_scalar(shape, value)
            and not any(self.may_allow(negation.node, value) for negation in shape.negations)
        )

    def is_contradictory(self, shape: Shape, depth: int = _LOOKAHEAD) -> bool:
        """True means that no value has the shape. False may also mean that the search was too shallow to tell."""
        if shape.values is not None:
            return not any(allows_scalar(shape, value) and not self._negates(shape, value) for value in shape.values)
        if shape.exceeds_max_size:
            return True
        if shape.low and shape.high and shape.low.value >= shape.high.value:
            return shape.low.value > shape.high.value or shape.low.exclusive or shape.high.exclusive
        return any(self._has_no_value(node, depth) for node in _needed(shape))

    def _has_no_value(self, node: Node, depth: int) -> bool:
        if NOTHING[0] in node:
            return True
        if depth == 0:
            return False
        if (node, depth) not in self._contradictory:
            self._looking_ahead += 1
            try:
                shapes = self.shapes(node)
                self._contradictory[node, depth] = all(self.is_contradictory(shape, depth - 1) for shape in shapes)
            except _CircularError:  # a caller is still reading this node, so the answer is not known yet
                return False
            finally:
                self._looking_ahead -= 1
        return self._contradictory[node, depth]

    def _read(self, node: Node) -> list[Shape]:
        if not node:
            return self._everything
        if len(node) > 1:
            last = node[-1]
            keyword = last.keyword if isinstance(last, Negation) else "allOf"
            return self._combine(self.shapes(node[:-1]), self.shapes(node[-1:]), keyword, last.pointer)
        [term] = node
        if isinstance(term, Negation):
            return [replace(shape, negations=(term,)) for shape in self._everything]
        if term.schema is False:
            return []
        shapes = self._everything if term.keywords.keys() <= _COMBINING else own_shapes(term, self.node_of)
        for keyword, others in self._applied(term):
            shapes = self._combine(shapes, others, keyword, term.pointer)
        return [self._with_unevaluated(shape, term) for shape in shapes]

    def _combine(self, shapes: list[Shape], others: Sequence[Shape], keyword: str, pointer: str) -> list[Shape]:
        if shapes is self._everything:  # a shape that is reached in several ways is kept once
            return list(dict.fromkeys(others))
        combined = []
        for shape in shapes:
            for other in others:
                if shape.kind == other.kind and not self.is_contradictory(met := intersect(shape, other)):
                    combined.append(met)
            if len(combined) > max(MAX_SHAPES, len(shapes), len(others)) + len(KINDS):
                return with_gap(shapes, gap(keyword, pointer, TOO_MANY_CASES))
        return combined

    def _applied(self, subschema: Subschema) -> Iterator[tuple[str, list[Shape]]]:
        """Yields each keyword that applies further schemas to the same value, with the shapes that it allows."""
        keywords, pointer = subschema.keywords, subschema.pointer

        def node(*path: str | int) -> Node:
            return self.node_of(subschema.child(*path)) if path[0] in keywords else ANYTHING

        def branches(keyword: str) -> list[Node]:
            return [node(keyword, index) for index in range(len(keywords[keyword]))]

        for keyword in ("const", "enum"):
            if keyword in keywords:
                yield keyword, constant_shapes(subschema, keyword)
        if "$ref" in keywords:
            if target := self._document.target(subschema):
                yield "$ref", self.shapes(self.node_of(target))
            else:
                yield "$ref", with_gap(self._everything, gap("$ref", pointer, "it points outside the schema"))
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keyword in keywords:
                yield keyword, with_gap(self._everything, gap(keyword, pointer, "only '$ref' is followed"))
        if "allOf" in keywords:
            yield from (("allOf", self.shapes(branch)) for branch in branches("allOf"))
        if "anyOf" in keywords:
            yield "anyOf", [shape for branch in branches("anyOf") for shape in self.shapes(branch)]
        if "oneOf" in keywords:
            yield "oneOf", self._exactly_one(branches("oneOf"), pointer)
        if "not" in keywords:
            yield "not", self.shapes((Negation(node("not"), "not", pointer),))
        if "if" in keywords and ("then" in keywords or "else" in keywords):
            otherwise = all_of((Negation(node("if"), "if", pointer),), node("else"))
            yield "if", self.shapes(all_of(node("if"), node("then"))) + self.shapes(otherwise)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in keywords.get(keyword, {}).items():
                if isinstance(needs, list):
                    present = [object_requiring(key, *needs)]
                else:
                    objects = [shape for shape in self.shapes(node(keyword, key)) if shape.kind == "object"]
                    present = [intersect(object_requiring(key), shape) for shape in objects]
                others = [shape for shape in self._everything if shape.kind != "object"]
                yield keyword, [*others, object_forbidding(key), *present]

    def _exactly_one(self, branches: Sequence[Node], pointer: str) -> list[Shape]:
        """Returns each branch minus the other branches. Branches with different discriminators need no subtraction."""
        shapes = [(index, shape) for index, branch in enumerate(branches) for shape in self.shapes(branch)]
        tags = [self._discriminators(shape) for _, shape in shapes]
        key_counts = Counter(key for own in tags for key in own)
        commonest = max(key_counts, key=key_counts.__getitem__, default=None)
        untagged = [position for position, own in enumerate(tags) if commonest not in own]
        tagged = defaultdict(list)
        for position, own in enumerate(tags):
            for value in own.get(commonest, ()):
                tagged[value].append(position)

        result = []
        for (index, shape), own in zip(shapes, tags, strict=True):
            near: Iterable[int] = range(len(shapes))
            if commonest in own:
                near = sorted({*untagged, *(position for value in own[commonest] for position in tagged[value])})
            overlapping = dict.fromkeys(
                shapes[position][0]
                for position in near
                if shapes[position][1].kind == shape.kind
                and not any(own[key].isdisjoint(values) for key, values in tags[position].items() if key in own)
            )
            negations = [
                Negation(branches[other_branch], "oneOf", pointer)
                for other_branch in overlapping
                if other_branch != index
            ]
            result.append(replace(shape, negations=(*shape.negations, *negations)))
        return result

    def _discriminators(self, shape: Shape) -> dict[str | None, set[Any]]:
        """Returns the constants that each required member can be, by key. A scalar's own constants are under None."""
        if shape.values is not None:
            return {None: set(shape.values)}
        tags: dict[str | None, set[Any]] = {}
        for key in shape.required:
            for subschema in shape.node_of(key):
                if isinstance(subschema, Subschema) and (given := subschema.keywords.keys() & {"const", "enum"}):
                    constants = constant_shapes(subschema, min(given))
                    if all(constant.values is not None for constant in constants):
                        tags[key] = {value for constant in constants for value in constant.values or ()}
        return tags

    def _with_unevaluated(self, shape: Shape, subschema: Subschema) -> Shape:
        """Applies the `unevaluated*` keywords. The shape already includes all else that applies to the same value."""
        if shape.kind == "array" and "unevaluatedItems" in subschema.keywords and shape.items is None:
            return replace(shape, items=self.node_of(subschema.child("unevaluatedItems")))
        if shape.kind != "object" or "unevaluatedProperties" not in subschema.keywords:
            return shape
        if any(rules.additional is not None for rules in shape.key_rules):
            return shape
        rest = KeyRules(
            {key: ANYTHING for rules in shape.key_rules for key in rules.properties},
            tuple((pattern, ANYTHING) for rules in shape.key_rules for pattern, _ in rules.patterns),
            self.node_of(subschema.child("unevaluatedProperties")),
        )
        return replace(shape, key_rules=(*shape.key_rules, rest), invites_keys=rest.additional != NOTHING)


class _CircularError(GrammarError):
    pass


def _circular(term: Subschema | Negation) -> GrammarError:
    return _CircularError(f"the schema at {term.pointer} is defined by itself, through '$ref'")


def _needed(shape: Shape) -> Iterator[Node]:
    """Yields the nodes of the members that every value of the shape has."""
    yield from shape.needed_items()
    yield from map(shape.node_of, shape.required)
