"""Following an output through a guess at it, across insertions, deletions and changes."""

import bisect
import copy
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial

_LONGEST_KEY = 6  # a match of this many tokens is trusted
_LONGEST_CHANGE = 3


class _Index:
    """Where each short n-gram of a guess ends. A request's choices share one."""

    def __init__(self, guess: Sequence[int]) -> None:
        self._guess = array("I", guess)
        # In the order of the tokens before them, read backwards. So the ends of any one n-gram lie together.
        self._ends = array("I", sorted(range(1, len(guess) + 1), key=partial(self._before, _LONGEST_KEY)))

    def find(self, ngram: Sequence[int], after: int) -> int | None:
        """Its first end beyond `after`, or else its last."""
        wanted, key = array("I", reversed(ngram)), partial(self._before, len(ngram))
        ends = self._ends[bisect.bisect_left(self._ends, wanted, key=key) : bisect.bisect(self._ends, wanted, key=key)]
        return min((end for end in ends if end > after), default=max(ends, default=None))

    def _before(self, length: int, end: int) -> "array[int]":
        return self._guess[max(0, end - length) : end][::-1]


@lru_cache(maxsize=16)
def _index_of(guess: bytes) -> _Index:
    return _Index(array("I", guess))


class Alignment:
    def __init__(self, guess: Sequence[int]) -> None:
        self._guess = guess
        self._index = _index_of(array("I", guess).tobytes())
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
        return list(self._guess[self._cursor : self._cursor + count])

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
            if end := self._index.find(self.output[-length:], self._anchor):
                return length, end
        return 0, self._anchor + (self._anchor > 0)  # as if one token had been replaced, or the guess were yet to start
