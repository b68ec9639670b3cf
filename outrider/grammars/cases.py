"""The cases that a grammar writes for a node: its shapes, with negations resolved and empty shapes removed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from outrider.grammars import regex
from outrider.grammars.emptiness import TooComplexError, has_text, terminal_has_text
from outrider.grammars.normal_form import NormalForm
from outrider.grammars.numbers import StepError, bounds_of, number_terminal
from outrider.grammars.patterns import Pattern, one_of
from outrider.grammars.regex import ANY_CHARACTER, ANY_TEXT, Complement, Regex
from outrider.grammars.shapes import ANYTHING, NOTHING, Likelihood, Node, Shape, all_of, allows_scalar
from outrider.grammars.subtraction import without_negations

_MAX_REGIONS = 32  # the most combinations of each size, of the patterns that one key may match together


@dataclass(frozen=True)
class Members:
    """The members that may be written in an object."""

    listed: dict[str, Node]
    others: list[tuple[Regex, Node]]  # for keys that are not listed


class Cases:
    def __init__(self, schema: Any) -> None:
        self._form = NormalForm(schema)
        self.root = self._form.root
        self._candidates: dict[Node, list[Shape]] = {}
        self._cases: dict[Node, list[Shape]] = {}
        self._has_value: dict[Node, bool] = {}
        self._searching: set[Node] = set()
        self._failed: set[Node] = set()  # nodes without a value so far, which a node in `_searching` may yet change

    def of(self, node: Node) -> list[Shape]:
        if node not in self._cases:
            shapes = [shape for shape in self._candidates_of(node) if self._has_members(shape)]
            self._cases[node] = [shape for shape in shapes if shape.likelihood != Likelihood.UNLIKELY] or shapes
        return self._cases[node]

    def has_value(self, node: Node) -> bool:
        """Whether the node allows a finite value. A node that is still being searched counts as having none."""
        if node in self._has_value:
            return self._has_value[node]
        if node in self._searching or node in self._failed:
            return False
        self._searching.add(node)
        found = any(map(self._has_members, self._candidates_of(node)))
        self._searching.remove(node)
        if found:
            self._has_value[node] = True
        else:
            self._failed.add(node)
        if not found and not self._searching:
            self._has_value |= dict.fromkeys(self._failed, False)
        if found or not self._searching:
            self._failed.clear()
        return found

    def pointer_without_value(self) -> str:
        """For a root that allows no value, returns the pointer of the innermost required property that allows none."""
        node, seen = self.root, set()
        while node not in seen:
            seen.add(node)
            pointer = next((term.pointer for term in node if term.pointer.startswith("#")), None)
            objects = self._form.shapes(node) if pointer else []
            nodes = [shape.node_of(key) for shape in objects for key in shape.required]
            node = next((own for own in nodes if NOTHING[0] not in own and not self.has_value(own)), node)
        return pointer or "#"

    def members(self, shape: Shape) -> Members:
        names = [case for case in self.of(shape.key_names) if case.kind == "string"]
        keys = list(shape.listed)
        others = []
        if all(case.values is not None for case in names):
            keys += [key for case in names for key in case.values or ()]
        else:
            others = list(self._other_members(shape, regex.choice(*map(string_regex, names))))
        nodes = {key: shape.node_of(key) for key in keys if self._allows_key(shape, key)}
        return Members({key: node for key, node in nodes.items() if self.has_value(node)}, others)

    def longest_array(self, shape: Shape) -> int | None:
        for index in range(len(shape.prefix) + 1):
            if index == shape.max_size or not self.has_value(shape.item(index)):
                return index
        return shape.max_size

    def constants(self, node: Node) -> list[Shape] | None:
        """Returns a shape for each of the node's values, or None unless they are all listed as constants."""
        cases = self._candidates_of(node)
        if any(case.values is None for case in cases):
            return None
        distinct = {(case.kind, value): case for case in cases for value in case.values or ()}
        return [replace(case, values=(value,)) for (_, value), case in distinct.items()]

    def _candidates_of(self, node: Node) -> list[Shape]:
        if node not in self._candidates:
            shapes = (case for shape in self._form.shapes(node) for case in without_negations(self._form, shape))
            self._candidates[node] = list(filter(None, map(_writable, shapes)))
        return self._candidates[node]

    def _has_members(self, shape: Shape) -> bool:
        """Whether the members that an array or object must have can be written."""
        if shape.exceeds_max_size:
            return False
        if shape.kind == "array":
            needed = shape.needed_items()
            for contains in shape.contains:
                if contains.most is not None and contains.most < contains.least:
                    return False
                if shape.max_size is not None and shape.max_size < contains.least:
                    return False
                if contains.least:
                    needed.append(shape.item(0) if shape.prefix else all_of(shape.item(0), contains.node))
            if not all(map(self.has_value, needed)):
                return False
            constants = self.constants(shape.item(0)) if shape.unique and shape.min_size and not shape.prefix else None
            return constants is None or len(constants) >= shape.min_size
        if not all(self._allows_key(shape, key) and self.has_value(shape.node_of(key)) for key in shape.required):
            return False
        if shape.kind == "object" and shape.min_size > len(shape.required):
            members = self.members(shape)
            return bool(members.others) or len(members.listed) >= shape.min_size
        return True

    def _allows_key(self, shape: Shape, key: str) -> bool:
        return not shape.key_names or self._form.may_allow(shape.key_names, key)

    def _other_members(self, shape: Shape, names: Regex) -> Iterator[tuple[Regex, Node]]:
        """Yields the unlisted keys and their nodes, grouped by which of the object's patterns they match."""
        patterns = {p.source: p.regex for rules in shape.key_rules for p, _ in rules.patterns if p.regex}
        named = dict.fromkeys([*shape.listed, *(key for rules in shape.key_rules for key in rules.properties)])
        is_open = shape.invites_keys or not shape.lists_keys or shape.min_size > len(shape.listed)
        for count in range(0 if is_open else 1, len(patterns) + 1):
            if count > 1 and math.comb(len(patterns), count) > _MAX_REGIONS:
                break
            for matched in itertools.combinations(patterns, count):
                nodes = []
                for rules in shape.key_rules:
                    own = [node for pattern, node in rules.patterns if pattern.source in matched]
                    nodes += own or [rules.additional or ANYTHING]
                if not self.has_value(node := all_of(*nodes)):
                    continue
                parts = [part if source in matched else Complement(part) for source, part in patterns.items()]
                if named:
                    parts.append(Complement(one_of(list(named)).regex or regex.NO_TEXT))
                keys = regex.intersection(names, *parts)
                if (names == ANY_TEXT and not patterns) or _surely_has_text(keys):
                    yield keys, node


def string_regex(shape: Shape) -> Regex:
    if shape.values is not None:
        return regex.choice(*map(regex.literal, shape.values))
    length = regex.Repeat(ANY_CHARACTER, shape.min_size, shape.max_size)
    return regex.intersection(*(pattern.regex for pattern in shape.patterns if pattern.regex), length)


def _surely_has_text(texts: Regex) -> bool:
    try:
        return has_text(texts)
    except TooComplexError:
        return False


def _writable(shape: Shape) -> Shape | None:
    """Records the patterns that cannot be enforced as gaps. Returns None for a scalar shape that has no values."""
    if shape.values is not None:
        values = tuple(value for value in shape.values if allows_scalar(shape, value))
        return replace(shape, values=values) if values else None
    if shape.kind == "string" and shape.patterns:
        return _writable_string(shape)
    if shape.kind == "number":
        return shape if _has_number(shape) else None
    unusable = [pattern for rules in shape.key_rules for pattern, _ in rules.patterns if not pattern.regex]
    return _with_gaps(shape, "patternProperties", unusable)


def _writable_string(shape: Shape) -> Shape | None:
    try:
        if has_text(string_regex(shape)):
            return _with_gaps(shape, "pattern", [pattern for pattern in shape.patterns if not pattern.regex])
    except TooComplexError:
        return replace(shape, patterns=(), gaps=(*shape.gaps, shape.gap("pattern", "it is too complex")))
    # A format is only an annotation to JSON Schema, so a pattern that contradicts it wins.
    patterns = tuple(pattern for pattern in shape.patterns if not pattern.format)
    is_overruled = 0 < len(patterns) < len(shape.patterns) and shape.pointers["format"] == shape.pointers.get("pattern")
    return _writable_string(replace(shape, patterns=patterns)) if is_overruled else None


def _with_gaps(shape: Shape, keyword: str, unusable: list[Pattern]) -> Shape:
    gaps = tuple(shape.gap(keyword, pattern.obstacle) for pattern in unusable)
    return replace(shape, gaps=shape.gaps + gaps) if gaps else shape


def _has_number(shape: Shape) -> bool:
    low, high = bounds_of(shape)
    if low is not None and high is not None and low > high:
        return False
    try:
        return not shape.avoided_steps or terminal_has_text(number_terminal(shape))
    except (StepError, TooComplexError):
        return True
