"""Splits a streaming answer into content and tool calls, for any format."""

import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from outrider.api.chat.formats.base import AnswerKind, ToolFormat
from outrider.api.chat.formats.markup import BLANK, Markup, variable
from outrider.api.chat.formats.readers import ArgumentsReader
from outrider.grammars.source import ParameterTypes
from outrider.text.phases import overlap
from outrider.wire.inference_pb2 import ToolCallDelta

_BLANKS = variable(f"{BLANK}*")
_NAME_CHARACTERS = r"A-Za-z0-9_.:/\-"
_NAME = Markup("", f"(?P<name>[{_NAME_CHARACTERS}]+)(?=[^{_NAME_CHARACTERS}])", f"[{_NAME_CHARACTERS}]{{0,128}}")


@dataclass
class AnswerPart:
    """Some content, and the calls that follow it."""

    content: str = ""
    start: int = 0  # the content's offset in the answer, in characters
    calls: list[ToolCallDelta] = field(default_factory=list)


class AnswerParser:
    """The parser for a request without tools, whose whole answer is content."""

    def __init__(self, is_json: bool = False) -> None:
        self._strips_space = is_json  # white space before a JSON value is not content
        self._position = 0  # characters of the answer that have been consumed

    @property
    def has_calls(self) -> bool:
        """Whether the answer has at least one call, and none that is unfinished."""
        return False

    def feed(self, text: str, last: bool) -> list[AnswerPart]:
        """Returns at least one part, and more when content follows a call."""
        self._position += len(text)
        if self._strips_space:
            text = text.lstrip()
            self._strips_space = not text
        return [AnswerPart(text, self._position - len(text))]


class ToolCallParser(AnswerParser):
    """A state machine.

    The grammar guarantees that calls are well formed, so it only waits for each piece to complete.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        tools: Mapping[str, ParameterTypes | None],
        kind: AnswerKind,
        is_json: bool = False,
    ) -> None:
        super().__init__(is_json)
        self._format, self._tools, self._kind = tool_format, tools, kind
        self._first_header = _BLANKS + tool_format.to_first_name + _NAME + tool_format.after_name
        self._next_header: Markup | None = None
        if tool_format.to_next_name:
            self._next_header = _BLANKS + tool_format.to_next_name + _NAME + tool_format.after_name
        self._bare_start = self._first_header if tool_format.json_header else _BLANKS + tool_format.to_first_name
        self._text = ""  # text that has not been consumed yet
        self._parts: list[AnswerPart] = []
        self._calls = 0
        self._reader: ArgumentsReader | None = None  # reads the latest call's arguments
        self._step: Callable[[], bool] = self._start  # the current state; it returns whether it made progress

    @property
    def has_calls(self) -> bool:
        return self._reader is not None and self._reader.done

    def feed(self, text: str, last: bool) -> list[AnswerPart]:
        self._text += text
        self._parts = [AnswerPart()]
        while self._text and self._step():
            pass
        # A call that was cut before its arguments is dropped, as is the space after calls.
        in_text = self._step in (self._start, self._free_text) and self._kind != "calls"
        if last and in_text and (not self._calls or (self._kind == "mixed" and self._text.strip())):
            self._add_content(len(self._text))
        return self._parts

    def _start(self) -> bool:
        tool_format, text = self._format, self._text.lstrip()
        if tool_format.bare:
            match = re.match(self._bare_start.pattern, self._text)
            if match and (not tool_format.json_header or match["name"] in self._tools):
                return self._advance(0, self._header)
            if not match and re.fullmatch(self._bare_start.partial, self._text):
                return False
        if self._kind == "mixed" or text.startswith(tool_format.triggers):
            return self._advance(0, self._free_text)
        if overlap(text, tool_format.triggers) == len(text):
            return False
        return self._advance(len(self._text) - len(text) if self._strips_space else 0, self._formatted)

    def _formatted(self) -> bool:
        self._add_content(len(self._text))
        return True

    def _free_text(self) -> bool:
        text, triggers = self._text, self._format.triggers
        found = [(text.index(trigger), trigger) for trigger in triggers if trigger in text]
        start, trigger = min(found, default=(-1, ""))
        end = start if trigger else len(text) - overlap(text, triggers)
        length = len(text[:end].rstrip())  # space is content only if more content follows
        self._add_content(length)
        if not trigger:
            return False
        return self._advance(end - length + len(trigger), self._header)

    def _header(self) -> bool:
        if (resumed := self._format.back_to_text) and self._text.startswith(resumed):
            return self._advance(len(resumed), self._free_text)
        return self._begin_call(self._first_header)

    def _begin_call(self, header: Markup) -> bool:
        if not (match := re.match(header.pattern, self._text)) or match["name"] not in self._tools:
            return False
        call = ToolCallDelta(index=self._calls, id=f"call_{uuid.uuid4().hex[:24]}", name=match["name"])
        self._parts[-1].calls.append(call)
        self._calls += 1
        self._reader = self._format.arguments.reader(self._tools[call.name])
        return self._advance(match.end(), self._arguments)

    def _arguments(self) -> bool:
        assert self._reader
        arguments, rest = self._reader.read(self._text)
        if arguments:
            calls = self._parts[-1].calls
            if not calls:  # the call began in an earlier part
                calls.append(ToolCallDelta(index=self._calls - 1))
            calls[-1].arguments += arguments
        self._advance(len(self._text) - len(rest), self._after_call if self._reader.done else self._arguments)
        return self._reader.done

    def _after_call(self) -> bool:
        if self._next_header and self._begin_call(self._next_header):
            return True
        if self._format.bare or not (end := re.match((_BLANKS + self._format.to_end).pattern, self._text)):
            return False
        return self._advance(end.end() if self._format.to_end.pattern else 0, self._free_text)

    def _advance(self, length: int, step: Callable[[], bool]) -> bool:
        self._text, self._position, self._step = self._text[length:], self._position + length, step
        return True

    def _add_content(self, length: int) -> None:
        if not length:
            return
        part = self._parts[-1]
        if part.calls or (part.content and part.start + len(part.content) < self._position):
            part = AnswerPart()
            self._parts.append(part)
        part.start = self._position - len(part.content)
        part.content += self._text[:length]
        self._advance(length, self._step)
