"""One sequence's decoder state, and the one path by which tokens become output."""

import copy
import enum
from dataclasses import replace
from typing import TYPE_CHECKING

from outrider.cluster.requests.output_text import OutputText, TextDelta
from outrider.cluster.requests.statistics import AcceptanceStats
from outrider.cluster.trees import depths, without_scratch
from outrider.wire.worker_pb2 import Reading, Tree, Verdict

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
        child.stats = replace(self.stats, accepted_per_position=list(self.stats.accepted_per_position))
        return child

    def commit(self, tree: Tree, verdict: Verdict) -> None:
        """Commit a verdict's tokens one at a time, as plain decoding would."""
        if verdict.tokens and not self.request.max_tokens:
            self.finish(FinishReason.LENGTH)
        committed = 0
        while committed < len(verdict.tokens) and not self.finished:
            if committed < len(verdict.logprobs):
                self.logprobs.append(verdict.logprobs[committed])
            self._commit_token(verdict.tokens[committed])
            committed += 1
        if committed:
            self.stats.record_pass(committed, sum(verdict.forced[:committed]))
        node_depths = depths(without_scratch(tree))[1:]
        if self.finished:  # nodes past the end of the output do not count as drafted
            node_depths = [depth for depth in node_depths if depth <= committed]
        accepted = min(len(verdict.path), committed)
        for stats in (self.stats, self.group.metrics.speculation):
            stats.record_draft(drafted=len(node_depths), depth=max(node_depths, default=0), accepted=accepted)
        if self.request.settings.report_forced:
            self.origins += _origins(tree, verdict)[:committed]

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = self.finish_reason or reason

    def _commit_token(self, token: int) -> None:
        request = self.request
        self.tokens.append(token)
        if token in request.stop_token_ids or token in request.eos_token_ids:
            self.texts.append(self.text.add(token, may_stop=False) if request.include_stop else TextDelta())
            self.finish(FinishReason.STOP if token in request.stop_token_ids else FinishReason.END_OF_SEQUENCE)
            return
        self.texts.append(self.text.add(token, may_stop=self.output_len >= request.settings.sampling.min_tokens))
        if self.text.stop:
            self.finish(FinishReason.STOP)
        elif self.output_len == request.max_tokens:
            self.finish(FinishReason.LENGTH)


def _origins(tree: Tree, verdict: Verdict) -> list[str]:
    """Where each of a verdict's tokens came from, in the words of the wire's `TokenOrigin`."""
    stopped_at = verdict.path[-1] if verdict.path else 0
    origins = ["drafted"] * len(verdict.path)
    origins.append("corrected" if stopped_at in without_scratch(tree).parents else "target")
    forced = {index for index, is_forced in enumerate(verdict.forced) if is_forced}
    return ["forced" if index in forced else origin for index, origin in enumerate(origins)]
