"""The results that the Python interfaces return."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal

from outrider.acceptance import COUNTS, acceptance_ratios
from outrider.wire import inference_pb2 as wire
from outrider.wire.fields import all_fields

FinishReason = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[int, FinishReason] = {
    wire.FINISH_REASON_LENGTH: "length",
    wire.FINISH_REASON_TIMED_OUT: "length",
    wire.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


@dataclass(frozen=True)
class SpeculationStats:
    rounds: int
    drafted: int
    accepted: int
    accepted_per_position: list[int]
    replays: int
    acceptance_rate: float | None
    mean_accepted_length: float | None
    passes: int = 0
    tokens: int = 0
    forced: int = 0
    tokens_per_pass: float | None = None
    unforced_tokens_per_pass: float | None = None

    @staticmethod
    def total(parts: Sequence["SpeculationStats"]) -> "SpeculationStats":
        counts = {name: sum(getattr(part, name) for part in parts) for name in COUNTS}
        by_position = zip_longest(*(part.accepted_per_position for part in parts), fillvalue=0)
        return SpeculationStats(
            accepted_per_position=[sum(position) for position in by_position],
            replays=sum(part.replays for part in parts),
            **counts,
            **acceptance_ratios(**counts),
        )


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    queue: float
    prefill: float
    decode: float


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    token: bytes
    logprob: float | None  # None for the first token of a prompt
    top: list["TokenLogprob"]

    @property
    def text(self) -> str:
        return self.token.decode(errors="replace")

    @staticmethod
    def of(entry: wire.TokenLogprob) -> "TokenLogprob":
        logprob = entry.logprob if entry.HasField("logprob") else None
        return TokenLogprob(entry.token_id, entry.token, logprob, [*map(TokenLogprob.of, entry.top)])


@dataclass(frozen=True)
class TokenOrigin:
    origin: Literal["drafted", "corrected", "forced", "target"]
    text: str
    reasoning: str


@dataclass(frozen=True)
class ToolCall:
    """In a stream, only a call's first piece has its `id` and `name`."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What is new in one choice. The fields from `finish_reason` on are set in that choice's last chunk only."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    token_origins: list[TokenOrigin] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token or string, or "timeout"
    cumulative_logprob: float | None = None
    usage: Usage | None = None
    speculation: SpeculationStats | None = None
    timings: Timings | None = None
    system_fingerprint: str | None = None
    warnings: list[str] = field(default_factory=list)  # the parts of the request that were not honoured

    @staticmethod
    def of(*responses: wire.GenerateResponse) -> "Chunk":
        """Joins consecutive responses of one choice."""
        pieces = defaultdict(list)
        for response in responses:
            for piece in response.tool_calls:
                pieces[piece.index].append(piece)
        chunk = Chunk(
            index=responses[0].index,
            text="".join(response.text for response in responses),
            token_ids=[token for response in responses for token in response.token_ids],
            reasoning="".join(response.reasoning for response in responses),
            tool_calls=[
                ToolCall(index, deltas[0].id, deltas[0].name, "".join(delta.arguments for delta in deltas))
                for index, deltas in pieces.items()
            ],
            logprobs=[TokenLogprob.of(entry) for response in responses for entry in response.logprobs],
            prompt_logprobs=[*map(TokenLogprob.of, responses[0].prompt_logprobs)],
            token_origins=[
                TokenOrigin(**all_fields(each)) for response in responses for each in response.token_origins
            ],
        )
        if not responses[-1].HasField("summary"):
            return chunk
        summary = responses[-1].summary
        stop_reason: int | str | None = None
        if stop_field := summary.WhichOneof("stop_reason"):
            stop_reason = getattr(summary, stop_field)
        elif summary.finish_reason == wire.FINISH_REASON_TIMED_OUT:
            stop_reason = "timeout"
        return replace(
            chunk,
            finish_reason=_FINISH_REASONS.get(summary.finish_reason, "stop"),
            stop_reason=stop_reason,
            cumulative_logprob=summary.cumulative_logprob if summary.HasField("cumulative_logprob") else None,
            usage=Usage(**all_fields(summary.usage)),
            speculation=SpeculationStats(**all_fields(summary.speculation)),
            timings=Timings(**all_fields(summary.timings)),
            system_fingerprint=summary.system_fingerprint,
            warnings=list(summary.warnings),
        )


@dataclass(frozen=True, kw_only=True)
class Completion(Chunk):
    """A whole response.

    Its text, tokens and similar fields are the first choice's; its statistics cover all choices.
    """

    choices: list[Chunk]
    finish_reason: FinishReason
    usage: Usage
    speculation: SpeculationStats
    timings: Timings

    @staticmethod
    def collect(stream: Iterable[wire.GenerateResponse]) -> "Completion":
        by_choice = defaultdict(list)
        for response in stream:
            by_choice[response.index].append(response)
        choices = [Chunk.of(*by_choice[index]) for index in sorted(by_choice)]
        return Completion(**vars(choices[0]) | vars(Totals.of(choices, len(choices))), choices=choices)


@dataclass(frozen=True)
class Totals:
    usage: Usage
    speculation: SpeculationStats
    timings: Timings

    @staticmethod
    def of(last_chunks: Sequence[Chunk], n: int) -> "Totals":
        """Sums the choices' statistics. Each group of `n` choices shares a prompt, which is counted once."""
        usages = [chunk.usage for chunk in last_chunks if chunk.usage]
        prompts = [chunk.usage for chunk in last_chunks if chunk.usage and chunk.index % n == 0]
        usage = Usage(
            prompt_tokens=sum(u.prompt_tokens for u in prompts),
            completion_tokens=sum(u.completion_tokens for u in usages),
            cached_tokens=sum(u.cached_tokens for u in prompts),
            reasoning_tokens=sum(u.reasoning_tokens for u in usages),
            accepted_prediction_tokens=sum(u.accepted_prediction_tokens for u in usages),
            rejected_prediction_tokens=sum(u.rejected_prediction_tokens for u in usages),
        )
        speculation = SpeculationStats.total([chunk.speculation for chunk in last_chunks if chunk.speculation])
        slowest = max((c.timings for c in last_chunks if c.timings), key=lambda t: t.queue + t.prefill + t.decode)
        return Totals(usage, speculation, slowest)
