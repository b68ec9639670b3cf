"""The Lark rules for a tool's arguments, in formats that write each between tags and strings without quotes."""

from collections.abc import Iterator

from outrider.grammars.lark import Lark, as_text, quoted
from outrider.grammars.notation import ended_by
from outrider.grammars.regex import Regex
from outrider.grammars.shapes import Node, Shape
from outrider.grammars.source import READS_AS, GrammarError, ParameterTypes, TaggedParameters
from outrider.grammars.values import ValueRules

_UNLISTED_NAME = r'/[^\x00-\x1f<>"]+/'
_WORDS = {None: '"null" | "None"', True: '"true" | "True"', False: '"false" | "False"'}


class ParameterRules:
    def __init__(self, lark: Lark, values: ValueRules, tags: TaggedParameters, objects: list[Shape]) -> None:
        self._lark = lark
        self._values = values
        self._tags = tags
        self._objects = objects
        self.types = self._types()

    def options(self) -> list[str]:
        options = []
        for shape in self._objects:
            self._values.note(*shape.gaps)
            if members := self._values.members(shape, self._parameter, separator=""):
                options.append(members)
            if not shape.required and not shape.min_size:
                options.append('""')
        return options

    def _types(self) -> ParameterTypes:
        """Merges the types of all the object shapes, because the parser does not know which one a call matches."""
        cases = self._values.cases
        members = [cases.members(shape) for shape in self._objects]
        others = frozenset(_type(case) for own in members for _, node in own.others for case in cases.of(node))
        listed: dict[str, frozenset[str]] = {}
        for own in members:
            for name, node in own.listed.items():
                listed[name] = listed.get(name, frozenset()) | set(map(_type, cases.of(node)))
        for name in listed:
            if any(own.others and name not in own.listed for own in members):
                listed[name] |= others
        return ParameterTypes(listed, others)

    def _parameter(self, key: str | Regex, node: Node) -> str:
        lark, tags = self._lark, self._tags
        if isinstance(key, str):
            name, kinds = quoted(key), self.types.of(key)
        else:
            name = lark.terminal(f"{lark.regex(key, as_text)} & {_UNLISTED_NAME}")
            kinds = (
                self.types.others.union(*self.types.listed.values()) if len(self._objects) > 1 else self.types.others
            )
        cases = self._values.cases.of(node)
        self._values.note(*(gap for case in cases for gap in case.gaps))
        strings = self._strings(cases, frozenset() if tags.after_name_of_json else kinds)
        others = list(self._others(cases))
        options = []
        for after, values in ((tags.after_name, strings), (tags.after_name_of_json or tags.after_name, others)):
            if values:
                options.append(f"{lark.terminal(f'{name} {lark.terminal(*map(quoted, after))}')} {lark.rule(*values)}")
        return f"WS {quoted(tags.before_name)} {lark.rule(*options)}"

    def _strings(self, cases: list[Shape], kinds: frozenset[str]) -> list[str]:
        """Returns the string options, excluding the texts that the parser would read as another of `kinds`."""
        excluded = [READS_AS[kind] for kind in sorted(kinds - {"string"})]
        strings = [case for case in cases if case.kind == "string"]
        if any(self._tags.closing_tag in value for case in strings for value in case.values or ()):
            raise GrammarError(
                f"a constant has {self._tags.closing_tag!r} in it, which this model's format cannot write"
            )
        texts = [self._values.texts(case, has_escapes=False) for case in strings]
        return [ended_by(self._lark, own, self._tags.end, excluded) for own in texts]

    def _others(self, cases: list[Shape]) -> Iterator[str]:
        """A scalar and its end tag are one terminal, because the lexer would not backtrack after trying a longer
        string.
        """
        end = self._lark.terminal(quoted(self._tags.end), quoted(self._tags.closing_tag))
        for case in cases:
            if case.kind in ("null", "boolean"):
                yield from (self._lark.terminal(f"({_WORDS[value]}) {end}") for value in case.values or ())
            elif case.kind == "number":
                number = self._values.number(case, may_be_rule=all(other.kind != "string" for other in cases))
                yield f"{number} {end}" if number.islower() else self._lark.terminal(f"{number} {end}")
            elif case.kind != "string":
                yield f"{self._values.rule([case])} {end}"


def _type(shape: Shape) -> str:
    return "integer" if shape.integer and shape.values is None else shape.kind
