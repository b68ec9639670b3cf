"""Computes which tokens a sequence's reasoning phase and grammar allow next."""

import contextlib
import copy
import itertools
import time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outrider.grammars.bitmask import allowed_tokens
from outrider.grammars.source import GrammarError
from outrider.text.phases import Kind, Phases, PhaseState
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import PHASE_ANSWER, PHASE_OPENING, PHASE_THINKING, Reasoning

if TYPE_CHECKING:
    from outrider.grammars.matching import Matcher

Mask = NDArray[np.bool_]

_MASK_SECONDS = 0.05  # the processor time that a mask may take on average
_MAX_EXCESS_SECONDS = 2.0
_MAX_FORCED_BYTES = 128
_MAX_SPELLINGS = 256  # if more tokens than this are allowed, no text is considered forced


class Guide:
    """Tracks the phase and the grammar while a draft tree is walked with `push` and `pop`.

    The grammar's matcher sees only the text of the answer.
    """

    def __init__(self, vocabulary: Vocabulary, rules: Reasoning, matcher: "Matcher | None") -> None:
        self._vocabulary = vocabulary
        self._phases = Phases(rules)
        self._matcher = matcher
        self._state = self._phases.first
        self._unused_markup = frozenset() if rules.tool_markup else vocabulary.markup
        self._undo: list[tuple[PhaseState, int]] = []  # for each token: the state before it, and its matcher steps
        self._ending_tokens: dict[bytes, list[int]] = {}
        self._excess_seconds = 0.0

    def fork(self) -> "Guide":
        child = copy.copy(self)
        child._matcher, child._undo = self._matcher and self._matcher.fork(), []
        return child

    @property
    def ended(self) -> bool:
        return self._matcher is not None and bool(self._matcher.is_terminated())

    def push(self, token: int) -> bool:
        """Consumes a token and returns True, or returns False and changes nothing."""
        state, matcher = self._state, self._matcher
        piece = self._vocabulary.output_text(token, self._phases.markers)
        feed: list[bytes | int] = []
        if matcher and (state.phase == PHASE_ANSWER or token in self._vocabulary.eos):
            if self.ended or not self._phases.may_answer(state):
                return False
            after, feed = state._replace(phase=PHASE_ANSWER, held=b""), [state.held, token]
        elif (piece or not matcher) and (advanced := self._phases.advance(state, piece)):
            after, feed = advanced[0], [text for kind, text in advanced[1] if kind is Kind.ANSWER]
            # Feed the whole token, as the mask assumed.
            if state.phase == PHASE_OPENING and feed == [state.held + piece]:
                feed = [state.held, token]
        else:
            return False

        steps = 0
        for item in feed:
            if matcher and item != b"":
                if not self._accepts(matcher, item):
                    matcher.rollback(steps)
                    return False
                steps += 1
        self._undo.append((state, steps))
        self._state = after
        return True

    def pop(self) -> None:
        self._state, steps = self._undo.pop()
        if self._matcher and steps:
            self._matcher.rollback(steps)

    def settle(self) -> None:
        """Commits the tokens that have been pushed, so that they can no longer be popped."""
        self._undo.clear()

    def mask(self) -> Mask | None:
        """Returns the allowed tokens, or None if all are. It must not be called once the guide has `ended`."""
        started = time.thread_time()
        allowed, to_try = self._approximate_mask()
        for token in to_try:
            if allowed is None:
                allowed = np.ones(len(self._vocabulary), bool)
            allowed[token] = self.push(token)
            if allowed[token]:
                self.pop()
        self._excess_seconds = max(0.0, self._excess_seconds + time.thread_time() - started - _MASK_SECONDS)
        if self._excess_seconds > _MAX_EXCESS_SECONDS:
            raise GrammarError(f"the grammar is too slow: it takes over {_MASK_SECONDS * 1000:.0f} ms a token")
        return allowed

    def forced_text(self) -> bytes:
        """Returns the text that must come next, or a prefix of it."""
        if not self._matcher or self._state.phase != PHASE_ANSWER or self.ended:
            required = self._phases.required_texts(self._state)
            return required[0] if len(required) == 1 else b""
        # This uses the masks, because an engine's own forced text is unbounded.
        forced, steps = b"", 0
        with contextlib.suppress(GrammarError):  # the next draw reports the error
            while len(forced) < _MAX_FORCED_BYTES and (text := self._common_prefix()):
                if not self._matcher.accept_string(text):
                    break
                forced, steps = forced + text, steps + 1
        self._matcher.rollback(steps)
        return forced

    def forced_tokens(self) -> list[int]:
        """Returns a likely tokenisation of the text that must come next."""
        text = self.forced_text()
        tokens: list[int] = []
        while (token := next(self._vocabulary.prefixes_of(text), None)) is not None:
            tokens.append(token)
            text = text[len(self._vocabulary.pieces[token]) :]
        # The last one often merges with what follows, so it is left to the model.
        return tokens if self._phases.is_closing(self._state) else tokens[:-1]

    def _common_prefix(self) -> bytes:
        """Returns the common prefix of all the tokens that the grammar allows."""
        allowed = self._answer_mask(b"")
        if allowed is None or np.count_nonzero(allowed) > _MAX_SPELLINGS:
            return b""
        texts = [self._vocabulary.text(int(token)) for token in np.flatnonzero(allowed)]
        columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
        return bytes(column[0] for column in columns)

    def _accepts(self, matcher: "Matcher", item: bytes | int) -> bool:
        if isinstance(item, bytes):
            return bool(matcher.accept_string(item))
        is_text = item not in self._vocabulary.control and item not in self._unused_markup
        return (is_text or item in self._vocabulary.eos) and matcher.accept_token(item)

    def _approximate_mask(self) -> tuple[Mask | None, list[int]]:
        """Returns a mask, and the few tokens for which it may be wrong because they overlap a marker."""
        state, vocabulary = self._state, self._vocabulary
        if required := self._phases.required_texts(state):
            # Force the longest token, which is the spelling that the model has learned.
            if self._phases.is_closing(state):
                to_try = list(vocabulary.prefixes_of(required[0]))[:1]
            else:
                to_try = [token for text in required for token in self._tokens_matching(text)]
            return np.zeros(len(vocabulary), bool), to_try
        if state.phase == PHASE_THINKING:
            allowed = None
            if self._matcher:  # the grammar still requires an answer, so the output may not end
                allowed = np.ones(len(vocabulary), bool)
                allowed[[*vocabulary.control, *vocabulary.markup]] = False
            if not self._matcher and not self._phases.tags:  # anything may follow the end marker
                return allowed, []
            return allowed, self._tokens_that_end_thinking(state.held)
        opening = [token for text in self._phases.expected(state) for token in self._tokens_matching(text)]
        return self._answer_mask(state.held), opening

    def _answer_mask(self, held: bytes) -> Mask | None:
        """Returns the grammar's mask, assuming that the `held` text turns out to be part of the answer."""
        if not self._matcher:
            return None
        size = len(self._vocabulary)
        if not held:
            allowed = allowed_tokens(self._matcher, size)
        elif self._matcher.accept_string(held):
            allowed = allowed_tokens(self._matcher, size)
            self._matcher.rollback(1)
        else:
            allowed = np.zeros(size, bool)
        allowed[list(self._unused_markup)] = False
        return allowed

    def _tokens_matching(self, text: bytes) -> list[int]:
        return [*self._vocabulary.prefixes_of(text), *self._vocabulary.extensions_of(text)]

    def _tokens_that_end_thinking(self, held: bytes) -> list[int]:
        """Returns the tokens that would complete the end marker, and so may run into the next phase."""
        if held not in self._ending_tokens:
            end = self._phases.end
            self._ending_tokens[held] = [
                token for token, piece in enumerate(self._vocabulary.pieces) if end in held + piece
            ]
        return self._ending_tokens[held]
