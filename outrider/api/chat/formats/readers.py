"""Converts a call's arguments to JSON as they stream. The grammar guarantees that they are well formed."""

import json
import re
from collections.abc import Callable
from typing import Protocol

from outrider.grammars.source import READS_AS, ParameterTypes, TaggedParameters
from outrider.text.phases import overlap

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BLANKS = " \t\r\n"
_IN_JSON_STRING = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)
_SCALAR = "|".join(READS_AS[kind] for kind in ("null", "boolean", "number"))
_WORD = re.compile(r"[^\s,\]}]+(?=[\s,\]}])")
_CONTAINER_START = re.compile(r"[\[{][ \t\r\n]*")
_SCALAR_START = re.compile(r"[A-Za-z]{0,5}|[-+.0-9eE]*")


class ArgumentsReader(Protocol):
    @property
    def done(self) -> bool: ...

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the JSON, and the unread rest of `text`.

        Until `done`, the next call must start with that rest.
        """


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _until(end: str, text: str) -> tuple[str, bool]:
    """Returns the part of `text` that certainly comes before `end`, and whether `end` was found."""
    found = text.find(end)
    return (text[:found], True) if found >= 0 else (text[: len(text) - overlap(text, [end])], False)


class ValueReader:
    """Reads one object or array. With `quote`, it reads the notation of `QuotedArguments`."""

    def __init__(self, quote: str = "") -> None:
        self.done = False
        self._quote = quote
        # A key may contain colons, so it ends only at a colon that is followed by a value.
        self._bare_key = re.compile(rf"(?s).*?(?=:\s*(?:{re.escape(quote)}|[\[{{]|(?:{_SCALAR})\s*[,}}]))")
        self._open: list[str] = []  # the brackets that are open
        self._in_string = self._at_key = False

    def read(self, text: str) -> tuple[str, str]:
        pieces, index = [], 0
        while index < len(text) and not self.done:
            piece, end = self._string(text, index) if self._in_string else self._between_strings(text, index)
            if end == index:
                break
            pieces.append(piece)
            index = end
        return "".join(pieces), text[index:]

    def _string(self, text: str, index: int) -> tuple[str, int]:
        if self._quote:
            inside, closed = _until(self._quote, text[index:])
            piece, end = _escaped(inside), index + len(inside)
        else:
            match = _IN_JSON_STRING.match(text, index)
            assert match
            piece, end, closed = match[0], match.end(), text.startswith('"', match.end())
        self._in_string = not closed
        return (piece + '"', end + len(self._quote or '"')) if closed else (piece, end)

    def _between_strings(self, text: str, index: int) -> tuple[str, int]:
        """Returns a piece of JSON and the next index. An unchanged index means that more text is needed."""
        character, quote = text[index], self._quote or '"'
        if character in _BLANKS:
            return (character if self._open else ""), index + 1
        if text.startswith(quote, index):
            self._in_string, self._at_key = True, False
            return '"', index + len(quote)
        if self._at_key and character != "}":
            key = self._bare_key.match(text, index)
            self._at_key = not key
            return (f'"{_escaped(key[0].rstrip(_BLANKS))}"', key.end()) if key else ("", index)
        if character not in "{}[],:":
            word = _WORD.match(text, index)
            return (_PYTHON_WORDS.get(word[0], word[0]), word.end()) if word else ("", index)
        if character in "{[":
            self._open.append(character)
        elif character in "}]":
            del self._open[-1:]
            self.done = not self._open
        self._at_key = bool(self._quote) and character in "{," and self._open[-1:] == ["{"]
        return character, index + 1


class TaggedReader:
    """Reads tagged parameters until other text follows. Their types decide whether `1` is a number or a string."""

    def __init__(self, tags: TaggedParameters, types: ParameterTypes) -> None:
        self.done = False
        self._tags, self._all_types = tags, types
        self._after_name = re.compile("|".join(map(re.escape, [*tags.after_name, *tags.after_name_of_json])))
        self._text = ""
        self._types: frozenset[str] = frozenset()  # the types that the current value may have
        self._container = ValueReader()
        self._comma = ""
        self._pieces = ["{"]
        self._step: Callable[[], bool] = self._name  # the current state; it returns whether it made progress

    def read(self, text: str) -> tuple[str, str]:
        self._text = text
        while not self.done and self._step():
            pass
        pieces, self._pieces = self._pieces, []
        return "".join(pieces), self._text

    def _advance(self, length: int, piece: str, step: Callable[[], bool]) -> bool:
        self._text, self._step = self._text[length:], step
        self._pieces.append(piece)
        return True

    def _name(self) -> bool:
        tags, text = self._tags, self._text.lstrip(_BLANKS)
        if not tags.before_name.startswith(text[: len(tags.before_name)]):
            self.done = True
            return self._advance(0, "}", self._name)
        start = len(self._text) - len(text) + len(tags.before_name)
        if not (after := self._after_name.search(self._text, start)):
            return False
        name = self._text[start : after.start()]
        self._types = self._all_types.of(name)
        if tags.after_name_of_json:
            self._types = self._types - {"string"} if after[0] in tags.after_name_of_json else frozenset({"string"})
        comma, self._comma = self._comma, ", "
        return self._advance(after.end(), f'{comma}"{_escaped(name)}": ', self._value)

    def _value(self) -> bool:
        """Waits until it is clear which type the value has."""
        text, whole = self._until_end()
        read_as = next((kind for kind in self._types - {"string"} if re.fullmatch(READS_AS[kind], text)), "string")
        if read_as in ("array", "object"):
            self._container = ValueReader()
            return self._advance(0, "", self._in_container)
        if read_as != "string" and whole:
            return self._advance(0, _PYTHON_WORDS.get(text, text), self._to_end)
        undecided = self._types != {"string"} and (_SCALAR_START.fullmatch(text) or _CONTAINER_START.fullmatch(text))
        if undecided and not whole:
            return False
        return self._advance(0, '"', self._in_string)

    def _in_container(self) -> bool:
        piece, self._text = self._container.read(self._text)
        self._pieces.append(piece)
        return self._container.done and self._advance(0, "", self._to_end)

    def _in_string(self) -> bool:
        text, whole = self._until_end()
        self._advance(len(text), _escaped(text), self._in_string)
        return whole and self._advance(0, '"', self._to_end)

    def _to_end(self) -> bool:
        found = self._text.find(self._tags.closing_tag)
        return found >= 0 and self._advance(found + len(self._tags.closing_tag), "", self._name)

    def _until_end(self) -> tuple[str, bool]:
        text, whole = _until(self._tags.closing_tag, self._text)
        if self._tags.end != self._tags.closing_tag:  # the line break before the tag is markup
            text = text.removesuffix("\n")
        return text, whole
