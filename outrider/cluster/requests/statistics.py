"""Acceptance statistics, of a sequence or of the whole server."""

import itertools
from dataclasses import dataclass, field

from outrider.acceptance import COUNTS, acceptance_ratios
from outrider.wire.inference_pb2 import SpeculationStats


@dataclass(slots=True)
class AcceptanceStats:
    """The token that the target adds in each round never counts as accepted, nor do drafts past a stop count."""

    rounds: int = 0  # passes of the target that verified a draft
    drafted: int = 0
    # [i]: rounds that accepted exactly i + 1 tokens. It is as long as the deepest draft.
    rounds_by_accepted: list[int] = field(default_factory=list)
    replays: int = 0  # passes that recomputed accepted tokens; those tokens are not counted again
    passes: int = 0  # of the target, with a draft or without; the chunks of a prompt before its last do not count
    tokens: int = 0  # committed
    forced: int = 0  # committed tokens that a constraint left no choice about

    def record_pass(self, tokens: int, forced: int) -> None:
        self.passes += 1
        self.tokens += tokens
        self.forced += forced

    def record_draft(self, drafted: int, depth: int, accepted: int) -> None:
        if drafted:
            self.rounds += 1
            self.drafted += drafted
            counts = self.rounds_by_accepted
            if depth > len(counts):
                counts += [0] * (depth - len(counts))
            if accepted:
                counts[accepted - 1] += 1

    @property
    def accepted_per_position(self) -> list[int]:
        """[i]: rounds that accepted over i tokens."""
        return list(itertools.accumulate(reversed(self.rounds_by_accepted)))[::-1]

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
