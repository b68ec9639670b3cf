"""The phases of a reasoning model's output: opening, thinking, boundary, tag, answer.

It matches text, not token ids, so a marker may be spelled in any way, and one token may cross several phases.
Workers advance it at every draft node to mask tokens; the coordinator, at every commit to split the text.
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
    spent: int = 0  # thinking tokens
    held_tokens: int = 0  # those of them that lie wholly in `held`


def overlap(text: AnyStr, starts: Collection[AnyStr]) -> int:
    """The length of the longest end of `text` that one of `starts` begins with, short of all of it."""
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
        # For each phase that is a choice of texts: those texts, and the phase after each.
        tags = dict.fromkeys(self.tags, PHASE_ANSWER)
        starts = {lead + self.start: PHASE_THINKING for lead in (b"", *rules.leads)}
        self._choices = {
            PHASE_OPENING: starts | tags if rules.always_tagged else starts,
            PHASE_BOUNDARY: {self._separator: PHASE_TAG},
            PHASE_TAG: tags,
        }

    def is_closing(self, place: PhaseState) -> bool:
        return place.phase == PHASE_THINKING and self.budget is not None and place.spent >= self.budget

    def may_answer(self, place: PhaseState) -> bool:
        """Whether the next token can be the answer's."""
        return place.phase == PHASE_ANSWER or (place.phase == PHASE_OPENING and not self._always_tagged)

    def expected(self, place: PhaseState) -> list[bytes]:
        """What is left of each marker that is looked for next."""
        literals = [self.end] if self.is_closing(place) else list(self._choices.get(place.phase, ()))
        return [literal[len(place.held) :] for literal in literals if literal.startswith(place.held)]

    def owed(self, place: PhaseState) -> list[bytes]:
        """The texts of which one must come next, if any must."""
        return [] if self.may_answer(place) else self.expected(place)

    def unclaimed(self, place: PhaseState) -> list[Segment]:
        """What the held text turns out to be if the output ends here."""
        if self.may_answer(place):
            return [(Kind.ANSWER, place.held)]
        return [(Kind.MARKER if self.owed(place) else Kind.REASONING, place.held)]

    def advance(self, place: PhaseState, piece: bytes) -> tuple[PhaseState, list[Segment]] | None:
        """Take one token's text. None if the phases do not allow it."""
        if not piece and self.owed(place):
            return None
        segments: list[Segment] = []
        while place.phase != PHASE_ANSWER:
            step = self._think if place.phase == PHASE_THINKING else self._match
            if (stepped := step(place, piece, segments)) is None:
                return None
            place, piece = stepped
            if not piece:
                return place, segments
        return place, [*segments, (Kind.ANSWER, piece)]

    def _think(self, place: PhaseState, piece: bytes, segments: list[Segment]) -> tuple[PhaseState, bytes] | None:
        text = place.held + piece
        found = text.find(self.end)
        cut = found if found >= 0 else len(text) - overlap(text, [self.end])
        if cut and self.is_closing(place):
            return None
        segments.append((Kind.REASONING, text[:cut]))
        held_tokens = 0
        if piece and cut <= len(place.held):
            held_tokens = 1 + (place.held_tokens if cut == 0 else 0)
        if found < 0:
            return PhaseState(PHASE_THINKING, text[cut:], place.spent + 1, held_tokens), b""
        segments.append((Kind.MARKER, self.end))
        following = (PHASE_BOUNDARY if self._separator else PHASE_TAG) if self.tags else PHASE_ANSWER
        return PhaseState(following, spent=place.spent + 1 - held_tokens), text[found + len(self.end) :]

    def _match(self, place: PhaseState, piece: bytes, segments: list[Segment]) -> tuple[PhaseState, bytes] | None:
        literals, text = self._choices[place.phase], place.held + piece
        for literal, following in literals.items():
            if text.startswith(literal):
                segments.append((Kind.ANSWER if literal in self._kept_tags else Kind.MARKER, literal))
                return PhaseState(following, spent=place.spent), text[len(literal) :]
        if any(literal.startswith(text) for literal in literals):
            return place._replace(held=text), b""
        return (PhaseState(PHASE_ANSWER), text) if self.may_answer(place) else None
