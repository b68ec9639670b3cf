"""Builds the Lark grammar of an answer with tool calls, for any format.

llguidance's lexer takes the longest lexeme that can continue the text, and never backtracks. So two alternatives with a
common prefix must split that prefix into the same lexemes. That is why all the markup between two names or values is
one lexeme, and why white space that is shared with a schema's rules is the separate terminal WS.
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
    """Returns the name of the rule for the arguments of the tool at `index`."""
    return f"arguments{index}"


def tool_grammar(
    tool_format: ToolFormat,
    functions: Sequence[Function],
    kind: AnswerKind,
    parallel: bool,
    value: SchemaRule | None = None,
) -> GrammarSource:
    """If `value` is given, the answer may be such a value instead of calls."""
    schemas = {
        rule_name(index): tool_format.arguments.rule(_arguments_rule(function))
        for index, function in enumerate(functions)
    }
    arguments = {
        function.name: f"{name} WS" if rule.parameters else name
        for function, (name, rule) in zip(functions, schemas.items(), strict=True)
    }
    trigger, after_name = _lexeme(one_of(*tool_format.triggers)), _lexeme(tool_format.after_name)
    more_calls = f"({_lexeme(tool_format.to_next_name)} call)*" if parallel and tool_format.to_next_name else ""
    rules = _TERMINALS | {
        "call": " | ".join(f"{json.dumps(name)} AFTER_NAME {rule}" for name, rule in arguments.items()),
        "AFTER_NAME": after_name,
        "after_call": f"{more_calls} {_lexeme(tool_format.to_end)}",
        "block": f"{_lexeme(tool_format.to_first_name)} call after_call",  # without its trigger
    }
    repeats = parallel and not tool_format.bare
    if kind == "mixed":
        rules["to_trigger[lazy]"] = f"TEXT {trigger}"
        resumed = f"(to_trigger {_lexeme(tool_format.back_to_text)})*" if tool_format.back_to_text else ""
        ending = "" if tool_format.bare else "WS"
        starts = ["(to_trigger block)* TEXT" if repeats else f"{resumed} (to_trigger block {ending} | TEXT)"]
    else:
        starts = [f"WS ({trigger} block WS){'+' if repeats else ''}"]
        if value:
            starts.append("WS value")
    if tool_format.bare:
        starts.append("bare")
        rules |= (
            _bare_block_or_text(tool_format, arguments)
            if kind == "mixed"
            else _bare_block_or_json(tool_format, arguments)
        )
    rules["start"] = " | ".join(starts)
    lark = "\n".join(f"{name}: {body}" for name, body in rules.items())
    return GrammarSource(lark, schemas | ({"value": value} if value else {}))


def _bare_block_or_text(tool_format: ToolFormat, arguments: Mapping[str, str]) -> dict[str, str]:
    """Rules for a block without a trigger, where free text is the alternative.

    A lazy lexeme ends as soon as it matches, and the lexer then abandons the free text that matched the same prefix.
    """
    rules = {"BARE": f"/{BLANK}*/ {_lexeme(tool_format.to_first_name)}"}
    if not tool_format.json_header:
        return rules | {"to_name[lazy]": "BARE", "bare": "to_name call after_call"}
    rules |= {f"header{index}[lazy]": f"BARE {json.dumps(name)} AFTER_NAME" for index, name in enumerate(arguments)}
    calls = " | ".join(f"header{index} WS {rule}" for index, rule in enumerate(arguments.values()))
    return rules | {"bare": f"({calls}) after_call"}


def _bare_block_or_json(tool_format: ToolFormat, arguments: Mapping[str, str]) -> dict[str, str]:
    """Rules for a block without a trigger, where a JSON answer is the alternative.

    The header is split into the same lexemes as a JSON value. Its last lexeme is longer than a key, so the lexer
    abandons the value there.
    """
    if not tool_format.json_header:
        return {"bare": "WS block"}
    before, after = tool_format.json_header
    calls = " | ".join(f"{json.dumps(json.dumps(name))} to_arguments {rule}" for name, rule in arguments.items())
    return {"bare": f"WS {before} ({calls}) after_call", "to_arguments": after}


def _lexeme(text: Markup | str) -> str:
    return f"/{pattern}/" if (pattern := markup(text).pattern) else '""'


def _arguments_rule(function: Function) -> SchemaRule:
    schema: dict[str, Any] = function.parameters or {}
    if not schema.get("properties") and not schema.keys() - {"type", "properties", "required", "title", "description"}:
        schema = schema if schema.get("required") else {"additionalProperties": False}  # a tool without parameters
    owner = f"the tool {function.name!r}"
    return SchemaRule(schema | {"type": "object"}, owner, strict=function.strict, any_order=not function.strict)
