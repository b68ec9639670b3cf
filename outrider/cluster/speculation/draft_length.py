"""The draft-length controller: how far to draft when neither the request nor a schedule says.

It maximises the round's expected tokens a second, and decides three times. `plan` picks the requests that draft. It
gives them floors, which tell the drafter when to stop. `trim` drops the proposed nodes that do not repay their cost.
"""

import itertools
import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.speculation.acceptance_estimates import PRIOR_ACCEPTANCE, AcceptanceEstimates
from outrider.cluster.speculation.costs import CostCurve
from outrider.cluster.speculation.verify_cost import PassShape, VerifyCost
from outrider.wire.trees import Trees

_MOST_COHORTS = 16
_EXACT_PRICES, _PRICE_SPACING = 16, 1.25  # each count of nodes is priced up to the one, and then at these ratios
_LEAST_SPEED_UP = 1.05  # a smaller predicted gain is within the error of the prediction

MaxLengths = Mapping[DecoderState, int]


class DraftBudget(NamedTuple):
    """How far the drafter may go for one request, in one round."""

    max_len: int
    floors: tuple[float, ...] = ()  # [i]: the least chance of acceptance that justifies another step after i + 1


Budgets = Mapping[DecoderState, DraftBudget]


def one_step(max_len: int) -> DraftBudget:
    """One pass of the draft model. Guesses that need no pass, such as n-grams, may still be `max_len` deep."""
    return DraftBudget(max_len, (math.inf,))


@dataclass(frozen=True)
class DraftPlan:
    budgets: Budgets = field(default_factory=dict)
    speed: float = 0.0  # the round's expected tokens a second, which converts a cost in seconds into tokens


class Prices(NamedTuple):
    """Points of a cost curve: verifying so many more nodes takes the time of so many tokens."""

    node_counts: Sequence[int]
    tokens: Sequence[float]


class _Cohort(NamedTuple):
    """Requests with about the same acceptance rate, which are planned as one so that a large batch takes no longer."""

    states: Sequence[DecoderState]
    rate: float
    max_len: int


class DraftLengthController:
    def __init__(self, verify_cost: VerifyCost, takes_every_step: bool = False) -> None:
        """A drafter that `takes_every_step` cannot stop when it is unsure, so it is given no more than usually pay."""
        self.verify_cost, self._takes_every_step = verify_cost, takes_every_step
        self.step_cost = CostCurve()  # of one draft step, by requests
        self.call_cost = CostCurve()  # the host's time around a draft on a GPU, by the size of the whole batch
        self.catch_up_cost = CostCurve()  # of the drafter reading committed tokens, by their number
        self.acceptance = AcceptanceEstimates()
        self._scratch_rows = 0  # that the latest proposal brought besides its guesses, as Lookahead's do

    def plan(self, max_lengths: MaxLengths, shape: PassShape, untried: Container[DecoderState] = ()) -> DraftPlan:
        """Decide who drafts, and when each should stop, in a round whose pass has this shape without their drafts.

        The `untried` requests are assumed to have at least the prior acceptance, however badly others have done.
        """
        if not max_lengths or not self.verify_cost(shape):  # before any measurement, try one token
            return DraftPlan({state: DraftBudget(1) for state, most in max_lengths.items() if most})
        rates = {state: self.acceptance.of(state) for state in max_lengths}
        if untried:
            rates |= {state: max(rate, PRIOR_ACCEPTANCE) for state, rate in rates.items() if state in untried}
        cohorts = _cohorts(rates, max_lengths)
        lengths, speed = self._best_lengths(cohorts, shape)

        # Those lengths suit an average round. The floors let a confident drafter go further, and stop an unsure one.
        if not self._takes_every_step:
            lengths = {index: min(cohorts[index].max_len, 2 * length + 1) for index, length in lengths.items()}
        drafting, depths = (
            sum(len(cohorts[index].states) for index in lengths),
            range(1, max(lengths.values(), default=0)),
        )
        prices = [speed * self._cost_of_step_after(depth, shape, drafting) for depth in depths]  # in tokens
        budgets: dict[DecoderState, DraftBudget] = {}
        for index, steps in lengths.items():
            states, rate, _ = cohorts[index]
            floors = (*(price / rate for price in prices[: steps - 1]), math.inf)
            budgets |= {state: DraftBudget(max_lengths[state], floors) for state in states}
        return DraftPlan(budgets, speed)

    def trim(self, proposals: Trees, is_adaptive: Sequence[bool], shape: PassShape, speed: float) -> Trees:
        """Leave out the nodes that do not repay their cost, now that the drafter's confidence in each is known.

        `shape` includes the trees that are not adaptive. Scratch nodes are never left out.
        """
        if not proposals.data or not any(is_adaptive):
            return proposals
        optional = np.array(is_adaptive)[proposals.shape.tree_of] & (proposals.shape.links >= 0)
        count, shape = int(optional.sum()), shape.plus(sum(itertools.compress(proposals.scratch, is_adaptive)))
        prices = np.interp(np.arange(count + 1), *self.prices(shape, count, speed))
        chosen = proposals.worth_verifying(optional, self.acceptance.hit_rates, prices)
        if (kept := int(chosen.sum())) < count and self.verify_cost.needs_trying(shape.plus(kept + 1)):
            chosen = proposals.worth_verifying(optional, self.acceptance.hit_rates, prices, explore=1)
        return proposals.select(chosen | ~optional)

    def prices(self, shape: PassShape, most_nodes: int, speed: float) -> Prices:
        counts = [*range(min(most_nodes, _EXACT_PRICES) + 1)]
        while counts[-1] < most_nodes:
            counts.append(min(most_nodes, round(counts[-1] * _PRICE_SPACING)))
        return Prices(counts, [speed * self.verify_cost(shape.plus(count)) for count in counts])

    def likely_to_draft(
        self, max_lengths: MaxLengths, shape: PassShape, untried: Collection[DecoderState]
    ) -> set[DecoderState]:
        """The requests that will probably draft in rounds of this shape, once the prefills are over."""
        if self.verify_cost.only_larger_measured(shape.rows):  # which would make any draft look useless
            return set(max_lengths)
        chosen = self.plan(max_lengths, shape, untried).budgets
        return {*chosen, *untried} if chosen else set()

    def worth_catching_up(
        self, lags: Mapping[DecoderState, int], max_lengths: MaxLengths, shape: PassShape
    ) -> set[DecoderState]:
        """The requests that have enough output left for drafting to repay reading the tokens that the drafter lacks."""
        plan = self.plan({state: max_lengths[state] for state in lags}, shape)
        if not plan.speed:  # nothing has been measured yet
            return set(plan.budgets)
        sure_speed = plan.speed / _LEAST_SPEED_UP  # the reading is wasted if the gain proves to be an error
        saved_per_token = (self.verify_cost(shape) - shape.rows / sure_speed) / max(1, len(plan.budgets))
        return {
            state
            for state in plan.budgets
            if saved_per_token * (state.request.max_tokens - state.output_len) > self.catch_up_cost(lags[state])
        }

    def seconds_saved(self, shape: PassShape, nodes: int, accepted: int) -> float:
        """By a tree of `nodes` nodes, in a pass that had this shape with it. A loss is negative."""
        without_tree = self.verify_cost(shape.plus(-nodes))
        return accepted * without_tree / (shape.rows - nodes) - max(self.verify_cost(shape) - without_tree, 0)

    def learn(
        self,
        states: Sequence[DecoderState | None],
        proposals: Trees,
        proposed: Collection[DecoderState],
        committed: Sequence[Sequence[int]],
    ) -> None:
        if proposed:
            self._scratch_rows = max(proposals.scratch)
        self.acceptance.learn(states, proposals, proposed, committed)

    def forget(self, state: DecoderState) -> None:
        self.acceptance.forget(state)

    def _best_lengths(self, cohorts: Sequence[_Cohort], shape: PassShape) -> tuple[dict[int, int], float]:
        """By cohort, the lengths of the chains that make the round fastest, and its speed. Zeros are left out."""
        # Each is a token for a whole cohort: the chance that it and all before it are accepted, its depth, the cohort.
        candidates = [
            (cohort.rate**depth, depth, index)
            for index, cohort in enumerate(cohorts)
            for depth in range(1, cohort.max_len + 1)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        most_tokens = shape.rows + sum([chance * len(cohorts[index].states) for chance, _, index in candidates])
        best_speed, best_count = _LEAST_SPEED_UP * shape.rows / self.verify_cost(shape), 0
        call_seconds = self.call_cost(shape.sequences)
        tokens, nodes, steps, drafting = float(shape.rows), 0, 0, 0
        for count, (chance, depth, index) in enumerate(candidates, 1):
            size = len(cohorts[index].states)
            tokens, nodes, steps = tokens + chance * size, nodes + size, max(steps, depth)
            if depth == 1:
                drafting += size
            verifying = self.verify_cost(shape.plus(nodes + drafting * self._scratch_rows))
            seconds = verifying + call_seconds + steps * self.step_cost(drafting)
            if tokens > best_speed * seconds:
                best_speed, best_count = tokens / seconds, count
            elif 2 * most_tokens < best_speed * seconds:  # no dip in the measured costs is deep enough to undo this
                break
        return {index: depth for _, depth, index in candidates[:best_count]}, best_speed

    def _cost_of_step_after(self, depth: int, shape: PassShape, drafting: int) -> float:
        """One request's share of the seconds that are added if all `drafting` requests go one deeper than `depth`."""
        before = shape.plus(drafting * depth)
        verifying = self.verify_cost(before.plus(drafting)) - self.verify_cost(before)
        return (self.step_cost(drafting) + max(verifying, 0)) / drafting


def _cohorts(rates: Mapping[DecoderState, float], max_lengths: MaxLengths) -> list[_Cohort]:
    ranked, size = sorted(rates, key=rates.__getitem__, reverse=True), -(-len(rates) // _MOST_COHORTS)
    parts = (ranked[start : start + size] for start in range(0, len(ranked), size))
    return [
        _Cohort(part, sum(map(rates.__getitem__, part)) / len(part), max(map(max_lengths.__getitem__, part)))
        for part in parts
    ]
