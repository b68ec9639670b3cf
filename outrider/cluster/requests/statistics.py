"""Acceptance statistics, of a sequence or of the whole server."""

from dataclasses import dataclass, field

from outrider.wire.inference_pb2 import SpeculationStats


@dataclass
class AcceptanceStats:
    """A token that the target supplied is never an accepted one, and drafts past a stop do not count."""

    rounds: int = 0  # verifications that had a draft
    drafted: int = 0
    accepted_per_position: list[int] = field(default_factory=list)  # [i]: rounds that accepted more than i
    replays: int = 0  # steps that recomputed accepted tokens, none of which is counted again
    passes: int = 0  # of the target, with a draft or without; the chunks of a prompt before its last do not count
    tokens: int = 0
    forced: int = 0

    def record_pass(self, tokens: int, forced: int) -> None:
        self.passes += 1
        self.tokens += tokens
        self.forced += forced

    def record(self, drafted: int, depth: int, accepted: int) -> None:
        if drafted:
            self.rounds += 1
            self.drafted += drafted
            self.accepted_per_position += [0] * (depth - len(self.accepted_per_position))
            for position in range(accepted):
                self.accepted_per_position[position] += 1

    @property
    def accepted(self) -> int:
        return sum(self.accepted_per_position)

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def mean_accepted_length(self) -> float | None:
        return 1 + self.accepted / self.rounds if self.rounds else None

    @property
    def tokens_per_pass(self) -> float | None:
        return self.tokens / self.passes if self.passes else None

    @property
    def unforced_tokens_per_pass(self) -> float | None:
        return (self.tokens - self.forced) / self.passes if self.passes else None

    def message(self) -> SpeculationStats:
        return SpeculationStats(**{name: getattr(self, name) for name in SpeculationStats.DESCRIPTOR.fields_by_name})
