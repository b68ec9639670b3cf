"""A request as the coordinator takes it: tokenised, checked, and with every default filled in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from outrider.wire.worker_pb2 import SequenceSettings


@dataclass(frozen=True)
class BeamSettings:
    widths: tuple[int, ...]  # by step; the last repeats
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    settings: SequenceSettings  # what the workers need to know
    id: str = ""  # for the logs
    n: int = 1
    beams: BeamSettings | None = None
    eos_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    include_stop: bool = False  # the stop string stays in the text
    skip_special_tokens: bool = True
    split_reasoning: bool = False  # if not, reasoning stays in the text, with its markers
    prompt_logprobs: int | None = None
    timeout: float | None = None
    priority: int = 0  # a lower number is served sooner
    cache_salt: str = ""  # only requests with the same salt share cached pages
    max_draft_len: int | None = None  # caps the draft length
    draft_len: int | None = None  # fixes the draft length
    draft_width: int | None = None

    @cached_property
    def settings_bytes(self) -> int:
        """What reading the settings costs a worker. A grammar counts for a sixteenth: it is already loaded."""
        return self.settings.ByteSize() - 15 * len(self.settings.grammar.compressed) // 16

    @cached_property
    def longest(self) -> int:
        """The most tokens that a sequence can reach."""
        return len(self.prompt) + self.max_tokens

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self.eos_token_ids | self.stop_token_ids

    # These copy fields of `settings` that each round reads, because a protobuf message is slow to read.

    @cached_property
    def has_external_draft(self) -> bool:
        return bool(self.settings.external_draft.tokens)

    @cached_property
    def min_tokens(self) -> int:
        return self.settings.sampling.min_tokens

    @cached_property
    def reports_origins(self) -> bool:
        return self.settings.report_forced

    @property
    def sequences(self) -> int:
        """The most sequences that it has at once."""
        return max(self.beams.widths) if self.beams else self.n
