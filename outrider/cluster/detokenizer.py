"""Turning tokens into text one at a time."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_PROMPT_CONTEXT = 4
_MOST_HELD_TOKENS = 64  # bytes that have made no character by then never will


class Detokenizer:
    """A token's text depends on its neighbours (a leading space, a character split over several tokens),
    so each is decoded behind the few that came before it."""

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        text = self._held_text()
        if (not text or text.endswith("\ufffd")) and len(self._held) < _MOST_HELD_TOKENS:
            return ""
        self._context, self._held = self._held, []
        return text

    def flush(self) -> str:
        text, self._held = self._held_text(), []
        return text

    def _held_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        while not after.startswith(before):  # the context ended inside a character
            before = before[:-1]
        return after[len(before) :]
