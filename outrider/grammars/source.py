"""The input and the output of the grammar compiler, as the front ends see them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.errors import InvalidRequestError
from outrider.wire.worker_pb2 import Grammar

MAX_SOURCE_BYTES = 1 << 20
MAX_MESSAGE = 500  # characters of an error or a warning, which may quote the request's own keys

WHITE_SPACE = r"(?:\r?\n[ \t]{0,64}|[ \t\r\n]{0,16})"
"""The terminal WS, as Python and llguidance both read it. It is bounded, so that a model cannot stall in it."""

Structure = dict[str, Any]
"""A structural format, as xgrammar takes it."""


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot be followed any further. The request is at fault."""


@dataclass(frozen=True)
class TaggedParameters:
    """Arguments that are written one by one between tags, with no braces around them and no commas between them.

    Each is white space, `before_name`, its name, one of `after_name`, its value and `end`. A string is written as it
    is, with no quotes or escapes, and any other value as JSON. True, False and None may be written as in Python.
    """

    before_name: str
    after_name: Sequence[str]
    end: str
    after_name_of_json: Sequence[str] = ()  # in place of `after_name`, in a format that says which values are strings

    @property
    def closing_tag(self) -> str:
        """A line break at the start of `end` may be left out, as models do after an empty value."""
        return self.end.removeprefix("\n")


@dataclass(frozen=True)
class SchemaRule:
    """A rule of a grammar that stands for the values of a JSON schema. It takes no white space at either end."""

    schema: Any
    owner: str = ""  # for messages, such as "the tool 'search'"
    strict: bool = True  # a keyword that cannot be enforced is an error, and not a warning
    any_order: bool = False  # of an object's keys
    parameters: TaggedParameters | None = None
    quote: str = ""  # if set, strings stand between two of these with no escapes, keys are bare, and null may be None


@dataclass(frozen=True)
class GrammarSource:
    """If it has both `lark` and `structure`, the answer may match either."""

    # For llguidance. It has the rule `start`, and can use the terminal WS, which is optional white space.
    # Names that end in an underscore and digits are reserved.
    lark: str = ""
    schemas: Mapping[str, SchemaRule] = field(default_factory=dict)  # keyed by the rule names that `lark` uses for them
    structure: Structure | None = None

    def encode(self, param: str) -> bytes:
        """Serialises the source for a compiler process. An error names the request field `param`."""
        encoded = bytearray()
        for piece in json.JSONEncoder(default=vars).iterencode(self):
            encoded += piece.encode()
            if len(encoded) > MAX_SOURCE_BYTES:
                raise InvalidRequestError(f"{param}: is too large: the limit is {MAX_SOURCE_BYTES >> 20} MiB", param)
        return bytes(encoded)

    @classmethod
    def decode(cls, encoded: bytes) -> "GrammarSource":
        fields = json.loads(encoded)
        schemas = {
            name: SchemaRule(**rule | {"parameters": rule["parameters"] and TaggedParameters(**rule["parameters"])})
            for name, rule in fields["schemas"].items()
        }
        return cls(fields["lark"], schemas, fields["structure"])


@dataclass(frozen=True)
class ParameterTypes:
    """The JSON types that each tagged parameter may have: null, boolean, integer, number, string, array or object.

    Where a string and another type are both allowed, the grammar makes sure that a text which reads as the other type
    is a valid value of it. A text reads as an array or an object if it starts as one: see `READS_AS`.
    """

    listed: Mapping[str, frozenset[str]]
    others: frozenset[str]

    def of(self, name: str) -> frozenset[str]:
        return self.listed.get(name, self.others)


READS_AS = {
    "null": r"null|None",
    "boolean": r"true|false|True|False",
    "integer": r"-?(?:0|[1-9][0-9]*)",
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "array": r'\[[ \t\r\n]*["\[{\]0-9tfn-](?s:.*)',
    "object": r'\{[ \t\r\n]*["}](?s:.*)',
}
"""For each type but string, a regular expression for the whole text of a tagged parameter."""


@dataclass(frozen=True)
class CompiledGrammar:
    grammar: Grammar
    warnings: Sequence[str] = ()  # the parts of the schemas that are not enforced
    parameter_types: Mapping[str, ParameterTypes] = field(default_factory=dict)  # for each rule with tagged parameters
