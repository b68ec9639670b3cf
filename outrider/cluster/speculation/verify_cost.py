"""How long the target takes for a pass: by its rows and, in a mixture of experts, by the experts that they use."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from outrider.cluster.speculation.costs import GROWTH_EXPONENT, CostCurve
from outrider.wire.worker_pb2 import ExpertCounts

_PASS_VARIANCE = 0.03  # of log n (see `ExpertUse`) between passes of the same shape
_DRIFT_VARIANCE = 1e-4  # of an exponent's change from one pass to the next, as the text changes
_SATURATED = 0.98  # a pass that reads this share of the experts says nothing about how its rows overlap


class PassShape(NamedTuple):
    sequences: int
    rows: int

    def plus(self, rows: int) -> "PassShape":
        """With so many more rows in the same sequences."""
        return PassShape(self.sequences, self.rows + rows)


@dataclass
class _Exponent:
    value: float
    variance: float = 0.1


class ExpertUse:
    """Predicts the share of a model's experts that a pass reads.

    If each row chose a share p of them at random, n rows would leave (1 - p)^n unread. Real rows overlap more than
    that, and the rows of one sequence most of all. So a pass counts as fewer independent rows than it has:

        n = sequences ^ across * (rows / sequences) ^ within

    Both exponents are learned. At 0 a further row adds no expert, and at 1 it adds as many as a random row would.
    """

    def __init__(self, share_per_row: float) -> None:
        self._log_unread_per_row = math.log1p(-share_per_row)
        self._across, self._within = _Exponent(0.85), _Exponent(0.7)  # about what Granite 3.1 1B has

    def share_read(self, shape: PassShape) -> float:
        sequences, rows = shape
        independent_rows = math.pow(sequences, self._across.value) * math.pow(rows / sequences, self._within.value)
        return -math.expm1(independent_rows * self._log_unread_per_row)

    def observe(self, shape: PassShape, share_read: float) -> None:
        """log n is linear in the exponents, so a Kalman filter fits them. The first few passes count for most."""
        if share_read >= _SATURATED:
            return
        terms = [(self._across, math.log(shape.sequences)), (self._within, math.log(shape.rows / shape.sequences))]
        independent_rows = math.log1p(-share_read) / self._log_unread_per_row
        error = math.log(independent_rows) - sum(exponent.value * factor for exponent, factor in terms)
        error_variance = _PASS_VARIANCE + sum(exponent.variance * factor**2 for exponent, factor in terms)
        for exponent, factor in terms:
            if factor:
                gain = exponent.variance * factor / error_variance
                exponent.value = min(max(exponent.value + gain * error, 0), 1)
                exponent.variance = exponent.variance * (1 - gain * factor) + _DRIFT_VARIANCE


class VerifyCost:
    """For a dense model, which reads all its weights in every pass, the time depends only on the rows."""

    def __init__(self) -> None:
        self._by_rows = CostCurve()

    def __call__(self, shape: PassShape) -> float:
        """In seconds, or 0 until something has been measured."""
        return self._by_rows(shape.rows)

    def observe(self, shape: PassShape, seconds: float, experts_read: int = 0) -> None:
        self._by_rows.observe(shape.rows, seconds)

    def only_larger_measured(self, rows: int) -> bool:
        """Whether passes of up to twice so many rows are guessed in proportion to their rows, from a larger one."""
        return math.isclose(self._by_rows(2 * rows), 2 * self._by_rows(rows))

    def needs_trying(self, shape: PassShape) -> bool:
        """Whether the cost is a guess that may be too high, and so would never be corrected if it were believed."""
        return False


class ExpertsVerifyCost(VerifyCost):
    """For a mixture of experts, the time is the share of the weights that a pass reads, times a cost by its rows.

    That second factor is flat while memory bandwidth is the limit. Whatever else matters, such as computation and the
    overhead of a call, is learned in it.
    """

    def __init__(self, experts: ExpertCounts) -> None:
        super().__init__()
        self._total, self._weight_share = experts.total, experts.weight_share
        self._use = ExpertUse(experts.per_row / experts.total)

    def __call__(self, shape: PassShape) -> float:
        if not shape.rows:
            return 0.0
        share = self._use.share_read(shape)
        # While experts are left to add, they account for the growth. Once all are read, guess as for a dense model.
        return self._weights_read(share) * self._by_rows(shape.rows, growth=share * GROWTH_EXPONENT)

    def observe(self, shape: PassShape, seconds: float, experts_read: int = 0) -> None:
        if experts_read:
            share = min(experts_read / self._total, 1)
            self._use.observe(shape, share)
        else:  # the pass did not count them
            share = self._use.share_read(shape)
        self._by_rows.observe(shape.rows, seconds / self._weights_read(share))

    def needs_trying(self, shape: PassShape) -> bool:
        """Experts cost less than is guessed where something else is the limit, such as launching a GPU's kernels."""
        return not self._by_rows.has_measured(shape.rows)

    def _weights_read(self, share_of_experts: float) -> float:
        return 1 - self._weight_share + self._weight_share * share_of_experts


def verify_cost_for(experts: ExpertCounts) -> VerifyCost:
    """A model in which every row uses every expert is dense, as is one that has none."""
    return ExpertsVerifyCost(experts) if 0 < experts.per_row < experts.total else VerifyCost()
