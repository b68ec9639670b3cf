"""Builds the grammar that a request's answer must follow, from its tools and its response format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from outrider.api.chat.formats.base import AnswerKind, ToolFormat
from outrider.api.chat.formats.grammar import rule_name, tool_grammar
from outrider.api.chat.formats.parser import AnswerParser, ToolCallParser
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, Function, RawPrompt, Tool
from outrider.errors import InvalidRequestError
from outrider.grammars.source import CompiledGrammar, GrammarSource, SchemaRule, Structure

_ANY_OBJECT = {"type": "object"}


class AnswerSpec(NamedTuple):
    """What the answer may contain: its grammar, and the tools that it may call."""

    grammar: GrammarSource | None = None
    param: str = ""  # the request field that an error names if the grammar does not compile
    kind: AnswerKind = "mixed"
    functions: Sequence[Function] = ()

    def parser(self, tool_format: ToolFormat, compiled: CompiledGrammar | None) -> AnswerParser:
        """Returns a new parser for one choice."""
        is_json = self.grammar is not None and "value" in self.grammar.schemas
        if not self.functions or not compiled:
            return AnswerParser(is_json)
        types = {f.name: compiled.parameter_types.get(rule_name(index)) for index, f in enumerate(self.functions)}
        return ToolCallParser(tool_format, types, self.kind, is_json)


def answer_spec(
    source: Chat | RawPrompt, options: RequestOptions, tool_format: ToolFormat, may_reason: bool = False
) -> AnswerSpec:
    """If a request has both tools and a response format, the answer is either calls or text in that format."""
    # Models are trained to write white space after their reasoning, so the grammar allows it there.
    formatted = _format_spec(options, "start: WS value" if may_reason and isinstance(source, Chat) else "start: value")
    if not isinstance(source, Chat) or not (functions := source.callable_tools):
        return formatted
    parallel = source.parallel_tool_calls and not isinstance(source.tool_choice, Tool)
    if source.tool_choice != "auto" or not formatted.grammar:
        kind: AnswerKind = "mixed" if source.tool_choice == "auto" else "calls"
        return AnswerSpec(tool_grammar(tool_format, functions, kind, parallel), "tools", kind, functions)
    either = tool_grammar(tool_format, functions, "either", parallel, formatted.grammar.schemas.get("value"))
    param = f"tools or {formatted.param}"
    return AnswerSpec(replace(either, structure=formatted.grammar.structure), param, "either", functions)


def _format_spec(options: RequestOptions, json_start_rule: str) -> AnswerSpec:
    def as_json(schema: Any, param: str, strict: bool = True) -> AnswerSpec:
        return AnswerSpec(GrammarSource(json_start_rule, {"value": SchemaRule(schema, strict=strict)}), param, "either")

    if (wanted := options.response_format).type == "json_object":
        return as_json(_ANY_OBJECT, "response_format")
    if wanted.type == "json_schema" and wanted.json_schema:
        return as_json(wanted.json_schema.json_schema, "response_format", wanted.json_schema.strict)
    if not (outputs := options.structured_outputs):
        return AnswerSpec()
    [kind] = outputs.model_dump(by_alias=True, exclude_unset=True)
    param = f"structured_outputs.{kind}"
    if kind in ("json", "json_object"):
        return as_json(outputs.json_schema if kind == "json" else _ANY_OBJECT, param)
    structures: dict[str, Structure] = {
        "regex": {"type": "regex", "pattern": outputs.regex},
        "choice": {
            "type": "or",
            "elements": [{"type": "const_string", "value": text} for text in outputs.choice or []],
        },
        "grammar": {"type": "grammar", "grammar": outputs.grammar},
    }
    structure = structures.get(kind) or _structural_tag(outputs.structural_tag or {})
    return AnswerSpec(GrammarSource(structure=structure), param, "either")


def _structural_tag(tag: Structure) -> Structure:
    """Accepts xgrammar's current form, and the older form that lists structures and triggers."""
    try:
        if "format" in tag:
            return dict(tag["format"])
        tags = [
            {"begin": s["begin"], "content": {"type": "json_schema", "json_schema": s["schema"]}, "end": s["end"]}
            for s in tag["structures"]
        ]
        return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    except (KeyError, TypeError, ValueError):
        param = "structured_outputs.structural_tag"
        raise InvalidRequestError(f"{param}: needs a format, or structures and triggers", param) from None
