"""The three notations for a call's arguments: JSON, JSON with a custom quote, and tagged parameters."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from outrider.api.body_size import parse_json
from outrider.api.chat.formats.readers import ArgumentsReader, TaggedReader, ValueReader
from outrider.grammars.source import ParameterTypes, SchemaRule, TaggedParameters

Mark = Callable[[str], str]


class Arguments(Protocol):
    @property
    def literals(self) -> Sequence[str]: ...

    def rule(self, as_json: SchemaRule) -> SchemaRule: ...

    def reader(self, types: ParameterTypes | None) -> ArgumentsReader: ...

    def write(self, arguments: str, mark: Mark) -> str:
        """Converts JSON arguments to this notation. Anything but an object, such as a truncated call, is unchanged."""


@dataclass(frozen=True)
class JsonArguments:
    literals: Sequence[str] = ()

    def rule(self, as_json: SchemaRule) -> SchemaRule:
        return as_json

    def reader(self, types: ParameterTypes | None) -> ArgumentsReader:
        return ValueReader()

    def write(self, arguments: str, mark: Mark) -> str:
        return arguments


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON, but keys are bare, and a string stands between two of `quote` with no escapes."""

    quote: str

    @property
    def literals(self) -> Sequence[str]:
        return [self.quote]

    def rule(self, as_json: SchemaRule) -> SchemaRule:
        return replace(as_json, quote=self.quote)

    def reader(self, types: ParameterTypes | None) -> ArgumentsReader:
        return ValueReader(self.quote)

    def write(self, arguments: str, mark: Mark) -> str:
        quote = mark(self.quote)

        def spell(value: Any) -> str:
            if isinstance(value, dict):
                return "{" + ",".join(f"{key}:{spell(each)}" for key, each in value.items()) + "}"
            if isinstance(value, list):
                return "[" + ",".join(map(spell, value)) + "]"
            return quote + value + quote if isinstance(value, str) else json.dumps(value)

        return arguments if (values := _object(arguments)) is None else spell(values)


@dataclass(frozen=True)
class TaggedArguments:
    """Each parameter stands between tags. White space may come before each parameter, and after the last."""

    tags: TaggedParameters

    @property
    def literals(self) -> Sequence[str]:
        return [self.tags.before_name, *self.tags.after_name, *self.tags.after_name_of_json, self.tags.end]

    def rule(self, as_json: SchemaRule) -> SchemaRule:
        return replace(as_json, parameters=self.tags)

    def reader(self, types: ParameterTypes | None) -> ArgumentsReader:
        assert types, "the grammar reports them for every rule with tagged parameters"
        return TaggedReader(self.tags, types)

    def write(self, arguments: str, mark: Mark) -> str:
        if (values := _object(arguments)) is None:
            return arguments
        tags, written = self.tags, []
        for name, value in values.items():
            after_name, text = tags.after_name, value
            if not isinstance(value, str):
                after_name, text = tags.after_name_of_json or after_name, json.dumps(value, ensure_ascii=False)
            written += ["\n", mark(tags.before_name), name, mark(after_name[0]), text, mark(tags.end)]
        return "".join(written) + "\n"


def _object(arguments: str) -> dict[str, Any] | None:
    try:
        values = parse_json(arguments or "{}")
    except (ValueError, RecursionError):
        return None
    return values if isinstance(values, dict) else None
