"""Splitting an answer into content and tool calls as it streams, in any format."""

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
    """Content, and the calls after it."""

    content: str = ""
    start: int = 0  # of the content, in characters of the answer
    calls: list[ToolCallDelta] = field(default_factory=list)


class AnswerParser:
    """For a request without tools, all of whose answer is content."""

    def __init__(self, is_json: bool = False) -> None:
        self._trims = is_json  # the white space before a JSON value is layout
        self._position = 0  # how much of the answer has been dealt with

    @property
    def has_calls(self) -> bool:
        """One or more, and none that is unfinished."""
        return False

    def feed(self, text: str, last: bool) -> list[AnswerPart]:
        """At least one part. There are more where content follows a call."""
        self._position += len(text)
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return [AnswerPart(text, self._position - len(text))]


class ToolCallParser(AnswerParser):
    """The grammar has made sure that calls are well formed, so the parser only waits for each piece to be whole."""

    def __init__(
        self, style: ToolFormat, tools: Mapping[str, ParameterTypes | None], kind: AnswerKind, is_json: bool = False
    ) -> None:
        super().__init__(is_json)
        self._style, self._tools, self._kind = style, tools, kind
        self._first_header = _BLANKS + style.to_first_name + _NAME + style.after_name
        self._next_header = style.to_next_name and _BLANKS + style.to_next_name + _NAME + style.after_name
        self._bare_start = self._first_header if style.json_header else _BLANKS + style.to_first_name
        self._text = ""  # what has not been dealt with
        self._parts: list[AnswerPart] = []
        self._calls = 0
        self._reader: ArgumentsReader | None = None  # of the last call's arguments
        self._step: Callable[[], bool] = self._start  # each step says whether it got any further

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
        style, text = self._style, self._text.lstrip()
        if style.bare:
            match = re.match(self._bare_start.pattern, self._text)
            if match and (not style.json_header or match["name"] in self._tools):
                return self._skip(0, self._header)
            if not match and re.fullmatch(self._bare_start.partial, self._text):
                return False
        if self._kind == "mixed" or text.startswith(style.triggers):
            return self._skip(0, self._free_text)
        if overlap(text, style.triggers) == len(text):
            return False
        return self._skip(len(self._text) - len(text) if self._trims else 0, self._formatted)

    def _formatted(self) -> bool:
        self._add_content(len(self._text))
        return True

    def _free_text(self) -> bool:
        text, triggers = self._text, self._style.triggers
        start, trigger = min(((i, each) for each in triggers if (i := text.find(each)) >= 0), default=(-1, ""))
        end = start if trigger else len(text) - overlap(text, triggers)
        length = len(text[:end].rstrip())  # space is content only if more content follows
        self._add_content(length)
        return bool(trigger) and self._skip(end - length + len(trigger), self._header)

    def _header(self) -> bool:
        if (resumed := self._style.back_to_text) and self._text.startswith(resumed):
            return self._skip(len(resumed), self._free_text)
        return self._begin_call(self._first_header)

    def _begin_call(self, header: Markup) -> bool:
        if not (match := re.match(header.pattern, self._text)) or match["name"] not in self._tools:
            return False
        call = ToolCallDelta(index=self._calls, id=f"call_{uuid.uuid4().hex[:24]}", name=match["name"])
        self._parts[-1].calls.append(call)
        self._calls += 1
        self._reader = self._style.arguments.reader(self._tools[call.name])
        return self._skip(match.end(), self._arguments)

    def _arguments(self) -> bool:
        assert self._reader
        arguments, rest = self._reader.read(self._text)
        if arguments:
            calls = self._parts[-1].calls = self._parts[-1].calls or [ToolCallDelta(index=self._calls - 1)]
            calls[-1].arguments += arguments
        self._skip(len(self._text) - len(rest), self._after_call if self._reader.done else self._arguments)
        return self._reader.done

    def _after_call(self) -> bool:
        if self._next_header and self._begin_call(self._next_header):
            return True
        if self._style.bare or not (end := re.match((_BLANKS + self._style.to_end).pattern, self._text)):
            return False
        return self._skip(end.end() if self._style.to_end.pattern else 0, self._free_text)

    def _skip(self, length: int, step: Callable[[], bool]) -> bool:
        self._text, self._position, self._step = self._text[length:], self._position + length, step
        return True

    def _add_content(self, length: int) -> None:
        if not length:
            return
        part = self._parts[-1]
        if part.calls or (part.content and part.start + len(part.content) < self._position):
            self._parts.append(part := AnswerPart())
        part.start = self._position - len(part.content)
        part.content += self._text[:length]
        self._skip(length, self._step)
