"""Drafting what followed the last time that the sequence ended as it does now."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from outrider.wire import bands
from outrider.workers.drafters.interface import Draft, Drafter

_SUFFIXES = 8  # that are kept up to date and offered, so that a token costs the same in any context


class _Overlay(dict[int, Any]):
    """Reads through to another table, which it leaves as it is."""

    def __init__(self, base: dict[int, Any]) -> None:
        self._base = base

    def __missing__(self, key: int) -> Any:
        return self.setdefault(key, copy.copy(self._base[key]))


class SuffixIndex:
    """A suffix automaton. A state stands for the substrings that end at the same places, and its link for
    their longest suffix that ends at more. So the link of the whole text is its longest repeated suffix."""

    def __init__(self) -> None:
        self.size = 0
        self._moves: dict[int, dict[int, int]] = {0: {}}
        self._links = {0: -1}
        self._lengths = {0: 0}  # of each state's longest substring
        self._ends = {0: 0}  # where its substrings were seen to end, lately if not last
        self._whole = self._newest = 0

    def after(self, tokens: Sequence[int]) -> "SuffixIndex":
        """As it would be with these tokens added, for as long as it does not change."""
        view = copy.copy(self)
        view._moves, view._links = _Overlay(self._moves), _Overlay(self._links)
        view._lengths, view._ends = _Overlay(self._lengths), _Overlay(self._ends)
        for token in tokens:
            view.add(token)
        return view

    def add(self, token: int) -> None:
        for state in self._suffixes():
            self._ends[state] = self.size
        self.size += 1
        state, self._whole = self._whole, self._new_state({}, 0, self.size, self.size)
        while state >= 0 and token not in self._moves[state]:
            self._moves[state][token], state = self._whole, self._links[state]
        if state < 0:
            return
        seen = self._moves[state][token]
        if self._lengths[seen] > self._lengths[state] + 1:  # only the shorter of its substrings end here too
            split = self._new_state(
                dict(self._moves[seen]), self._links[seen], self._lengths[state] + 1, self._ends[seen]
            )
            while state >= 0 and self._moves[state][token] == seen:
                self._moves[state][token], state = split, self._links[state]
            self._links[seen] = split
            seen = split
        self._links[self._whole] = seen

    def matches(self) -> list[tuple[int, int]]:
        """The lengths of repeated suffixes, longest first, and where each ended earlier."""
        return [(self._lengths[state], self._ends[state]) for state in self._suffixes()]

    def _suffixes(self) -> Iterator[int]:
        state = self._whole
        for _ in range(_SUFFIXES):
            if (state := self._links[state]) <= 0:
                return
            yield state

    def _new_state(self, moves: dict[int, int], link: int, length: int, end: int) -> int:
        state = self._newest = self._newest + 1
        self._moves[state], self._links[state], self._lengths[state], self._ends[state] = moves, link, length, end
        return state


class NgramDrafter(Drafter):
    def extend(self, drafts: Sequence[Draft]) -> int:
        for draft in drafts:
            tokens, index = draft.history.tokens, draft.sequence.private.get(SuffixIndex)
            for token in tokens[index.size :]:
                index.add(token)
            for length, end in index.after(draft.assumed_prefix).matches()[: draft.width]:
                seen = [*tokens[end : end + draft.task.max_len], *draft.assumed_prefix[max(0, end - len(tokens)) :]]
                following = itertools.cycle(seen)  # a loop runs on past the end
                draft.add_chain(draft.root, zip(following, map(bands.REPEAT, itertools.count(length)), strict=False))
        return 0
