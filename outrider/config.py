"""What an engine is started with."""

from dataclasses import dataclass
from typing import Literal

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
        if steps[0][0] < 1 or min(length for _, length in steps) < 0 or len(dict(steps)) < len(steps):
            raise ValueError(f"{text!r} needs distinct batch sizes of 1 or more, and lengths of 0 or more")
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

    @property
    def schedule(self) -> Schedule | None:
        return Schedule.parse(self.draft_len_schedule) if self.draft_len_schedule else None

    @property
    def longest_draft(self) -> int:
        if self.max_draft_len is not None:
            return self.max_draft_len
        return max([8, *(length for _, length in self.schedule.steps)]) if self.schedule else 8
