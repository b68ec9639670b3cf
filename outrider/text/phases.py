"""A state machine for the phases of a reasoning model's output: opening, thinking, boundary, tag and answer.

It matches text, not token ids, so a marker may be tokenised in any way, and one token may cross several phases. Workers
advance it at every draft node to mask tokens. The coordinator advances it at every commit to split the text.
"""

import enum
from collections.abc import Collection
from typing import AnyStr, NamedTuple

from outrider.wire.worker_pb2 import (
    PHASE_ANSWER,
    PHASE_BOUNDARY,
    PHASE_OPENING,
    PHASE_TAG,
    PHASE_THINKING,
    Phase,
    Reasoning,
)


class Kind(enum.Enum):
    REASONING = enum.auto()
    MARKER = enum.auto()
    ANSWER = enum.auto()


Segment = tuple[Kind, bytes]


class PhaseState(NamedTuple):
    phase: Phase.ValueType
    held: bytes = b""  # text that may yet become a marker
    spent: int = 0  # thinking tokens so far
    held_tokens: int = 0  # how many of those lie wholly in `held`


def overlap(text: AnyStr, starts: Collection[AnyStr]) -> int:
    """Returns the length of the longest suffix of `text` that is a proper prefix of one of `starts`."""
    for length in range(min(len(text), max(map(len, starts), default=0) - 1), 0, -1):
        end = text[-length:]
        if any(start.startswith(end) and start != end for start in starts):
            return length
    return 0


class Phases:
    def __init__(self, rules: Reasoning) -> None:
        self.first = PhaseState(rules.first_phase)
        self.start, self.end, self._separator = rules.start, rules.end, rules.separator
        self.tags, self._kept_tags = list(rules.answer_tags), list(rules.kept_tags)
        self.budget = rules.budget if rules.HasField("budget") else None
        self.markers = frozenset([self.start, self.end, self._separator, *self.tags, *rules.tool_markup])
        self._always_tagged = rules.always_tagged
        # For each phase that consists of one of several texts: those texts, and the phase that follows each.
        tags = dict.fromkeys(self.tags, PHASE_ANSWER)
        starts = {lead + self.start: PHASE_THINKING for lead in (b"", *rules.leads)}
        self._choices = {
            PHASE_OPENING: starts | tags if rules.always_tagged else starts,
            PHASE_BOUNDARY: {self._separator: PHASE_TAG},
            PHASE_TAG: tags,
        }

    def is_closing(self, state: PhaseState) -> bool:
        """Whether the thinking budget is spent, so that the end marker must come next."""
        return state.phase == PHASE_THINKING and self.budget is not None and state.spent >= self.budget

    def may_answer(self, state: PhaseState) -> bool:
        """Whether the next token can belong to the answer."""
        return state.phase == PHASE_ANSWER or (state.phase == PHASE_OPENING and not self._always_tagged)

    def expected(self, state: PhaseState) -> list[bytes]:
        """Returns the unmatched rest of each marker that may come next."""
        literals = [self.end] if self.is_closing(state) else list(self._choices.get(state.phase, ()))
        return [literal[len(state.held) :] for literal in literals if literal.startswith(state.held)]

    def required_texts(self, state: PhaseState) -> list[bytes]:
        """Returns the texts of which one must come next, or an empty list if the output is free."""
        return [] if self.may_answer(state) else self.expected(state)

    def final_segments(self, state: PhaseState) -> list[Segment]:
        """Classifies the held text, for an output that ends here."""
        if self.may_answer(state):
            return [(Kind.ANSWER, state.held)]
        return [(Kind.MARKER if self.required_texts(state) else Kind.REASONING, state.held)]

    def advance(self, state: PhaseState, piece: bytes) -> tuple[PhaseState, list[Segment]] | None:
        """Consumes one token's text.

        Returns the new state and the text's segments, or None if the text is not allowed.
        """
        if not piece and self.required_texts(state):
            return None
        segments: list[Segment] = []
        while state.phase != PHASE_ANSWER:
            step = self._think if state.phase == PHASE_THINKING else self._match
            if (stepped := step(state, piece, segments)) is None:
                return None
            state, piece = stepped
            if not piece:
                return state, segments
        return state, [*segments, (Kind.ANSWER, piece)]

    def _think(self, state: PhaseState, piece: bytes, segments: list[Segment]) -> tuple[PhaseState, bytes] | None:
        text = state.held + piece
        found = text.find(self.end)
        cut = found if found >= 0 else len(text) - overlap(text, [self.end])
        if cut and self.is_closing(state):
            return None
        segments.append((Kind.REASONING, text[:cut]))
        held_tokens = 0
        if piece and cut <= len(state.held):
            held_tokens = 1 + (state.held_tokens if cut == 0 else 0)
        if found < 0:
            return PhaseState(PHASE_THINKING, text[cut:], state.spent + 1, held_tokens), b""
        segments.append((Kind.MARKER, self.end))
        following = PHASE_ANSWER
        if self.tags:
            following = PHASE_BOUNDARY if self._separator else PHASE_TAG
        return PhaseState(following, spent=state.spent + 1 - held_tokens), text[found + len(self.end) :]

    def _match(self, state: PhaseState, piece: bytes, segments: list[Segment]) -> tuple[PhaseState, bytes] | None:
        literals, text = self._choices[state.phase], state.held + piece
        for literal, following in literals.items():
            if text.startswith(literal):
                segments.append((Kind.ANSWER if literal in self._kept_tags else Kind.MARKER, literal))
                return PhaseState(following, spent=state.spent), text[len(literal) :]
        if any(literal.startswith(text) for literal in literals):
            return state._replace(held=text), b""
        return (PhaseState(PHASE_ANSWER), text) if self.may_answer(state) else None
