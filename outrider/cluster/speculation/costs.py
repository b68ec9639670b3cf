"""How long a call to a worker takes, learned from the calls that are made anyway."""

import bisect
import math
from dataclasses import dataclass

GROWTH_EXPONENT = 0.25
"""Above the largest measured size, cost is guessed to grow as this power of the size."""

_EXACT_UP_TO = 12  # each size up to here has a bucket of its own, because kernels have steps at small sizes
_BUCKETS_PER_DOUBLING = 3
_FORGET_AFTER = 256  # calls without a measurement, after which a bucket is guessed again, and so tried again
_MOST_SURPRISE = 1.5  # a call that is slower than predicted by more than this has probably stalled
_LEVEL_SHARE = 0.25  # of a prediction's error, which is put down to load and so applies to every size
_AVERAGED_SAMPLES = 8


def _bucket_for(size: int) -> int:
    if size <= _EXACT_UP_TO:
        return size
    doublings = round(math.log2(size / _EXACT_UP_TO) * _BUCKETS_PER_DOUBLING) / _BUCKETS_PER_DOUBLING
    return round(_EXACT_UP_TO * math.pow(2, doublings))


@dataclass
class _Bucket:
    cost: float  # in seconds, at a level of 1
    samples: int = 0
    last_call: int = 0


class CostCurve:
    """Seconds as a function of a call's size.

    Each measured size has a cost that changes slowly. All are multiplied by one level, which follows the machine's
    load and the context length quickly. Guesses for other sizes err on the cheap side, so that they get measured.
    """

    def __init__(self) -> None:
        self._buckets: dict[int, _Bucket] = {}
        self._sizes: list[int] = []  # the keys of the buckets, ascending
        self._level = 1.0
        self._calls = 0

    def __call__(self, size: int, growth: float = GROWTH_EXPONENT) -> float:
        """0 until something has been measured."""
        if not self._sizes or not size:
            return 0.0
        index = bisect.bisect_left(self._sizes, size)
        low, high = self._sizes[max(index - 1, 0)], self._sizes[min(index, len(self._sizes) - 1)]
        low_cost, high_cost = self._buckets[low].cost, self._buckets[high].cost
        if size <= low:
            return self._level * low_cost * size / low
        if size >= high:
            return self._level * high_cost * math.pow(size / high, growth)
        return self._level * low_cost * math.pow(high_cost / low_cost, (size - low) / (high - low))

    def has_measured(self, size: int) -> bool:
        return _bucket_for(size) in self._buckets

    def observe(self, size: int, seconds: float) -> None:
        self._calls += 1
        bucket_size, expected = _bucket_for(size), self(size)
        if bucket_size in self._buckets:
            bucket = self._buckets[bucket_size]
            surprise = min(seconds / expected, _MOST_SURPRISE)  # a call is never fast by accident, so no lower bound
            self._level *= math.pow(surprise, _LEVEL_SHARE)
            bucket.cost *= math.pow(surprise, (1 - _LEVEL_SHARE) / min(bucket.samples + 1, _AVERAGED_SAMPLES))
        else:
            to_bucket_size = self(bucket_size) / expected if expected else 1
            bucket = self._buckets[bucket_size] = _Bucket(seconds / self._level * to_bucket_size)
        bucket.samples += 1
        bucket.last_call = self._calls
        self._buckets = {at: each for at, each in self._buckets.items() if self._calls - each.last_call < _FORGET_AFTER}
        self._sizes = sorted(self._buckets)
