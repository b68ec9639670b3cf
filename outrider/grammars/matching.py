"""Matchers, which follow a grammar through an output. They have the interface of xgrammar's matcher."""

import copy
from typing import Protocol, Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from outrider.grammars.source import GrammarError
from outrider.grammars.tokenizer import LarkTokenizer

Bitmask = NDArray[np.int32]
"""Shape [1, words], with one bit for each token."""


class Matcher(Protocol):
    """Each accepted token or string is one step for `rollback`. A refused one leaves the matcher unchanged."""

    def accept_token(self, token: int, /) -> bool: ...
    def accept_string(self, text: bytes, /) -> bool: ...
    def rollback(self, steps: int, /) -> None: ...
    def fork(self) -> Self: ...
    def is_terminated(self) -> bool: ...
    def fill_next_token_bitmask(self, words: Bitmask, /) -> object: ...


class LarkMatcher:
    """Wraps llguidance's matcher, which would stay in an error state after refusing a token.

    Only computing a mask can raise `GrammarError`, when llguidance has reached one of its limits.
    """

    def __init__(self, tokenizer: LarkTokenizer, matcher: LLMatcher) -> None:
        self._tokenizer = tokenizer
        self._matcher = matcher
        self._steps: list[int] = []  # for each step, the number of tokens that llguidance consumed
        self._ended = False
        self._masked_at = 0  # the number of steps at llguidance's latest mask
        self._check()

    def accept_token(self, token: int) -> bool:
        if token not in self._tokenizer.eos:
            return self._accept([token])
        if self._ended or not self._matcher.is_accepting():
            return False
        self._ended = True
        self._steps.append(0)
        return True

    def accept_string(self, text: bytes) -> bool:
        return b"\xff" not in text and self._accept(self._tokenizer.byte_tokens(text))

    def rollback(self, steps: int) -> None:
        if steps:
            self._ended = False
            self._matcher.rollback(sum(self._steps[-steps:]))
            del self._steps[-steps:]

    def fork(self) -> Self:
        child = copy.copy(self)
        child._matcher, child._steps = self._matcher.deep_copy(), list(self._steps)
        return child

    def is_terminated(self) -> bool:
        return self._ended

    def fill_next_token_bitmask(self, words: Bitmask) -> None:
        """Bits beyond the vocabulary are undefined."""
        words[0] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, count=words.shape[1])
        self._masked_at = len(self._steps)
        self._check()

    def _accept(self, tokens: list[int]) -> bool:
        if self._ended or self._matcher.validate_tokens(tokens) < len(tokens):
            return False
        if self._masked_at > len(self._steps):
            # llguidance keeps its latest mask through a rollback, and would give it again on another branch that
            # reaches the same depth. A mask from here replaces it.
            self._matcher.compute_bitmask()
            self._masked_at = len(self._steps)
        self._matcher.consume_tokens(tokens)
        self._steps.append(len(tokens))
        return True

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the grammar is too complex: {self._matcher.get_error().splitlines()[0]}")


class EitherMatcher:
    """Allows what any of several matchers allows."""

    def __init__(self, matchers: list[Matcher]) -> None:
        self._alive = [matchers]  # the matchers that still match, before each step and after the last

    def accept_token(self, token: int) -> bool:
        return self._step([matcher for matcher in self._alive[-1] if matcher.accept_token(token)])

    def accept_string(self, text: bytes) -> bool:
        return self._step([matcher for matcher in self._alive[-1] if matcher.accept_string(text)])

    def rollback(self, steps: int) -> None:
        for _ in range(steps):
            for matcher in self._alive.pop():
                matcher.rollback(1)

    def fork(self) -> Self:
        child = copy.copy(self)
        forks = {id(matcher): matcher.fork() for matcher in self._alive[0]}
        child._alive = [[forks[id(matcher)] for matcher in alive] for alive in self._alive]
        return child

    def is_terminated(self) -> bool:
        return self._alive[-1][0].is_terminated()

    def fill_next_token_bitmask(self, words: Bitmask) -> None:
        words[:] = 0
        own = np.zeros_like(words)
        for matcher in self._alive[-1]:
            matcher.fill_next_token_bitmask(own)
            words |= own

    def _step(self, alive: list[Matcher]) -> bool:
        if alive:
            self._alive.append(alive)
        return bool(alive)
