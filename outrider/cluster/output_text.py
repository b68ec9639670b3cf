"""Turning committed tokens into reasoning and answer text, and finding stop strings in the answer."""

import codecs
from collections.abc import Iterable
from typing import NamedTuple

from outrider.cluster.request import Request
from outrider.text.phases import Kind, Phases, Segment, overlap
from outrider.text.vocabulary import Vocabulary


class Text(NamedTuple):
    reasoning: str = ""
    content: str = ""


class OutputText:
    """Holds back whatever may yet become a marker, a stop string or a whole character.

    All that changes is immutable, so a shallow copy is a fork.
    """

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.stop: str | None = None  # the one that was found
        self._request = request
        self._vocabulary = vocabulary
        self._phases = Phases(request.settings.reasoning)
        self._place = self._phases.first
        self._bytes = b""  # of an incomplete character
        self._held = ""  # of the answer
        # The blank lines that models put after reasoning are layout, unless a grammar asked for them.
        self._trims = request.split_reasoning and not request.settings.HasField("grammar")
        self._after_marker = False

    @property
    def reasoning_tokens(self) -> int:
        return self._place.spent - self._place.held_tokens * self._phases.is_closing(self._place)

    def add(self, token: int, may_stop: bool) -> Text:
        advanced = self._phases.advance(self._place, self._vocabulary.text(token, self._phases.markers))
        assert advanced, "the target's masks keep to the same phases"
        self._place, segments = advanced
        return self._emit(segments, may_stop, final=False)

    def flush(self) -> Text:
        """What was held back, now that nothing follows."""
        return Text() if self.stop else self._emit(self._phases.unclaimed(self._place), may_stop=False, final=True)

    def _emit(self, segments: Iterable[Segment], may_stop: bool, final: bool) -> Text:
        reasoning = content = ""
        for kind, data in segments:
            data = self._bytes + data
            text, used = codecs.utf_8_decode(data, "replace", final or kind is Kind.MARKER)
            self._bytes = data[used:]
            if kind is Kind.ANSWER:
                content += self._answer(text, may_stop)
            elif not self._request.split_reasoning:
                content += text
            elif kind is Kind.REASONING:
                reasoning += text
            else:
                self._after_marker = True
        return Text(reasoning, content + self._held * final)

    def _answer(self, text: str, may_stop: bool) -> str:
        if self._trims and self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        text, stops = self._held + text, self._request.stop
        found = [(index, len(stop), stop) for stop in stops if may_stop and (index := text.find(stop)) >= 0]
        if found and not self.stop:
            cut, _, self.stop = min(found)
            return text[:cut]
        cut = len(text) - overlap(text, stops)
        self._held = text[cut:]
        return "" if self.stop else text[:cut]
