"""Turning committed tokens into reasoning and answer text, and finding stop strings in the answer."""

import codecs
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from outrider.cluster.requests.request import Request
from outrider.text.phases import Kind, Phases, Segment, overlap
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import PHASE_ANSWER, PHASE_THINKING


class TextDelta(NamedTuple):
    reasoning: str = ""
    content: str = ""


_NO_TEXTS: Mapping[int, TextDelta] = {}


class OutputText:
    """Holds back whatever may yet become a marker, a stop string or a whole character.

    Every attribute is immutable or shared, so a shallow copy is a fork.
    """

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.stop: str | None = None  # the stop string that was found
        self.bytes_before_answer = 0  # in the output as `written` gives it; final once the answer has begun
        # While nothing is held back or looked for, tokens that are in here need not be added: this is their text.
        self.verbatim: Mapping[int, TextDelta] = _NO_TEXTS
        self._request = request
        self._vocabulary = vocabulary
        self._phases = Phases(request.settings.reasoning)
        self._place = self._phases.first
        self._bytes = b""  # of an incomplete character
        self._held = ""  # the end of the answer, which may be the start of a stop string
        # The blank lines that models put after reasoning are layout, unless a grammar asked for them.
        self._trims = request.split_reasoning and not request.settings.reasoning.keep_line_breaks
        self._after_marker = False
        # Control tokens to write out, each with the length of the text before it that the phases still hold.
        self._controls: tuple[tuple[int, Segment], ...] = ()

    @property
    def reasoning_tokens(self) -> int:
        """Without the tokens that may turn out to be the start of the closing marker."""
        if self._phases.is_closing(self._place):
            return self._place.spent - self._place.held_tokens
        return self._place.spent

    def add(self, token: int, may_stop: bool) -> TextDelta:
        piece = self._vocabulary.output_text(token, self._phases.markers)
        if not piece and not self._request.skip_special_tokens:
            self._note_control(token)
        advanced = self._phases.advance(self._place, piece)
        assert advanced, "the target's masks keep to the same phases"
        self._place, segments = advanced
        delta, known = self._emit(segments, may_stop, final=False), self._vocabulary.plain_texts
        if self.verbatim is known and piece and delta.content.encode() == piece and self._vocabulary.is_plain(token):
            known[token] = delta
        is_plain = not (self._bytes or self._controls or self._request.stop or (self._trims and self._after_marker))
        self.verbatim = known if is_plain and self._place.phase == PHASE_ANSWER else _NO_TEXTS
        return delta

    def written(self, token: int) -> bytes:
        """A token's part of the output, markers included."""
        is_left_out = token in self._request.eos_token_ids and not self._request.include_stop
        if self._request.skip_special_tokens or is_left_out:
            return self._vocabulary.output_text(token, self._phases.markers)
        return self._vocabulary.pieces[token]

    def flush(self) -> TextDelta:
        """What was held back, now that nothing follows."""
        return (
            TextDelta()
            if self.stop
            else self._emit(self._phases.final_segments(self._place), may_stop=False, final=True)
        )

    def _note_control(self, token: int) -> None:
        """Remember to write a control token out. It bypasses the phases, as it does in the workers, and it is left
        out of an answer that has to match a grammar."""
        kind = Kind.REASONING if self._place.phase == PHASE_THINKING else Kind.ANSWER
        if kind is Kind.REASONING or not self._request.settings.HasField("grammar"):
            waiting, offset = dict(self._controls), len(self._place.held)
            _, earlier = waiting.get(offset, (kind, b""))
            waiting[offset] = kind, earlier + self._vocabulary.pieces[token]
            self._controls = tuple(waiting.items())

    def _with_controls(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Insert each control token where it was generated. One that came inside a marker goes before it."""
        for kind, data in [(Kind.ANSWER, b""), *segments]:  # the empty segment lets out those at offset 0
            done = 0
            for offset, control in self._controls:
                if offset <= len(data):
                    if kind is not Kind.MARKER and offset > done:
                        yield kind, data[done:offset]
                        done = offset
                    yield control
            self._controls = tuple((at - len(data), control) for at, control in self._controls if at > len(data))
            yield kind, data[done:]

    def _emit(self, segments: Iterable[Segment], may_stop: bool, final: bool) -> TextDelta:
        reasoning = content = ""
        for kind, data in self._with_controls(segments) if self._controls else segments:
            if kind is not Kind.ANSWER:
                self.bytes_before_answer += len(data)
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
        return TextDelta(reasoning, content + self._held if final else content)

    def _answer(self, text: str, may_stop: bool) -> str:
        if self._trims and self._after_marker:
            trimmed = text.lstrip("\n")
            self.bytes_before_answer += len(text) - len(trimmed)
            text = trimmed
            self._after_marker = not text
        text, stops = self._held + text, self._request.stop
        found = [(index, len(stop), stop) for stop in stops if may_stop and (index := text.find(stop)) >= 0]
        if found and not self.stop:
            cut, length, self.stop = min(found)
            return text[: cut + length if self._request.include_stop else cut]
        cut = len(text) - overlap(text, stops)
        self._held = text[cut:]
        return "" if self.stop else text[:cut]
