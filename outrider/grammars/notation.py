"""How strings, keys and punctuation are written: as JSON, or with the delimiters of a model's own notation."""

import json

from outrider.grammars.lark import Lark, as_any_json, as_json, as_text, quoted
from outrider.grammars.regex import ANY_CHARACTER, Regex, Repeat

WHITE_SPACE = r"/[ \t\r\n]{0,16}|\r?\n[ \t]{0,64}/"
"""Bounded, so that a model cannot stall in it."""
_BARE_KEY = r"/[^\x00-\x20:,<{}\[\]]+( +[^\x00-\x20:,<{}\[\]]+)*/"


class JsonNotation:
    """Methods return symbols. White space is part of the punctuation, which keeps the lexer's states few."""

    null = '"null"'

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self.comma = lark.terminal('WS "," WS')
        self._colon = lark.terminal('WS ":" WS')

    def enclosed(self, opening: str, inside: str | None, closing: str, may_be_empty: bool) -> list[str]:
        start = self._lark.terminal(f'"{opening}" WS')
        options = [f'{start} "{closing}"'] if may_be_empty else []
        return [*options, f"{start} {inside} " + self._lark.terminal(f'WS "{closing}"')] if inside else options

    def constant(self, text: str) -> str:
        spellings = [json.dumps(text)]
        if not any("\ud800" <= character <= "\udfff" for character in text):
            spellings.append(json.dumps(text, ensure_ascii=False))
        return self._lark.terminal(*map(quoted, dict.fromkeys(spellings)))

    def string(self, texts: Regex) -> str:
        is_free = isinstance(texts, Repeat) and texts.part == ANY_CHARACTER
        return self._lark.terminal(rf'"\"" {self._lark.regex(texts, as_any_json if is_free else as_json)} "\""')

    def key(self, key: str | Regex) -> str:
        """With its colon."""
        return f"{self.constant(key) if isinstance(key, str) else self.string(key)} {self._colon}"


class QuotedNotation(JsonNotation):
    """Strings stand between two of a delimiter, with no escapes. Keys need none."""

    null = '("null" | "None")'

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark)
        self._quote = quote

    def constant(self, text: str) -> str:
        return self._lark.terminal(quoted(self._quote + text + self._quote))

    def string(self, texts: Regex) -> str:
        rest = ended_by(self._lark, self._lark.regex(texts, as_text), self._quote)
        return self._lark.terminal(f"{quoted(self._quote)} {rest}")

    def key(self, key: str | Regex) -> str:
        if isinstance(key, str):
            return f"{self._lark.terminal(quoted(key), self.constant(key))} {self._colon}"
        bare = f"{self._lark.regex(key, as_text)} & {_BARE_KEY}"
        return self._lark.rule(self._lark.terminal(f'({bare}) ":" WS'), f"{self.string(key)} {self._colon}")


def ended_by(lark: Lark, texts: str, end: str) -> str:
    """A terminal for one of `texts` and then `end`, which must not occur earlier."""
    too_long = lark.terminal(f"/(?s:.*)/ {quoted(end)} /(?s:.+)/")
    return lark.terminal(f"(({texts}) {quoted(end)}) & ~{too_long}")
