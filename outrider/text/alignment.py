"""Following an output through a guess at it, across insertions, deletions and changes."""

import copy
from collections.abc import Iterable, Sequence

_LONGEST_KEY = 6  # a match of this many tokens is trusted
_LONGEST_CHANGE = 3


def _as_text(tokens: Iterable[int]) -> str:
    """A character for each token. Searching that takes microseconds, where an index would stall a round to build."""
    return "".join(map(chr, tokens))


class Alignment:
    def __init__(self, guess: Sequence[int]) -> None:
        self._guess = _as_text(guess)
        self.output: list[int] = []
        self.run = 0  # how many of the output's last tokens are those just before the cursor
        self._cursor = 0
        self._anchor = 0  # where the output last left a trusted match
        self._sources: list[int | None] = []  # for each token of the output, its place in the guess

    def after(self, tokens: Sequence[int]) -> "Alignment":
        """As it would be with these tokens added. The copy has only as much of the output as aligning reads."""
        view, tail = copy.copy(self), -_LONGEST_KEY - 1
        view.output, view._sources = self.output[tail:], self._sources[tail:]
        for token in tokens:
            view.add(token)
        return view

    def following(self, count: int) -> list[int]:
        return [*map(ord, self._guess[self._cursor : self._cursor + count])]

    @property
    def is_lost(self) -> bool:
        """For longer than a changed word would explain."""
        return not self.run and self._sources[-_LONGEST_CHANGE:] == [None] * _LONGEST_CHANGE

    @property
    def matched(self) -> int:
        """How many of the guess's tokens have appeared in the output. A lone one may be chance, and does not count."""
        return len(set(self._sources) - {None})

    def add(self, token: int) -> None:
        self.output.append(token)
        self._sources.append(None)
        goes_on = self.following(1) == [token]
        if goes_on and (self.run >= _LONGEST_KEY or self.run == self._cursor == len(self.output) - 1):
            self._anchor = self._cursor = self._cursor + 1
            self.run += 1
            self._sources[-1] = self._cursor - 1
            return
        self.run, self._cursor = self._search(goes_on)
        if self.run >= _LONGEST_KEY:
            self._anchor = self._cursor
        if self.run > 1:
            self._sources[-self.run :] = range(self._cursor - self.run, self._cursor)

    def _search(self, goes_on: bool) -> tuple[int, int]:
        """The longest match of the output's end, and of those the first after the anchor."""
        for length in range(min(_LONGEST_KEY, self.run + 1), 0, -1):
            if goes_on and length == self.run + 1:
                return length, self._cursor + 1
            if end := self._find(_as_text(self.output[-length:])):
                return length, end
        return 0, self._anchor + (self._anchor > 0)  # as if one token had been replaced, or the guess were yet to start

    def _find(self, ngram: str) -> int | None:
        """Its first end beyond the anchor, or else its last."""
        start = self._guess.find(ngram, max(0, self._anchor + 1 - len(ngram)))
        if start < 0:
            start = self._guess.rfind(ngram, 0, self._anchor)
        return start + len(ngram) if start >= 0 else None
