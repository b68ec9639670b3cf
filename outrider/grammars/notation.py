"""How strings, keys and punctuation are written: as JSON, or in a model's own notation."""

import json
from collections.abc import Sequence

from outrider.grammars.lark import Lark, as_any_json, as_json, as_text, quoted
from outrider.grammars.regex import ANY_CHARACTER, NO_TEXT, Regex, Repeat

_ANY_REST = "(?s:.*)"
_LONG_STRING = 1000  # characters
_BARE_KEY = r"/[^\x00-\x20:,<{}\[\]]+( +[^\x00-\x20:,<{}\[\]]+)*/"


class JsonNotation:
    """Methods return Lark symbols. White space is part of the punctuation, which keeps the lexer's states few."""

    null = '"null"'
    has_escapes = True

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
        """Returns the symbols of the key and its colon."""
        return f"{self.constant(key) if isinstance(key, str) else self.string(key)} {self._colon}"


class QuotedNotation(JsonNotation):
    """Strings stand between two copies of a delimiter, with no escapes. Keys need no delimiter."""

    null = '("null" | "None")'
    has_escapes = False

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark)
        self._quote = quote

    def constant(self, text: str) -> str:
        return self._lark.terminal(quoted(self._quote + text + self._quote))

    def string(self, texts: Regex) -> str:
        return ended_by(self._lark, texts, self._quote, opening=self._quote)

    def key(self, key: str | Regex) -> str:
        if isinstance(key, str):
            return f"{self._lark.terminal(quoted(key), self.constant(key))} {self._colon}"
        bare = f"{self._lark.regex(key, as_text)} & {_BARE_KEY}"
        return self._lark.rule(self._lark.terminal(f'({bare}) ":" WS'), f"{self.string(key)} {self._colon}")


def ended_by(lark: Lark, texts: Regex, end: str, excluded: Sequence[str] = (), opening: str = "") -> str:
    """Returns a symbol for a text in `texts` that matches none of `excluded`, followed by the first `end`.

    A line break at the start of `end` may be left out, after a text that does not end in one.

    Each excluded pattern ends in arbitrary bytes, not arbitrary characters. llguidance then sees at once when nothing
    is left to match, instead of searching the rest of a bounded string.
    """
    anything, allowed, tag = f"(~{lark.regex(NO_TEXT, as_text)})", lark.regex(texts, as_text), end.removeprefix("\n")
    closing = lark.terminal(quoted(end), quoted(tag))
    refused = [
        f"/{pattern.removesuffix(_ANY_REST)}/ {'' if pattern.endswith(_ANY_REST) else closing} {anything}"
        for pattern in excluded
    ]
    is_lazy = isinstance(texts, Repeat) and texts.part == ANY_CHARACTER and (texts.most or 0) > _LONG_STRING
    if not is_lazy:
        refused.append(f'{anything} {quoted(tag)} (~"")')
    elif isinstance(texts, Repeat) and texts.least:
        # A lazy lexeme stops at the first `end` by itself, once it is long enough. That is cheap at any length.
        refused.append(f"/(?s:.){{0,{texts.least - 1}}}/ {closing} {anything}")
    whole = f"{allowed} {quoted(end)}"
    if tag != end:
        whole += f" | ({allowed} {quoted(tag)})" + ("" if is_lazy else f" & ~({anything} {quoted(end)})")
    parts = [f"({whole})", *(f"~({part})" for part in refused)]
    terminal = lark.terminal(f"{quoted(opening)} ({' & '.join(parts)})")
    if not is_lazy:
        return terminal
    lark.define(f"{(name := lark.new_name())}[lazy]", [terminal])
    return name
