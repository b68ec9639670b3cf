"""What the Python clients return."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from outrider.wire import inference_pb2 as wire
from outrider.wire.fields import all_fields

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class SpeculationStats:
    rounds: int
    drafted: int
    accepted: int
    accepted_per_position: list[int]
    replays: int
    acceptance_rate: float | None
    mean_accepted_length: float | None


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    queue: float
    prefill: float
    decode: float


@dataclass(frozen=True)
class Chunk:
    """What is new in a stream. The fields from `finish_reason` on are set in the last chunk only."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: int | None = None
    usage: Usage | None = None
    speculation: SpeculationStats | None = None
    timings: Timings | None = None
    system_fingerprint: str | None = None

    @staticmethod
    def of(response: wire.GenerateResponse) -> "Chunk":
        if response.HasField("summary"):
            return Chunk(**vars(Completion.of([response])))
        return Chunk(response.text, list(response.token_ids))


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: int | None
    usage: Usage
    speculation: SpeculationStats
    timings: Timings
    system_fingerprint: str

    @staticmethod
    def of(stream: Iterable[wire.GenerateResponse]) -> "Completion":
        responses = list(stream)
        summary = responses[-1].summary
        return Completion(
            text="".join(response.text for response in responses),
            token_ids=[token for response in responses for token in response.token_ids],
            finish_reason="length" if summary.finish_reason == wire.FINISH_REASON_LENGTH else "stop",
            stop_reason=summary.stop_token_id if summary.HasField("stop_token_id") else None,
            usage=Usage(**all_fields(summary.usage)),
            speculation=SpeculationStats(**all_fields(summary.speculation)),
            timings=Timings(**all_fields(summary.timings)),
            system_fingerprint=summary.system_fingerprint,
        )
