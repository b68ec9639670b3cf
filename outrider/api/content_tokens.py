"""Which of a chat's output tokens make up its content, as against reasoning, markers, calls and the stop."""

import codecs
from collections import deque
from collections.abc import Sequence

from outrider.api.chat.formats.parser import AnswerPart
from outrider.cluster.requests.output_text import OutputText
from outrider.wire.worker_pb2 import Reading


class ContentTokens:
    """A token counts if any of its text is content. It waits for as long as that text is held back."""

    def __init__(self) -> None:
        self._waiting: deque[Reading] = deque()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._bytes = 0  # of the output, in the tokens that no longer wait
        self._characters = 0  # of the answer, likewise

    def add(self, readings: Sequence[Reading]) -> None:
        self._waiting.extend(readings)

    def take(self, part: AnswerPart, output: OutputText) -> list[Reading]:
        """Those that have text in the part's content, and have not been taken for an earlier part."""
        taken = []
        while part.content and self._waiting and self._characters < part.start + len(part.content):
            reading = self._waiting.popleft()
            piece = output.written(reading.token)
            in_answer = piece[max(output.bytes_before_answer - self._bytes, 0) :]
            self._bytes += len(piece)
            self._characters += len(self._decoder.decode(in_answer))
            begins_a_character = bool(self._decoder.getstate()[0])
            if in_answer and self._characters + begins_a_character > part.start:
                taken.append(reading)
        return taken
