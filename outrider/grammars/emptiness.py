"""Asks llguidance whether a terminal matches any text. A terminal that does not would be a dead end in a grammar."""

from functools import cache, lru_cache

from outrider.grammars.lark import Lark, as_text
from outrider.grammars.regex import Regex
from outrider.grammars.tokenizer import LarkTokenizer
from outrider.text.vocabulary import Vocabulary


class TooComplexError(Exception):
    """llguidance reached one of its limits before it could tell."""


@lru_cache(maxsize=1024)
def has_text(regex: Regex) -> bool:
    lark = Lark()
    name = lark.regex(regex, as_text)
    return terminal_has_text(name, str(lark))


def terminal_has_text(expression: str, definitions: str = "") -> bool:
    tokenizer = _bytes_only()
    matcher = tokenizer.matcher(f'start: "<" | PROBE\nPROBE: "<" ({expression}) ">"\n{definitions}')
    matcher.consume_tokens(tokenizer.byte_tokens(b"<"))
    allowed = matcher.compute_logit_bias()
    if matcher.is_error():
        raise TooComplexError
    return any(allowed[tokenizer.size : -1])


@cache
def _bytes_only() -> LarkTokenizer:
    return LarkTokenizer(Vocabulary([], frozenset(), frozenset()))
