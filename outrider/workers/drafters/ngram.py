"""N-gram drafting: find an earlier occurrence of the sequence's last tokens, and guess what followed it."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from outrider.wire import bands
from outrider.workers.drafters.interface import Draft, Drafter

_SUFFIXES = 8  # only the longest so many are updated and offered, so that a token's cost is bounded


class _Overlay(dict[int, Any]):
    """A copy-on-access view of another table, which stays unchanged."""

    def __init__(self, base: dict[int, Any]) -> None:
        self._base = base

    def __missing__(self, key: int) -> Any:
        return self.setdefault(key, copy.copy(self._base[key]))


class SuffixIndex:
    """A suffix automaton. A state stands for the substrings that end at the same set of positions. Its suffix link
    leads to their longest suffix that also ends elsewhere, so the whole text's link is its longest repeated suffix."""

    def __init__(self) -> None:
        self.size = 0
        self._transitions: dict[int, dict[int, int]] = {0: {}}
        self._links = {0: -1}
        self._lengths = {0: 0}  # of each state's longest substring
        self._ends = {0: 0}  # a recent position at which each state's substrings ended
        self._whole = 0  # the state of the whole text
        self._newest = 0

    def after(self, tokens: Sequence[int]) -> "SuffixIndex":
        """A view of the index with these tokens added. It is valid until the index changes."""
        view = copy.copy(self)
        view._transitions, view._links = _Overlay(self._transitions), _Overlay(self._links)
        view._lengths, view._ends = _Overlay(self._lengths), _Overlay(self._ends)
        for token in tokens:
            view.add(token)
        return view

    def add(self, token: int) -> None:
        for state in self._suffixes():
            self._ends[state] = self.size
        self.size += 1
        state, self._whole = self._whole, self._new_state({}, 0, self.size, self.size)
        while state >= 0 and token not in self._transitions[state]:
            self._transitions[state][token], state = self._whole, self._links[state]
        if state < 0:
            return
        seen = self._transitions[state][token]
        if self._lengths[seen] > self._lengths[state] + 1:  # only the shorter of its substrings end here too
            split = self._new_state(
                dict(self._transitions[seen]), self._links[seen], self._lengths[state] + 1, self._ends[seen]
            )
            while state >= 0 and self._transitions[state][token] == seen:
                self._transitions[state][token], state = split, self._links[state]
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

    def _new_state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        state = self._newest = self._newest + 1
        self._transitions[state], self._links[state] = transitions, link
        self._lengths[state], self._ends[state] = length, end
        return state


class NgramDrafter(Drafter):
    def extend(self, drafts: Sequence[Draft]) -> int:
        for draft in drafts:
            tokens, index = draft.history.tokens, draft.sequence.private.get(SuffixIndex)
            for token in tokens[index.size :]:
                index.add(token)
            for length, end in index.after(draft.assumed_prefix).matches()[: draft.width]:
                seen = [*tokens[end : end + draft.task.max_len], *draft.assumed_prefix[max(0, end - len(tokens)) :]]
                following = itertools.cycle(seen)  # if the match reaches the end of the text, the text is looping
                draft.add_chain(draft.root, zip(following, map(bands.REPEAT, itertools.count(length)), strict=False))
        return 0
