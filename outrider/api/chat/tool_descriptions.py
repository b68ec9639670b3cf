"""Simpler forms of a tool, for templates that walk its schema and cannot handle all of JSON Schema.

These change only what the prompt shows. A call's grammar comes from the schema as it was sent.
"""

import json
from collections.abc import Iterator
from typing import Any

from outrider.api.schema.base import Json
from outrider.grammars.document import pointer_steps

_DEFINITIONS = ("$defs", "definitions")
_MAX_GROWTH = 8  # the factor by which inlining references may enlarge a schema
_NO_PARAMETERS: Json = {"type": "object", "properties": {}, "required": []}


def has_definitions(tool: Json) -> bool:
    return any(name in tool["function"].get("parameters", {}) for name in _DEFINITIONS)


def simpler_forms(tool: Json) -> Iterator[Json]:
    """Yields the closest form first. The last has the schema as text in its description, which any template shows."""
    function = tool["function"]
    description, schema = function.get("description", ""), function.get("parameters", {})

    def form(description: str, parameters: Json) -> Json:
        return tool | {"function": function | {"description": description, "parameters": parameters}}

    text = json.dumps(schema, ensure_ascii=False)
    if not has_definitions(tool):
        yield form(description, _NO_PARAMETERS | schema)
    try:
        plain = _Simplifier(schema, _MAX_GROWTH * len(text)).simplify(schema)
    except (LookupError, TypeError, ValueError, RecursionError):
        pass
    else:
        yield form(description, _NO_PARAMETERS | plain)
    yield form(f"{description} The JSON Schema of its arguments: {text}".lstrip(), _NO_PARAMETERS)


def _implied_type(schema: Json) -> str:
    if "properties" in schema:
        return "object"
    return "array" if "items" in schema else "any"


class _Simplifier:
    """Inlines references, and gives each schema a single `type`. It raises for a schema that refers to itself."""

    def __init__(self, root: Json, budget: int) -> None:
        self._root = root
        self._budget = budget  # in characters

    def simplify(self, schema: Any) -> Json:
        if isinstance(schema, bool):
            return {"type": "any"}
        plain = {name: value for name, value in dict(schema).items() if name not in _DEFINITIONS}
        if "$ref" in plain:
            target = self._resolve(plain.pop("$ref"))
            return self.simplify(target | plain)
        if "properties" in plain:
            plain["properties"] = {name: self.simplify(each) for name, each in dict(plain["properties"]).items()}
        for name in ("items", "additionalProperties"):
            if isinstance(plain.get(name), dict):
                plain[name] = self.simplify(plain[name])
        for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
            if name in plain:
                plain[name] = [self.simplify(each) for each in plain[name]]
        kind = plain.get("type") or _implied_type(plain)
        return plain | {"type": kind if isinstance(kind, str) else " | ".join(kind)}

    def _resolve(self, reference: str) -> Json:
        if str(reference).partition("/")[0] != "#":
            raise LookupError("only pointers from the schema's root are inlined")
        target = self._root
        for step in pointer_steps(reference):
            target = target[step]
        self._budget -= len(json.dumps(target, ensure_ascii=False))
        if self._budget < 0:
            raise ValueError("the references are circular, or too many to write out")
        return target
