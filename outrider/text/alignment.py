"""Aligns an output with a prediction of it, across insertions, deletions and replacements."""

import copy
from collections.abc import Iterable, Sequence

_LONGEST_KEY = 6  # a match of this many tokens is trusted
_LONGEST_CHANGE = 3


def _as_text(tokens: Iterable[int]) -> str:
    """Maps each token to a character.

    Searching a string takes microseconds, while building an index would stall a round.
    """
    return "".join(map(chr, tokens))


class Alignment:
    def __init__(self, guess: Sequence[int]) -> None:
        self._guess = _as_text(guess)
        self.output: list[int] = []
        self.run = 0  # the length of the current match, which ends at the cursor
        self._cursor = 0
        self._anchor = 0  # the position in the guess where the last trusted match ended
        self._sources: list[int | None] = []  # for each output token, the position in the guess that it matches

    def after(self, tokens: Sequence[int]) -> "Alignment":
        """Returns a copy with `tokens` added.

        The copy has only the end of the output, which is all that aligning reads.
        """
        view, tail = copy.copy(self), -_LONGEST_KEY - 1
        view.output, view._sources = self.output[tail:], self._sources[tail:]
        for token in tokens:
            view.add(token)
        return view

    def following(self, count: int) -> list[int]:
        """Returns the next `count` tokens of the guess."""
        return [*map(ord, self._guess[self._cursor : self._cursor + count])]

    @property
    def is_lost(self) -> bool:
        """Whether the output has not matched for longer than a replaced word would explain."""
        return not self.run and self._sources[-_LONGEST_CHANGE:] == [None] * _LONGEST_CHANGE

    @property
    def matched(self) -> int:
        """The number of the guess's tokens that appeared in the output.

        A match of one token may be chance, and is ignored.
        """
        return len(set(self._sources) - {None})

    def add(self, token: int) -> None:
        self.output.append(token)
        self._sources.append(None)
        continues_match = self.following(1) == [token]
        if continues_match and (self.run >= _LONGEST_KEY or self.run == self._cursor == len(self.output) - 1):
            self._cursor += 1
            self._anchor = self._cursor
            self.run += 1
            self._sources[-1] = self._cursor - 1
            return
        self.run, self._cursor = self._search(continues_match)
        if self.run >= _LONGEST_KEY:
            self._anchor = self._cursor
        if self.run > 1:
            self._sources[-self.run :] = range(self._cursor - self.run, self._cursor)

    def _search(self, continues_match: bool) -> tuple[int, int]:
        """Returns the length and the end of the longest match of the output's suffix, preferring the first after the
        anchor.
        """
        for length in range(min(_LONGEST_KEY, self.run + 1), 0, -1):
            if continues_match and length == self.run + 1:
                return length, self._cursor + 1
            if end := self._find(_as_text(self.output[-length:])):
                return length, end
        if self._anchor == 0:  # assume that the guess has yet to start
            return 0, 0
        return 0, self._anchor + 1  # assume that one token was replaced

    def _find(self, ngram: str) -> int | None:
        """Returns the end of the n-gram's first occurrence after the anchor, or else of its last one before it."""
        start = self._guess.find(ngram, max(0, self._anchor + 1 - len(ngram)))
        if start < 0:
            start = self._guess.rfind(ngram, 0, self._anchor)
        return start + len(ngram) if start >= 0 else None
