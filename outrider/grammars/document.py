"""Finds the subschemas of a JSON schema, follows `$ref`, and checks that keywords are well formed."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from outrider.grammars.source import GrammarError

TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")
_DEFAULT_BASE = "https://schema.invalid/root"  # only for joining references: nothing is ever fetched


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_count(value: Any) -> bool:
    return (type(value) is int or (type(value) is float and value.is_integer())) and value >= 0


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _is_types(value: Any) -> bool:
    return bool(value) and all(name in TYPES for name in (value if isinstance(value, list) else [value]))


def _object_of(is_member: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_member, value.values()))


_NUMBER = "a number within the range of a 64-bit float"
_FORMS: list[tuple[str, Callable[[Any], bool], str]] = [
    ("type", _is_types, f"one or a list of {', '.join(TYPES)}"),
    ("enum", lambda value: isinstance(value, list), "a list"),
    ("const", lambda _: True, ""),
    ("minimum maximum", _is_number, _NUMBER),
    ("exclusiveMinimum exclusiveMaximum", lambda value: _is_number(value) or isinstance(value, bool), _NUMBER),
    ("multipleOf", lambda value: _is_number(value) and value > 0, f"positive, and {_NUMBER}"),
    ("minLength maxLength minItems maxItems minProperties maxProperties", _is_count, "a whole number, 0 or more"),
    ("minContains maxContains", _is_count, "a whole number, 0 or more"),
    ("pattern format $ref $dynamicRef $recursiveRef", lambda value: isinstance(value, str), "a string"),
    ("uniqueItems", lambda value: isinstance(value, bool), "true or false"),
    ("required", lambda value: _is_names(value) or isinstance(value, bool), "a list of strings"),
    ("items", lambda value: _is_schema(value) or _is_schemas(value), "a schema"),
    ("additionalItems unevaluatedItems contains not if then else", _is_schema, "a schema"),
    ("additionalProperties unevaluatedProperties propertyNames", _is_schema, "a schema"),
    ("allOf anyOf oneOf prefixItems", _is_schemas, "a list of schemas"),
    ("properties patternProperties dependentSchemas", _object_of(_is_schema), "an object of schemas"),
    ("dependentRequired", _object_of(_is_names), "an object of lists of strings"),
    ("dependencies", _object_of(lambda value: _is_names(value) or _is_schema(value)), "an object of lists or schemas"),
]
_KEYWORDS = {keyword: (is_valid, form) for keywords, is_valid, form in _FORMS for keyword in keywords.split()}


@dataclass(frozen=True)
class Subschema:
    """A part of a schema, identified by its JSON pointer."""

    pointer: str
    schema: Any = field(compare=False)
    base: str = field(default=_DEFAULT_BASE, compare=False)  # the URI that its references are relative to

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords that constrain a value, without the annotations."""
        if not _is_schema(self.schema):
            raise GrammarError(f"the schema at {self.pointer} is invalid: it must be an object, true or false")
        found = {key: value for key, value in self.schema.items() if key in _KEYWORDS} if self._is_object else {}
        for keyword, value in found.items():
            is_valid, form = _KEYWORDS[keyword]
            if not is_valid(value):
                raise GrammarError(f"the keyword {keyword!r} at {self.pointer} is invalid: it must be {form}")
        return found

    def child(self, *path: str | int) -> "Subschema":
        pointer, schema = self.pointer, self.schema
        for step in path:
            pointer += "/" + str(step).replace("~", "~0").replace("/", "~1")
            schema = schema[step]
        return Subschema(pointer, schema, _base(schema, self.base))

    @property
    def _is_object(self) -> bool:
        return isinstance(self.schema, dict)


def _identifier(schema: Any) -> str:
    identifier = schema.get("$id", schema.get("id")) if isinstance(schema, dict) else None
    return identifier if isinstance(identifier, str) else ""


def _joined(base: str, reference: str) -> tuple[str, str]:
    """Resolves a reference to a document's URI and a fragment."""
    try:
        path, fragment = urldefrag(reference)
        return urljoin(base, path), unquote(fragment)
    except ValueError:
        return reference, ""


def _base(schema: Any, outer: str) -> str:
    identifier = _identifier(schema)
    return _joined(outer, identifier)[0] if identifier else outer


class SchemaDocument:
    def __init__(self, schema: Any) -> None:
        self.root = Subschema("#", schema, _base(schema, _DEFAULT_BASE))

    def target(self, subschema: Subschema) -> Subschema | None:
        """Returns what the subschema's `$ref` points to, or None if that is in another document."""
        reference = subschema.keywords["$ref"]
        uri, fragment = _joined(subschema.base, reference)
        resource = self.root if uri == self.root.base else self._identified.get((uri, ""))
        if resource is None:
            return None
        if fragment and not fragment.startswith("/"):
            target = self._identified.get((uri, fragment))
        else:  # many schemas give their parts an `id`, and still mean the root by '#'
            target = _follow(resource, fragment) or (_follow(self.root, fragment) if reference[:1] == "#" else None)
        if target is None:
            raise GrammarError(f"the '$ref' at {subschema.pointer} points to nothing: {reference}")
        return target

    @cached_property
    def _identified(self) -> dict[tuple[str, str], Subschema]:
        """The subschemas that have an id or an anchor, by URI and anchor."""
        found: dict[tuple[str, str], Subschema] = {}
        for subschema in _objects(self.root):
            if identifier := _identifier(subschema.schema):
                found.setdefault((subschema.base, _joined(subschema.base, identifier)[1]), subschema)
            if isinstance(anchor := subschema.schema.get("$anchor", subschema.schema.get("$dynamicAnchor")), str):
                found.setdefault((subschema.base, anchor), subschema)
        return found


def pointer_steps(pointer: str) -> list[str]:
    """Returns the unescaped steps of a JSON pointer, ignoring what stands before its first slash."""
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def _follow(subschema: Subschema, pointer: str) -> Subschema | None:
    try:
        for name in pointer_steps(pointer):
            subschema = subschema.child(int(name) if isinstance(subschema.schema, list) else name)
    except (LookupError, TypeError, ValueError):
        return None
    return subschema


def _objects(subschema: Subschema) -> Iterator[Subschema]:
    if isinstance(subschema.schema, dict):
        yield subschema
        for key in subschema.schema:
            yield from _objects(subschema.child(key))
    elif isinstance(subschema.schema, list):
        for index in range(len(subschema.schema)):
            yield from _objects(subschema.child(index))
