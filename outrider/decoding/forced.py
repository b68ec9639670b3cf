"""Finds which of the drawn tokens were forced by a grammar or a thinking budget.

The answer comes from the guide's masks, at a cost that is bounded by the token's length. A matcher's own forced text is
unbounded: a grammar of three lines can force a billion bytes.
"""

from collections.abc import Sequence

import numpy as np

from outrider.decoding.guide import Guide
from outrider.decoding.history import History
from outrider.grammars.source import GrammarError
from outrider.text.vocabulary import Vocabulary


def forced(history: History, tokens: Sequence[int], vocabulary: Vocabulary) -> list[bool]:
    """For each token, returns whether the guide allowed no other text. Other tokenisations of the text do not count."""
    try:
        return [_is_forced(history, list(tokens[:index]), token, vocabulary) for index, token in enumerate(tokens)]
    except GrammarError:  # the next draw reports the error
        return [False] * len(tokens)


def _is_forced(history: History, path: list[int], token: int, vocabulary: Vocabulary) -> bool:
    guide, rest = history.guide, vocabulary.pieces[token]
    if not guide or not rest or token in vocabulary.eos:
        return False
    while True:
        other = next(vocabulary.prefixes_of(b"b" if rest.startswith(b"a") else b"a"), None)
        # A quick probe, which saves computing a mask in free text.
        if other is not None and history.walk_to([*path, other]):
            return False
        if not history.walk_to(path) or guide.ended:
            return False
        step = _unavoidable_token(guide, rest[:1], vocabulary)
        if step is None:
            return False
        if not rest.startswith(piece := vocabulary.pieces[step]) or piece == rest:
            return piece.startswith(rest)
        path, rest = [*path, step], rest.removeprefix(piece)


def _unavoidable_token(guide: Guide, first_byte: bytes, vocabulary: Vocabulary) -> int | None:
    """Returns the allowed token that is a prefix of all the others, if there is one and it begins with `first_byte`."""
    mask = guide.mask()
    if mask is None:
        return None
    pieces, allowed = vocabulary.pieces, []
    for token in map(int, np.flatnonzero(mask)):
        if token in vocabulary.eos or not pieces[token].startswith(first_byte):
            return None
        allowed.append(token)
    shortest = min(allowed, key=lambda token: len(pieces[token]), default=None)
    return shortest if shortest is not None and all(pieces[t].startswith(pieces[shortest]) for t in allowed) else None
