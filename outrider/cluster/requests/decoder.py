"""One sequence's decoder state, and the one path by which tokens become output."""

import copy
import enum
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from outrider.cluster.requests.outcome import NO_DETAILS, Outcome
from outrider.cluster.requests.output_text import OutputText, TextDelta
from outrider.cluster.requests.statistics import AcceptanceStats
from outrider.wire.worker_pb2 import Reading

if TYPE_CHECKING:
    from outrider.cluster.requests.sequence_group import SequenceGroup


class FinishReason(enum.Enum):
    END_OF_SEQUENCE = enum.auto()
    STOP = enum.auto()
    LENGTH = enum.auto()
    TIMED_OUT = enum.auto()
    CANCELLED = enum.auto()
    ERROR = enum.auto()


class DecoderState:
    def __init__(self, group: "SequenceGroup") -> None:
        self.group = group
        self.request = group.request
        self.id = next(group.ids)
        self.choice = 0
        self.tokens = list(self.request.prompt)  # the prompt, then the committed output
        self.texts: list[TextDelta] = []  # one for each output token
        self.logprobs: list[Reading] = []  # one for each output token, if they are asked for
        self.origins: list[str] = []  # the same
        self.text = OutputText(self.request, group.vocabulary)
        self.stats = AcceptanceStats()
        self.finish_reason: FinishReason | None = None
        self.parked = False  # set for a beam that has finished its step, and waits for the other beams to
        self.replay = False  # its next step recomputes accepted tokens, because the target's cache cannot be cut back
        self.last_output = 0.0  # when it last committed a token, on the monotonic clock
        self.crashes: list[int] = []  # the end position of each failed call, until a later call reaches it

    @property
    def output_len(self) -> int:
        return len(self.texts)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def size(self) -> int:
        """What it costs a worker to take this sequence on, in bytes of tokens and settings."""
        return 4 * len(self.tokens) + self.request.settings_bytes

    def outranks(self, other: "DecoderState") -> bool:
        """Whether it has a higher priority, whichever of the two arrived first."""
        return self.request.priority < other.request.priority

    def fork(self, choice: int = 0) -> "DecoderState":
        child = copy.copy(self)
        child.id, child.choice, child.parked = next(self.group.ids), choice, False
        child.tokens, child.texts, child.logprobs = list(self.tokens), list(self.texts), list(self.logprobs)
        child.origins = list(self.origins)
        child.text = copy.copy(self.text)
        child.stats = replace(self.stats, rounds_by_accepted=list(self.stats.rounds_by_accepted))
        return child

    def commit(self, outcome: Outcome) -> None:
        """Commit a verdict's tokens one at a time, as plain decoding would."""
        tokens, path, details, trees, _ = outcome
        committed, forced = self._commit_tokens(tokens), 0
        if details is not NO_DETAILS:
            self.logprobs += details.logprobs[:committed]
            forced = sum(details.forced[:committed])
        if committed:
            self.stats.record_pass(committed, forced)
        if trees.data:
            # Nodes past the end of the output do not count as drafted.
            drafted, depth = outcome.drafted(committed if self.finish_reason else None)
            self.stats.record_draft(drafted, depth, accepted := min(len(path), committed))
            self.group.metrics.speculation.record_draft(drafted, depth, accepted)
        if self.request.reports_origins:
            self.origins += outcome.origins()[:committed]

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = self.finish_reason or reason

    def _commit_tokens(self, tokens: Sequence[int]) -> int:
        """Returns how many of them became output."""
        request, text, texts = self.request, self.text, self.texts
        if tokens and not request.max_tokens:
            self.finish(FinishReason.LENGTH)
        before, end_tokens = len(texts), request.end_tokens
        for token in () if self.finish_reason else tokens:
            self.tokens.append(token)
            if token in end_tokens:
                texts.append(text.add(token, may_stop=False) if request.include_stop else TextDelta())
                self.finish(FinishReason.STOP if token in request.stop_token_ids else FinishReason.END_OF_SEQUENCE)
                break
            texts.append(text.verbatim.get(token) or text.add(token, may_stop=len(texts) >= request.min_tokens))
            if text.stop or len(texts) == request.max_tokens:
                self.finish(FinishReason.STOP if text.stop else FinishReason.LENGTH)
                break
        return len(texts) - before
