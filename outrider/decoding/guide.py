"""Which tokens a sequence's reasoning phase and grammar allow next."""

import contextlib
import copy
import itertools
import time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outrider.grammars.source import GrammarError
from outrider.text.phases import Kind, Phases, PhaseState
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import PHASE_ANSWER, PHASE_OPENING, PHASE_THINKING, Reasoning

if TYPE_CHECKING:
    from outrider.grammars.matching import Matcher

Mask = NDArray[np.bool_]

_MASK_SECONDS = 0.05  # of processor time, on average
_MASK_OVERDRAFT = 2.0
_MAX_FORCED_BYTES = 128
_MAX_SPELLINGS = 256  # more tokens than this are taken to leave a choice


class Guide:
    """Tokens are pushed and popped as a tree is walked. The matcher sees only the answer's text."""

    def __init__(self, vocabulary: Vocabulary, rules: Reasoning, matcher: "Matcher | None") -> None:
        self._vocabulary = vocabulary
        self._phases = Phases(rules)
        self._matcher = matcher
        self._place = self._phases.first
        self._unused_markup = frozenset() if rules.tool_markup else vocabulary.markup
        self._undo: list[tuple[PhaseState, int]] = []  # for each token: the place before it, and its matcher steps
        self._crossing: dict[bytes, list[int]] = {}
        self._overdraft = 0.0

    def fork(self) -> "Guide":
        child = copy.copy(self)
        child._matcher, child._undo = self._matcher and self._matcher.fork(), []
        return child

    @property
    def ended(self) -> bool:
        return self._matcher is not None and bool(self._matcher.is_terminated())

    def push(self, token: int) -> bool:
        """Take a token, or refuse it and stay as before."""
        place, matcher = self._place, self._matcher
        piece = self._vocabulary.output_text(token, self._phases.markers)
        feed: list[bytes | int] = []
        if matcher and (place.phase == PHASE_ANSWER or token in self._vocabulary.eos):
            if self.ended or not self._phases.may_answer(place):
                return False
            after, feed = place._replace(phase=PHASE_ANSWER, held=b""), [place.held, token]
        elif (piece or not matcher) and (advanced := self._phases.advance(place, piece)):
            after, feed = advanced[0], [text for kind, text in advanced[1] if kind is Kind.ANSWER]
            if place.phase == PHASE_OPENING and feed == [place.held + piece]:  # as the mask saw it: a whole token
                feed = [place.held, token]
        else:
            return False

        steps = 0
        for item in feed:
            if matcher and item != b"":
                if not self._accepts(matcher, item):
                    matcher.rollback(steps)
                    return False
                steps += 1
        self._undo.append((place, steps))
        self._place = after
        return True

    def pop(self) -> None:
        self._place, steps = self._undo.pop()
        if self._matcher and steps:
            self._matcher.rollback(steps)

    def settle(self) -> None:
        """What has been pushed is committed, and will never be popped."""
        self._undo.clear()

    def mask(self) -> Mask | None:
        """None allows every token. Must not be asked once the guide has `ended`."""
        started = time.thread_time()
        allowed, doubtful = self._rough_mask()
        for token in doubtful:
            if allowed is None:
                allowed = np.ones(len(self._vocabulary), bool)
            allowed[token] = self.push(token)
            if allowed[token]:
                self.pop()
        self._overdraft = max(0.0, self._overdraft + time.thread_time() - started - _MASK_SECONDS)
        if self._overdraft > _MASK_OVERDRAFT:
            raise GrammarError(f"the grammar is too slow: it takes over {_MASK_SECONDS * 1000:.0f} ms a token")
        return allowed

    def forced_text(self) -> bytes:
        """What must come next, or the start of it."""
        if not self._matcher or self._place.phase != PHASE_ANSWER or self.ended:
            owed = self._phases.owed(self._place)
            return owed[0] if len(owed) == 1 else b""
        # From the masks, since an engine's own answer has no bound: three rules can force a billion bytes.
        forced, steps = b"", 0
        with contextlib.suppress(GrammarError):  # which the next draw reports
            while len(forced) < _MAX_FORCED_BYTES and (text := self._shared_start()):
                if not self._matcher.accept_string(text):
                    break
                forced, steps = forced + text, steps + 1
        self._matcher.rollback(steps)
        return forced

    def forced_tokens(self) -> list[int]:
        """A likely spelling of the text that must come next."""
        text = self.forced_text()
        tokens: list[int] = []
        while (token := next(self._vocabulary.prefixes_of(text), None)) is not None:
            tokens.append(token)
            text = text[len(self._vocabulary.pieces[token]) :]
        # The last one often merges with what follows, so it is left to the model.
        return tokens if self._phases.is_closing(self._place) else tokens[:-1]

    def _shared_start(self) -> bytes:
        """The text with which all the tokens that the grammar allows begin."""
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

    def _rough_mask(self) -> tuple[Mask | None, list[int]]:
        """A mask that is right for all but a few tokens, which touch a marker and have to be tried."""
        place, vocabulary = self._place, self._vocabulary
        if owed := self._phases.owed(place):
            if self._phases.is_closing(place):  # in as few tokens as possible, as the model has learned it
                doubtful = list(vocabulary.prefixes_of(owed[0]))[:1]
            else:
                doubtful = [token for text in owed for token in self._spelling(text)]
            return np.zeros(len(vocabulary), bool), doubtful
        if place.phase == PHASE_THINKING:
            allowed = None
            if self._matcher:  # an answer is owed, so the output may not end
                allowed = np.ones(len(vocabulary), bool)
                allowed[[*vocabulary.control, *vocabulary.markup]] = False
            return allowed, self._closers(place.held) if self._matcher or self._phases.tags else []
        opening = [token for text in self._phases.expected(place) for token in self._spelling(text)]
        return self._answer_mask(place.held), opening

    def _answer_mask(self, held: bytes) -> Mask | None:
        if not self._matcher:
            return None
        words = np.zeros((1, (len(self._vocabulary) + 31) // 32), np.int32)
        if not held:
            self._matcher.fill_next_token_bitmask(words)
        elif self._matcher.accept_string(held):
            self._matcher.fill_next_token_bitmask(words)
            self._matcher.rollback(1)
        allowed = np.unpackbits(words.view(np.uint8), count=len(self._vocabulary), bitorder="little").view(bool)
        allowed[list(self._unused_markup)] = False
        return allowed

    def _spelling(self, text: bytes) -> list[int]:
        return [*self._vocabulary.prefixes_of(text), *self._vocabulary.extensions_of(text)]

    def _closers(self, held: bytes) -> list[int]:
        """The tokens that would complete the end marker, and so may run into the next phase."""
        if held not in self._crossing:
            end = self._phases.end
            self._crossing[held] = [token for token, piece in enumerate(self._vocabulary.pieces) if end in held + piece]
        return self._crossing[held]
