"""What a call costs, learned from the calls that are made anyway."""

import bisect
import math
from dataclasses import dataclass

_EXACT_UP_TO = 12  # kernels have steps at small sizes
_KNOTS_PER_DOUBLING = 3
_MEMORY = 256  # calls after which an unvisited size is forgotten, and so tried again


def _knot_for(size: int) -> int:
    if size <= _EXACT_UP_TO:
        return size
    doublings = round(math.log2(size / _EXACT_UP_TO) * _KNOTS_PER_DOUBLING) / _KNOTS_PER_DOUBLING
    return round(_EXACT_UP_TO * math.pow(2, doublings))


@dataclass
class _Knot:
    cost: float
    samples: int = 0
    last_seen: int = 0


class CostCurve:
    """Seconds as a function of size: a slowly changing shape, times a level that follows load and context
    length quickly. Guesses for unmeasured sizes err on the cheap side, so that they get measured."""

    def __init__(self) -> None:
        self._knots: dict[int, _Knot] = {}
        self._sizes: list[int] = []
        self._level = 1.0
        self._calls = 0

    def __call__(self, size: int) -> float:
        if not self._sizes or not size:
            return 0.0
        index = bisect.bisect_left(self._sizes, size)
        low, high = self._sizes[max(index - 1, 0)], self._sizes[min(index, len(self._sizes) - 1)]
        low_cost, high_cost = self._knots[low].cost, self._knots[high].cost
        if size <= low:
            return self._level * low_cost * size / low
        if size >= high:
            return self._level * high_cost * math.pow(size / high, 0.25)
        return self._level * low_cost * math.pow(high_cost / low_cost, (size - low) / (high - low))

    def observe(self, size: int, seconds: float) -> None:
        self._calls += 1
        at, expected = _knot_for(size), self(size)
        if at not in self._knots:
            knot = self._knots[at] = _Knot(seconds / self._level * (self(at) / expected if expected else 1))
        else:
            knot = self._knots[at]
            # A stall is not a cost, but nothing is ever fast by accident.
            surprise = min(seconds / expected, 1.5)
            self._level *= math.pow(surprise, 0.25)
            knot.cost *= math.pow(surprise, 0.75 / min(knot.samples + 1, 8))
        knot.samples += 1
        knot.last_seen = self._calls
        self._knots = {size: k for size, k in self._knots.items() if self._calls - k.last_seen < _MEMORY}
        self._sizes = sorted(self._knots)
