"""Acceptance statistics, of a sequence or of the whole server."""

from dataclasses import dataclass, field

from outrider.acceptance import COUNTS, acceptance_ratios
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

    def message(self) -> SpeculationStats:
        counts = {name: getattr(self, name) for name in COUNTS}
        return SpeculationStats(
            accepted_per_position=self.accepted_per_position,
            replays=self.replays,
            **counts,
            **acceptance_ratios(**counts),
        )
