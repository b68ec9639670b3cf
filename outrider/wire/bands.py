"""The bands of confidence into which drafters sort their guesses.

A drafter's confidence is not calibrated, so it sends only a band's number with each node. The coordinator learns how
often each band's guesses are accepted. A `Scale` is the run of bands for one kind of guess.
"""

import bisect
from collections.abc import Mapping


class Scale:
    """Its bands are numbered on from those of `after`. `priors` maps the least value of each band to the hit rate
    that is assumed until one has been measured."""

    def __init__(self, after: "Scale | None", priors: Mapping[float, float]) -> None:
        earlier = after.priors if after else []
        self.priors: list[float] = [*earlier, *priors.values()]  # of all the bands so far
        self.first = len(earlier)
        self.edges = list(priors)[1:]

    def __call__(self, value: float = 0) -> int:
        """The number of the band that holds `value`."""
        return self.first + bisect.bisect_right(self.edges, value)


FAVOURITE = Scale(None, {tenths / 10: 0.24 + 0.08 * tenths for tenths in range(10)})
"""The token that a model draws, by its confidence."""
RUNNER_UP = Scale(FAVOURITE, {0: 0.03, 0.05: 0.08, 0.1: 0.14, 0.2: 0.22, 0.3: 0.3})
"""Another of a model's best tokens, by its confidence."""
FORCED = Scale(RUNNER_UP, {0: 0.9})
"""Text that a constraint forces."""
REPEAT = Scale(FORCED, {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.75, 10: 0.9})
"""What followed the same tokens earlier, by the length of the match."""
EXTERNAL = Scale(REPEAT, {-1: 0.05, 0: 0.3, 1: 0.55, 2: 0.75, 4: 0.9, 8: 0.95})
"""The caller's guess, by how many tokens it has just had right; -1 if it has had none for a while."""
POOLED = Scale(EXTERNAL, {0: 0.3, 1: 0.15})
"""Lookahead's n-grams, by how many newer ones start with the same token."""

PRIORS = tuple(POOLED.priors)
