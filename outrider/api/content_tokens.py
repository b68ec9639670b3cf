"""Finds the output tokens that make up a chat's content, as opposed to reasoning, markers, calls and stop strings."""

import codecs
from collections import deque
from collections.abc import Sequence

from outrider.api.chat.formats.parser import AnswerPart
from outrider.cluster.requests.output_text import OutputText
from outrider.wire.worker_pb2 import Reading


class ContentTokens:
    """A token counts as content if any of its text is. It stays pending while the parser holds that text back."""

    def __init__(self) -> None:
        self._pending: deque[Reading] = deque()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._bytes = 0  # bytes of output in the tokens that are no longer pending
        self._characters = 0  # characters of the answer in those tokens

    def add(self, readings: Sequence[Reading]) -> None:
        self._pending.extend(readings)

    def take(self, part: AnswerPart, output: OutputText) -> list[Reading]:
        """Returns the pending tokens that have text in the part's content. Each token is returned at most once."""
        taken = []
        while part.content and self._pending and self._characters < part.start + len(part.content):
            reading = self._pending.popleft()
            piece = output.written(reading.token)
            in_answer = piece[max(output.bytes_before_answer - self._bytes, 0) :]
            self._bytes += len(piece)
            self._characters += len(self._decoder.decode(in_answer))
            undecoded_bytes, _ = self._decoder.getstate()
            end = self._characters + 1 if undecoded_bytes else self._characters  # a partial character counts
            if in_answer and end > part.start:
                taken.append(reading)
        return taken
