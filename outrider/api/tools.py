"""The formats in which models write tool calls: the grammar that enforces one, and the parser that reads it."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.api.schema.prompts import Function
from outrider.text.phases import overlap
from outrider.wire.inference_pb2 import ToolCallDelta

Structure = dict[str, Any]
"""A structural format, as xgrammar takes it."""
AnswerKind = Literal["mixed", "either", "calls"]
"""Free text with calls in it; calls or else a formatted answer; calls only."""


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opening`, then {"name": ..., `key`: ...}, then `closing`."""

    trigger: str  # in free text, this commits the model to a call
    opening: str
    key: str
    closing: str

    def header(self, name: str) -> str:
        return f'{self.opening}{{"name": {json.dumps(name)}, "{self.key}": '

    @property
    def footer(self) -> str:
        return "}" + self.closing

    def write(self, name: str, arguments: str) -> str:
        return self.header(name) + arguments + self.footer

    def calls(self, functions: Sequence[Function], parallel: bool) -> Structure:
        """One call or more, and nothing else."""
        return {"type": "tags_with_separator", "separator": "\n", "at_least_one": True} | self._tags(
            functions, parallel
        )

    def text_and_calls(self, functions: Sequence[Function], parallel: bool) -> Structure:
        return {"type": "triggered_tags", "triggers": [self.trigger]} | self._tags(functions, parallel)

    def _tags(self, functions: Sequence[Function], parallel: bool) -> Structure:
        tags = [
            {"type": "tag", "begin": self.header(function.name), "content": _arguments(function), "end": self.footer}
            for function in functions
        ]
        return {"tags": tags, "stop_after_first": not parallel}


TAGGED = ToolFormat("<tool_call>", "<tool_call>\n", "arguments", "\n</tool_call>")
"""Qwen's and SmolLM3's, and the one that is taught to a model whose template knows no tools."""
LLAMA3 = ToolFormat('{"name":', "", "parameters", "")


def _arguments(function: Function) -> Structure:
    schema = function.parameters or {}
    if not schema.get("properties") and not schema.keys() - {"type", "properties", "required", "title", "description"}:
        schema = schema if schema.get("required") else {"additionalProperties": False}  # it takes none
    return {"type": "json_schema", "json_schema": schema | {"type": "object"}}


@dataclass
class Part:
    """Content, and the calls after it."""

    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ToolCallParser:
    """Splits an answer into content and calls as it streams. The grammar has made sure that calls are well formed."""

    def __init__(self, style: ToolFormat, functions: Sequence[Function], answer: AnswerKind) -> None:
        self.calls = 0
        self._style = style
        self._names = {style.header(function.name): function.name for function in functions}
        self._answer = answer
        self._held = ""
        self._skip = 0  # what is left of a footer
        self._in_call = self._in_string = self._escaped = False
        self._depth = 0

    @property
    def complete(self) -> bool:
        return self.calls > 0 and not self._in_call

    def feed(self, text: str, last: bool) -> list[Part]:
        """At least one part. There are more where content follows a call."""
        parts = [Part()]

        def add_content(content: str) -> None:
            if content and parts[-1].calls:
                parts.append(Part())
            parts[-1].content += content

        while text:
            if self._in_call:
                end = self._scan_arguments(text)
                calls = parts[-1].calls = parts[-1].calls or [ToolCallDelta(index=self.calls - 1)]
                calls[-1].arguments, text = calls[-1].arguments + text[:end], text[end:]
            elif self._skip:
                text, self._skip = text[self._skip :], max(0, self._skip - len(text))
            else:
                before, name, text = self._find_call(self._held + text)
                add_content(before)
                if name:
                    call = ToolCallDelta(index=self.calls, id=f"call_{uuid.uuid4().hex[:24]}", name=name)
                    parts[-1].calls.append(call)
                    self.calls, self._in_call = self.calls + 1, True
        # A call that was cut before its arguments is dropped, as is the space between calls.
        began_call = self._answer == "calls" or self._held.lstrip().startswith(self._style.trigger)
        if last and not began_call and (self._held.strip() or not self.calls):
            add_content(self._held)
        return parts

    def _find_call(self, text: str) -> tuple[str, str | None, str]:
        """Content, the name of the call that follows it if there is one, and the text after that call's header."""
        self._held = ""
        start, header = min(((i, h) for h in self._names if (i := text.find(h)) >= 0), default=(-1, ""))
        cut = start if header else len(text) - overlap(text, self._names)
        if self._answer == "either" and not self.calls and cut:
            self._names = {}
        if not self._names:
            return text, None, ""
        content = text[:cut].rstrip()  # space is content only if more content follows
        if header:
            return content, self._names[header], text[start + len(header) :]
        self._held = text[len(content) :]
        return content, None, ""

    def _scan_arguments(self, text: str) -> int:
        """How much of `text` belongs to the arguments' object."""
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self._in_call, self._skip = False, len(self._style.footer)
                    return index + 1
        return len(text)
