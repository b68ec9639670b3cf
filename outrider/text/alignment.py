"""Following an output through a guess at it, across insertions, deletions and changes."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

_LONGEST_KEY = 6  # a match of this many tokens is trusted
_LONGEST_CHANGE = 3


class Alignment:
    def __init__(self, guess: Sequence[int]) -> None:
        self._guess = list(guess)
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # where each short n-gram ends
        for end in range(1, len(guess) + 1):
            for start in range(max(0, end - _LONGEST_KEY), end):
                self._ends[tuple(self._guess[start:end])].append(end)
        self.output: list[int] = []
        self.run = 0  # how many of the output's last tokens are those just before the cursor
        self._cursor = 0
        self._anchor = 0  # where the output last left a trusted match
        self._sources: list[int | None] = []  # for each token of the output, its place in the guess

    def following(self, count: int) -> list[int]:
        return self._guess[self._cursor : self._cursor + count]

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
        for length in range(min(_LONGEST_KEY, len(self.output)), 0, -1):
            if goes_on and length == self.run + 1:
                return length, self._cursor + 1
            if ends := self._ends.get(tuple(self.output[-length:])):
                return length, ends[min(bisect.bisect_right(ends, self._anchor), len(ends) - 1)]
        return 0, self._anchor + (self._anchor > 0)  # as if one token had been replaced, or the guess were yet to start
