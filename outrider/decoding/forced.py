"""Which of the tokens that were drawn a constraint left no choice about.

It is read from the guide's masks, at a cost that is bounded by the token's length. A matcher's own forced text has
no bound: a grammar of three lines can force a billion bytes.
"""

from collections.abc import Sequence

import numpy as np

from outrider.decoding.guide import Guide
from outrider.decoding.history import History
from outrider.grammars.source import GrammarError
from outrider.text.vocabulary import Vocabulary


def forced(history: History, tokens: Sequence[int], vocabulary: Vocabulary) -> list[bool]:
    """For each of the next tokens, whether the guide allowed no other text. How that text was split is not asked."""
    try:
        return [_is_forced(history, list(tokens[:index]), token, vocabulary) for index, token in enumerate(tokens)]
    except GrammarError:  # which the next draw reports
        return [False] * len(tokens)


def _is_forced(history: History, path: list[int], token: int, vocabulary: Vocabulary) -> bool:
    guide, rest = history.guide, vocabulary.pieces[token]
    if not guide or not rest or token in vocabulary.eos:
        return False
    while True:
        other = next(vocabulary.prefixes_of(b"b" if rest.startswith(b"a") else b"a"), None)
        if other is not None and history.walk_to([*path, other]):  # so free text costs no mask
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
    """The allowed token with whose text all the others begin, if there is one and it begins with `first_byte`."""
    mask, pieces, allowed = guide.mask(), vocabulary.pieces, []
    for token in () if mask is None else map(int, np.flatnonzero(mask)):
        if token in vocabulary.eos or not pieces[token].startswith(first_byte):
            return None
        allowed.append(token)
    shortest = min(allowed, key=lambda token: len(pieces[token]), default=None)
    return shortest if shortest is not None and all(pieces[t].startswith(pieces[shortest]) for t in allowed) else None
