"""The Lark grammar of an answer with tool calls, in any format.

llguidance's lexer takes the longest lexeme that the text can go on with, and never goes back. So where two ways part,
both must cut their common text into the same lexemes. That is why all the markup between two names or values is one
lexeme, and why white space that is shared with a schema's rules is the separate terminal WS.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.api.chat.formats.base import AnswerKind, ToolFormat
from outrider.api.chat.formats.markup import BLANK, Markup, markup, one_of
from outrider.api.schema.prompts import Function
from outrider.grammars.source import GrammarSource, SchemaRule

_TERMINALS = {"TEXT": "/(?s:.*)/", "OPEN": '"{" WS', "OPEN_LIST": '"[" WS', "COLON": 'WS ":" WS', "COMMA": 'WS "," WS'}


def rule_name(index: int) -> str:
    """Of the arguments of the tool at `index`."""
    return f"arguments{index}"


def tool_grammar(
    style: ToolFormat, functions: Sequence[Function], kind: AnswerKind, parallel: bool, value: SchemaRule | None = None
) -> GrammarSource:
    """The answer may be `value` in place of calls."""
    schemas = {rule_name(index): style.arguments.rule(_rule(function)) for index, function in enumerate(functions)}
    arguments = {
        function.name: f"{name} WS" if rule.parameters else name
        for function, (name, rule) in zip(functions, schemas.items(), strict=True)
    }
    trigger, after_name = _lexeme(one_of(*style.triggers)), _lexeme(style.after_name)
    more_calls = f"({_lexeme(style.to_next_name)} call)*" if parallel and style.to_next_name else ""
    rules = _TERMINALS | {
        "call": " | ".join(f"{json.dumps(name)} AFTER_NAME {rule}" for name, rule in arguments.items()),
        "AFTER_NAME": after_name,
        "after_call": f"{more_calls} {_lexeme(style.to_end)}",
        "block": f"{_lexeme(style.to_first_name)} call after_call",  # without its trigger
    }
    repeats = parallel and not style.bare
    if kind == "mixed":
        rules["to_trigger[lazy]"] = f"TEXT {trigger}"
        resumed = f"(to_trigger {_lexeme(style.back_to_text)})*" if style.back_to_text else ""
        ending = "" if style.bare else "WS"
        starts = ["(to_trigger block)* TEXT" if repeats else f"{resumed} (to_trigger block {ending} | TEXT)"]
    else:
        starts = [f"WS ({trigger} block WS){'+' if repeats else ''}", *(["WS value"] if value else [])]
    if style.bare:
        starts.append("bare")
        rules |= _bare_before_text(style, arguments) if kind == "mixed" else _bare_before_json(style, arguments)
    rules["start"] = " | ".join(starts)
    lark = "\n".join(f"{name}: {body}" for name, body in rules.items())
    return GrammarSource(lark, schemas | ({"value": value} if value else {}))


def _bare_before_text(style: ToolFormat, arguments: Mapping[str, str]) -> dict[str, str]:
    """A lazy lexeme ends as soon as it matches, and then the free text that matched as much is given up."""
    rules = {"BARE": f"/{BLANK}*/ {_lexeme(style.to_first_name)}"}
    if not style.json_header:
        return rules | {"to_name[lazy]": "BARE", "bare": "to_name call after_call"}
    rules |= {f"header{index}[lazy]": f"BARE {json.dumps(name)} AFTER_NAME" for index, name in enumerate(arguments)}
    calls = " | ".join(f"header{index} WS {rule}" for index, rule in enumerate(arguments.values()))
    return rules | {"bare": f"({calls}) after_call"}


def _bare_before_json(style: ToolFormat, arguments: Mapping[str, str]) -> dict[str, str]:
    """The header is cut as a JSON value is. Its last lexeme is longer than a key, so there the value is given up."""
    if not style.json_header:
        return {"bare": "WS block"}
    before, after = style.json_header
    calls = " | ".join(f"{json.dumps(json.dumps(name))} to_arguments {rule}" for name, rule in arguments.items())
    return {"bare": f"WS {before} ({calls}) after_call", "to_arguments": after}


def _lexeme(text: Markup | str) -> str:
    return f"/{pattern}/" if (pattern := markup(text).pattern) else '""'


def _rule(function: Function) -> SchemaRule:
    schema: dict[str, Any] = function.parameters or {}
    if not schema.get("properties") and not schema.keys() - {"type", "properties", "required", "title", "description"}:
        schema = schema if schema.get("required") else {"additionalProperties": False}  # it takes none
    owner = f"the tool {function.name!r}"
    return SchemaRule(schema | {"type": "object"}, owner, strict=function.strict, any_order=not function.strict)
