"""What an engine is started with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from outrider.errors import StartupError
from outrider.pages import Window

LONGEST_DRAFT = 64

Quantization = Literal["none", "int8"]


@dataclass(frozen=True)
class Schedule:
    """(inclusive batch size, draft length) pairs, ascending. Past the last one the length is 0."""

    steps: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        try:
            steps = sorted((int(size), int(length)) for size, length in (step.split(":") for step in text.split(",")))
        except ValueError:
            raise ValueError(f"{text!r} is not a list of BATCH:LENGTH, such as 4:4,8:2,32:1") from None
        if (
            steps[0][0] < 1
            or not all(0 <= length <= LONGEST_DRAFT for _, length in steps)
            or len(dict(steps)) < len(steps)
        ):
            raise ValueError(f"{text!r} needs distinct batch sizes of 1 or more, and lengths from 0 to {LONGEST_DRAFT}")
        return cls(tuple(steps))

    def __call__(self, batch_size: int) -> int:
        return next((length for size, length in self.steps if batch_size <= size), 0)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Each field is the command-line flag of the same name."""

    model: str
    revision: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    quantization: Quantization = "none"
    draft: str | None = None
    draft_quantization: Quantization | None = None
    max_draft_len: int | None = None
    draft_len_schedule: str | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    max_num_seqs: int = 64
    max_waiting: int = 1024
    prefill_chunk: int | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = None
    reasoning_config: str | Mapping[str, Any] | None = None
    attention_window: int | None = None
    attention_sinks: int = 4
    request_timeout: float | None = None

    def __post_init__(self) -> None:
        for name in ("quantization", "draft_quantization"):
            if getattr(self, name) not in (None, *get_args(Quantization)):
                raise StartupError(f"{name} must be 'none' or 'int8', not {getattr(self, name)!r}")
        if self.max_num_seqs < 1:
            raise StartupError("max_num_seqs must be 1 or more")
        if self.window and self.window.recent <= self.longest_draft:
            least = self.attention_sinks + self.longest_draft + 1
            raise StartupError(
                f"--attention-window must be at least {least}: more than the sinks and the longest draft"
            )

    @property
    def window(self) -> Window | None:
        return Window(self.attention_window, self.attention_sinks) if self.attention_window else None

    @property
    def schedule(self) -> Schedule | None:
        return Schedule.parse(self.draft_len_schedule) if self.draft_len_schedule else None

    @property
    def longest_draft(self) -> int:
        if self.max_draft_len is not None:
            return self.max_draft_len
        return max([8, *(length for _, length in self.schedule.steps)]) if self.schedule else 8
