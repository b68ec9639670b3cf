"""The Lark rules for the values of one JSON schema."""

from collections.abc import Callable
from dataclasses import replace

from outrider.grammars import orders
from outrider.grammars.cases import Cases, string_regex
from outrider.grammars.document import Subschema
from outrider.grammars.lark import Lark, quoted, repeated
from outrider.grammars.notation import JsonNotation, QuotedNotation
from outrider.grammars.numbers import StepError, constant_texts, multiples_rule, number_terminal
from outrider.grammars.orders import Member, MemberList
from outrider.grammars.regex import Regex
from outrider.grammars.shapes import Negation, Node, Shape, all_of
from outrider.grammars.source import SchemaRule

MemberWriter = Callable[[str | Regex, Node], str]
"""Returns the symbols for one member, given its key (or a set of keys) and the node of its value."""

_MAX_UNESCAPED_LENGTH = 10_000
_MAX_UNIQUE = orders.PARAMETER_BITS - 6  # each has a bit, and six more count them


class ValueRules:
    def __init__(self, lark: Lark, rule: SchemaRule) -> None:
        self.cases = Cases(rule.schema)
        self.gaps: dict[str, None] = {}  # in the order in which they were found
        # Warnings about properties that allow no value, which is probably a mistake.
        self.omissions: dict[str, None] = {}
        self._lark = lark
        self._any_order = rule.any_order
        self._notation = QuotedNotation(lark, rule.quote) if rule.quote else JsonNotation(lark)
        self._symbols: dict[Node, str] = {}
        self._undefined: list[tuple[str, list[Shape]]] = []

    def symbol(self, node: Node) -> str:
        """The node must have a value. Arrays and objects are defined later by `finish`, so that depth uses no stack."""
        if node not in self._symbols:
            cases = self.cases.of(node)
            if any(case.kind in ("array", "object") for case in cases):
                self._symbols[node] = self._lark.new_name()
                self._undefined.append((self._symbols[node], cases))
            else:
                self._symbols[node] = self.rule(cases)
        return self._symbols[node]

    def rule(self, cases: list[Shape]) -> str:
        return self._lark.rule(*self._options(cases))

    def finish(self) -> None:
        while self._undefined:
            name, cases = self._undefined.pop()
            self._lark.define(name, self._options(cases))

    def note(self, *gaps: str) -> None:
        self.gaps.update(dict.fromkeys(gaps))

    def texts(self, shape: Shape, has_escapes: bool) -> Regex:
        """Returns a string's texts.

        Without escapes they must exclude the closing delimiter, which is costly with a pattern.
        """
        if not has_escapes and shape.patterns and (shape.max_size or 0) > _MAX_UNESCAPED_LENGTH:
            reason = f"beside a pattern in this model's format, it can be at most {_MAX_UNESCAPED_LENGTH}"
            self.note(shape.gap("maxLength", reason))
            shape = replace(shape, max_size=None)
        return string_regex(shape)

    def number(self, shape: Shape, may_be_rule: bool = True) -> str:
        """Returns the name of a terminal, or of a rule if the name is in lower case."""
        if shape.values is not None:
            return self._lark.terminal(*map(quoted, constant_texts(shape)))
        try:
            return self._lark.terminal(number_terminal(shape))
        except StepError:
            if may_be_rule and (rule := multiples_rule(shape)):
                return self._lark.rule(rule)
        self.note(shape.gap("multipleOf", "this step needs a minimum and a maximum, at most 1000 steps apart"))
        return self._lark.terminal(number_terminal(replace(shape, step=None, avoided_steps=())))

    def members(self, shape: Shape, write: MemberWriter, separator: str) -> str | None:
        """Returns a rule for one or more members of the object, or None if it can have none."""
        members = self.cases.members(shape)
        if shape.key_names:
            self.note(*(gap for case in self.cases.of(shape.key_names) if case.kind == "string" for gap in case.gaps))
        for key in shape.listed:
            match shape.node_of(key):
                case [Subschema() as subschema] if (
                    subschema.schema and "not" not in subschema.keywords and not self.cases.of((subschema,))
                ):
                    self.omissions[f"the schema at {subschema.pointer} allows no value, so it is never written"] = None
        if shape.max_size == 0 or not (members.listed or members.others):
            return None
        others = members.others
        if others and shape.min_size > len(shape.required) + 1:
            if len(members.listed) >= shape.min_size:
                others = []  # they could repeat, and so be counted twice
            else:
                self.note(shape.gap("minProperties", "a key that the schema does not list could be written twice"))
        required = set(shape.required)
        listed = [Member(write(key, node), key in required) for key, node in members.listed.items()]
        other = self._lark.rule(*(write(keys, node) for keys, node in others)) if others else None
        arrange = orders.in_any_order if self._any_order else orders.in_order
        return arrange(self._lark, MemberList(listed, other, separator, shape.min_size, shape.max_size))

    def _options(self, cases: list[Shape]) -> list[str]:
        options = []
        for shape in cases:
            self.note(*shape.gaps)
            match shape.kind:
                case "null":
                    options.append(self._notation.null)
                case "boolean":
                    options += ['"true"' if value else '"false"' for value in shape.values or ()]
                case "number":
                    options.append(self.number(shape))
                case "string" if shape.values is not None:
                    options.append(self._lark.terminal(*map(self._notation.constant, shape.values)))
                case "string":
                    options.append(self._notation.string(self.texts(shape, self._notation.has_escapes)))
                case "array":
                    may_be_empty = not shape.min_size and not any(contains.least for contains in shape.contains)
                    options += self._notation.enclosed("[", self._items(shape), "]", may_be_empty)
                case "object":
                    members = self.members(shape, self._member, self._notation.comma)
                    options += self._notation.enclosed("{", members, "}", not shape.min_size and not shape.required)
        return list(dict.fromkeys(options))

    def _member(self, key: str | Regex, node: Node) -> str:
        return f"{self._notation.key(key)} {self.symbol(node)}"

    def _items(self, shape: Shape) -> str | None:
        """Returns a rule for one or more items, or None if the array can have none."""
        comma, most = self._notation.comma, self.cases.longest_array(shape)
        if most == 0:
            return None
        if shape.contains:
            is_alone = len(shape.contains) == 1 and not (shape.prefix or shape.unique) and most is None
            if is_alone and shape.min_size <= max(shape.contains[0].least, 1):
                return self._containing(shape)
            self.note(shape.gap("contains", "it stands beside other rules for the array's length or items"))
        if shape.unique and most != 1:
            constants = None if shape.prefix else self.cases.constants(shape.item(0))
            if constants and len(constants) <= _MAX_UNIQUE:
                listed = [Member(self.rule([constant])) for constant in constants]
                most = most if most is None or most < len(listed) else None
                return orders.in_any_order(self._lark, MemberList(listed, None, comma, shape.min_size, most))
            self.note(shape.gap("uniqueItems", f"the items are not from an enum of at most {_MAX_UNIQUE} values"))

        count = len(shape.prefix) if most is None else min(most, len(shape.prefix))
        rest = ""
        if most is None or most > count:
            item = self.symbol(shape.item(count))
            most_left = None if most is None else most - count
            rest = orders.separated(self._lark, item, comma, shape.min_size - count, most_left)
        for index in reversed(range(count)):
            item = self.symbol(shape.item(index))
            options = [f"{item} {comma} {rest}"] if rest else []
            if index + 1 >= shape.min_size:
                options.append(item)
            rest = self._lark.rule(*options)
        return rest

    def _containing(self, shape: Shape) -> str | None:
        [(node, least, most)] = shape.contains
        lark, comma = self._lark, self._notation.comma
        matching = all_of(shape.item(0), node)
        other = shape.item(0)
        if most is not None:
            other = all_of(other, (Negation(node, "contains", shape.pointers["contains"]),))
        before = after = ""
        options = []
        if self.cases.has_value(other):
            before, after = f"({self.symbol(other)} {comma})*", f"({comma} {self.symbol(other)})*"
            if not least:
                options.append(f"{self.symbol(other)} {after}")
        if most != 0 and self.cases.has_value(matching):
            further = lark.rule(f"{after} {comma} {self.symbol(matching)}")
            # Without `most`, `other` covers matching items too.
            further = repeated(further, max(least - 1, 0), (most or least) - 1)
            options.append(f"{before} {self.symbol(matching)} {further} {after}")
        return lark.rule(*options) if options else None
