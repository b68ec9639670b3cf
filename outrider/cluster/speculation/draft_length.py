"""The draft-length controller: how far to draft when neither the request nor a schedule says.

It maximises the round's expected tokens a second, and decides three times. `plan` picks the requests that draft. It
gives them floors, which tell the drafter when to stop. `trim` drops the proposed nodes that do not repay their cost.
"""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.speculation.acceptance_estimates import PRIOR_ACCEPTANCE, AcceptanceEstimates
from outrider.cluster.speculation.costs import CostCurve
from outrider.cluster.speculation.verify_cost import PassShape, VerifyCost
from outrider.cluster.trees import subtree
from outrider.wire.worker_pb2 import Proposal, Tree

_LEAST_SPEED_UP = 1.05  # a smaller predicted gain is within the error of the prediction

MaxLengths = Mapping[DecoderState, int]


@dataclass(frozen=True)
class DraftBudget:
    """How far the drafter may go for one request, in one round."""

    max_len: int
    floors: Sequence[float] = ()  # [i]: the least chance of acceptance that justifies another step after i + 1


Budgets = Mapping[DecoderState, DraftBudget]


def one_step(max_len: int) -> DraftBudget:
    """One pass of the draft model. Guesses that need no pass, such as n-grams, may still be `max_len` deep."""
    return DraftBudget(max_len, [math.inf])


@dataclass(frozen=True)
class DraftPlan:
    budgets: Budgets = field(default_factory=dict)
    speed: float = 0.0  # the round's expected tokens a second, which converts a cost in seconds into tokens


class _Candidate(NamedTuple):
    """A token that could be verified."""

    chance: float  # that it and all its ancestors are accepted
    place: int  # its depth in a planned chain, or its number in a proposed tree
    state: DecoderState


class DraftLengthController:
    def __init__(self, verify_cost: VerifyCost) -> None:
        self.verify_cost = verify_cost
        self.step_cost = CostCurve()  # of one draft step, by requests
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
        rates |= {state: max(rate, PRIOR_ACCEPTANCE) for state, rate in rates.items() if state in untried}
        lengths, speed = self._best_lengths(max_lengths, rates, shape)

        # Those lengths suit an average round. The floors let a confident drafter go further, and stop an unsure one.
        most_steps = {state: min(max_lengths[state], 2 * length + 1) for state, length in lengths.items()}
        depths = range(1, max(most_steps.values(), default=0))
        prices = [speed * self._cost_of_step_after(depth, shape, len(lengths)) for depth in depths]  # in tokens
        budgets = {}
        for state, steps in most_steps.items():
            floors = [price / rates[state] for price in prices[: steps - 1]]
            budgets[state] = DraftBudget(max_lengths[state], [*floors, math.inf])
        return DraftPlan(budgets, speed)

    def trim(
        self, proposals: Mapping[DecoderState, Proposal], shape: PassShape, speed: float
    ) -> dict[DecoderState, Tree]:
        """Leave out the nodes that do not repay their cost, now that the drafter's confidence in each is known."""
        candidates = []
        for state, proposal in proposals.items():
            chances = [1.0]
            for node, (parent, band) in enumerate(zip(proposal.tree.parents, proposal.bands, strict=False), 1):
                chances.append(chances[parent] * self.acceptance.hit_rates[band])
                candidates.append(_Candidate(chances[node], node, state))
        candidates.sort(key=lambda candidate: -candidate.chance)  # stable, so a parent stays ahead of its children

        shape = shape.plus(sum(proposal.tree.scratch for proposal in proposals.values()))
        best_profit, best_count, tokens = -speed * self.verify_cost(shape), 0, 0.0
        for count, candidate in enumerate(candidates, 1):
            tokens += candidate.chance
            profit = tokens - speed * self.verify_cost(shape.plus(count))
            if profit > best_profit:
                best_profit, best_count = profit, count
        if best_count < len(candidates) and self.verify_cost.needs_trying(shape.plus(best_count + 1)):
            best_count += 1

        kept = {state: _scratch_nodes(proposal) for state, proposal in proposals.items()}
        for candidate in candidates[:best_count]:
            kept[candidate.state].append(candidate.place)
        return {state: subtree(proposals[state].tree, nodes) for state, nodes in kept.items()}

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
        saved_per_token = (self.verify_cost(shape) - shape.rows / plan.speed) / max(1, len(plan.budgets))
        return {
            state
            for state in plan.budgets
            if saved_per_token * (state.request.max_tokens - state.output_len) > self.catch_up_cost(lags[state])
        }

    def seconds_saved(self, shape: PassShape, nodes: int, accepted: int) -> float:
        """By a tree of `nodes` nodes, in a pass that had this shape with it. A loss is negative."""
        without_tree = self.verify_cost(shape.plus(-nodes))
        return accepted * without_tree / (shape.rows - nodes) - max(self.verify_cost(shape) - without_tree, 0)

    def learn(self, state: DecoderState, proposal: Proposal | None, committed: Sequence[int]) -> None:
        if proposal:
            self._scratch_rows = proposal.tree.scratch
        self.acceptance.learn(state, proposal, committed)

    def forget(self, state: DecoderState) -> None:
        self.acceptance.forget(state)

    def _best_lengths(
        self, max_lengths: MaxLengths, rates: Mapping[DecoderState, float], shape: PassShape
    ) -> tuple[dict[DecoderState, int], float]:
        """The lengths of the chains that make the round fastest, and its speed. Chains of length 0 are left out."""
        candidates = [
            _Candidate(rates[state] ** depth, depth, state)
            for state, most in max_lengths.items()
            for depth in range(1, most + 1)
        ]
        candidates.sort(key=lambda candidate: -candidate.chance)
        best_speed, best_count = _LEAST_SPEED_UP * shape.rows / self.verify_cost(shape), 0
        tokens, steps, drafting = float(shape.rows), 0, 0
        for count, (chance, depth, _) in enumerate(candidates, 1):
            tokens += chance
            steps = max(steps, depth)
            if depth == 1:
                drafting += 1
            verifying = self.verify_cost(shape.plus(count + drafting * self._scratch_rows))
            speed = tokens / (verifying + steps * self.step_cost(drafting))
            if speed > best_speed:
                best_speed, best_count = speed, count
        return {state: depth for _, depth, state in candidates[:best_count]}, best_speed

    def _cost_of_step_after(self, depth: int, shape: PassShape, drafting: int) -> float:
        """One request's share of the seconds that are added if all `drafting` requests go one deeper than `depth`."""
        before = shape.plus(drafting * depth)
        verifying = self.verify_cost(before.plus(drafting)) - self.verify_cost(before)
        return (self.step_cost(drafting) + max(verifying, 0)) / drafting


def _scratch_nodes(proposal: Proposal) -> list[int]:
    """They follow the nodes that have a band, and are never trimmed."""
    return list(range(len(proposal.bands) + 1, len(proposal.tree.tokens) + 1))
