"""How far to draft when neither the request nor a schedule says: as far as measurements show to pay."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.speculation.costs import CostCurve
from outrider.cluster.trees import follow, subtree
from outrider.wire.bands import PRIORS
from outrider.wire.worker_pb2 import Proposal, Tree

_PRIOR_ACCEPTANCE = 0.6
_LEAST_GAIN = 1.05  # a smaller predicted speed-up is within the error of the prediction


@dataclass
class _Rate:
    """A success rate over recent trials, which starts from a prior and falls back to it."""

    hits: float = 0.0
    trials: float = 0.0

    def add(self, hits: int, trials: int, decay: float) -> None:
        self.hits, self.trials = self.hits * decay + hits, self.trials * decay + trials

    def estimate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)


@dataclass(frozen=True)
class Allowance:
    max_len: int
    floors: Sequence[float] = ()  # as in ProposeTask


Allowances = Mapping[DecoderState, Allowance]


def one_step(max_len: int) -> Allowance:
    """What costs no step, such as an n-gram, may still go deep."""
    return Allowance(max_len, [math.inf])


@dataclass(frozen=True)
class DraftPlan:
    allowances: Allowances = field(default_factory=dict)
    speed: float = 0.0  # tokens a second that the round is expected to give, which is what time is worth


class AdaptiveLength:
    """Maximises tokens a second, given measured costs, recent acceptance and the drafter's confidence."""

    def __init__(self) -> None:
        self.verify_cost = CostCurve()  # by rows
        self.step_cost = CostCurve()  # of one draft step, by requests
        self.catch_up_cost = CostCurve()  # by tokens
        self.hit_rates = list(PRIORS)  # by band
        self._overall = _Rate()
        self._by_request: defaultdict[DecoderState, _Rate] = defaultdict(_Rate)
        self._by_band = [_Rate() for _ in PRIORS]
        self._scratch_rows = 0  # that come with a proposal

    def acceptance(self, state: DecoderState) -> float:
        usual = (
            0.8 if state.request.settings.external_draft.tokens else self._overall.estimate(_PRIOR_ACCEPTANCE, weight=1)
        )
        return self._by_request.get(state, _Rate()).estimate(usual, weight=8)

    def plan(self, limits: Mapping[DecoderState, int], rows: int, untried: Container[DecoderState] = ()) -> DraftPlan:
        """Decide who drafts in a round that has `rows` rows anyway, and when each should stop.

        The `untried` are not held to the poor record of others.
        """
        if not limits or not self.verify_cost(rows):
            return DraftPlan({state: Allowance(min(limit, 1)) for state, limit in limits.items() if limit})
        acceptance = {s: max(self.acceptance(s), _PRIOR_ACCEPTANCE if s in untried else 0) for s in limits}
        # The token at depth d is worth acceptance^d. Take tokens in order of worth, as far as is fastest.
        offers = [(acceptance[s] ** depth, depth, s) for s, limit in limits.items() for depth in range(1, limit + 1)]
        offers.sort(key=lambda offer: -offer[0])
        speed, taken = _LEAST_GAIN * rows / self.verify_cost(rows), 0
        tokens, steps, drafting = float(rows), 0, 0
        for count, (worth, depth, _) in enumerate(offers, 1):
            tokens, steps, drafting = tokens + worth, max(steps, depth), drafting + (depth == 1)
            reached = tokens / (
                self.verify_cost(rows + count + drafting * self._scratch_rows) + steps * self.step_cost(drafting)
            )
            if reached > speed:
                speed, taken = reached, count

        # Those are lengths for an average round. A confident drafter may go further, and an unsure one stops.
        lengths = {state: depth for _, depth, state in offers[:taken]}
        caps = {state: min(limits[state], 2 * length + 1) for state, length in lengths.items()}
        prices = [speed * self._next_cost(rows, len(caps), depth) for depth in range(1, max(caps.values(), default=0))]
        floors = {s: [*(price / acceptance[s] for price in prices[: cap - 1]), math.inf] for s, cap in caps.items()}
        return DraftPlan({state: Allowance(limits[state], floors[state]) for state in caps}, speed)

    def likely_to_draft(
        self, limits: Mapping[DecoderState, int], rows: int, untried: Collection[DecoderState]
    ) -> set[DecoderState]:
        """Once prompts have been read, in rounds of `rows` rows. In doubt, all are."""
        # Below its smallest measurement the curve is proportional, which would make any draft look useless.
        if math.isclose(self.verify_cost(2 * rows), 2 * self.verify_cost(rows)):
            return set(limits)
        chosen = self.plan(limits, rows, untried).allowances
        return {*chosen, *untried} if chosen else set()

    def worth_catching_up(
        self, lags: Mapping[DecoderState, int], limits: Mapping[DecoderState, int], rows: int
    ) -> set[DecoderState]:
        """The requests that have enough tokens left for drafting to repay the drafter's reading of their past."""
        plan = self.plan({state: limits[state] for state in lags}, rows)
        if not plan.speed:  # nothing has been measured yet
            return set(plan.allowances)
        saved_per_token = (self.verify_cost(rows) - rows / plan.speed) / max(1, len(plan.allowances))
        return {
            state
            for state in plan.allowances
            if saved_per_token * (state.request.max_tokens - state.output_len) > self.catch_up_cost(lags[state])
        }

    def saving(self, rows: int, nodes: int, accepted: int) -> float:
        """The seconds that a tree has saved, or lost, in a round that had `rows` rows with it."""
        without = self.verify_cost(rows - nodes)
        return accepted * without / (rows - nodes) - max(self.verify_cost(rows) - without, 0)

    def trim(self, proposals: Mapping[DecoderState, Proposal], rows: int, speed: float) -> dict[DecoderState, Tree]:
        """Leave out the nodes that are not worth their rows, now that the drafter's confidence is known."""
        offers = []
        for state, proposal in proposals.items():
            chances = [1.0]
            for node, (parent, band) in enumerate(zip(proposal.tree.parents, proposal.bands, strict=False), 1):
                chances.append(chances[parent] * self.hit_rates[band])
                offers.append((chances[node], node, state))
        offers.sort(key=lambda offer: -offer[0])  # stable, so a parent stays ahead of its children
        rows += sum(proposal.tree.scratch for proposal in proposals.values())
        best, taken, tokens = -speed * self.verify_cost(rows), 0, 0.0
        for count, (worth, _, _) in enumerate(offers, 1):
            tokens += worth
            if (profit := tokens - speed * self.verify_cost(rows + count)) > best:
                best, taken = profit, count
        kept = {s: [*range(len(p.bands) + 1, len(p.tree.tokens) + 1)] for s, p in proposals.items()}  # scratch nodes
        for _, node, state in offers[:taken]:
            kept[state].append(node)
        return {state: subtree(proposals[state].tree, nodes) for state, nodes in kept.items()}

    def learn(self, state: DecoderState, proposal: Proposal | None, committed: Sequence[int]) -> None:
        """Judge a whole proposal, trimmed or not, by the tokens that its round committed."""
        hits = trials = 0
        if proposal:
            self._scratch_rows = proposal.tree.scratch
            path = follow(proposal.tree, committed)
            judged = [0, *path][: len(committed)]  # the nodes whose true successor is known
            favourites: dict[int, int] = {}
            for node, (parent, band) in enumerate(zip(proposal.tree.parents, proposal.bands, strict=False), 1):
                if parent in judged:
                    self._by_band[band].add(node in path, 1, decay=0.98)
                    self.hit_rates[band] = self._by_band[band].estimate(PRIORS[band], weight=3)
                    favourites.setdefault(parent, node)
            # Plans are made for chains, and asking has a cost even when the drafter has no guess.
            hits, trials = len(set(favourites.values()).intersection(path)), max(1, len(favourites))
        self._by_request[state].add(hits, trials, decay=0.95)  # even with no trial, so that old misses fade
        if trials and not state.request.settings.external_draft.tokens:
            self._overall.add(hits, trials, decay=0.97)

    def forget(self, state: DecoderState) -> None:
        self._by_request.pop(state, None)

    def _next_cost(self, rows: int, drafting: int, depth: int) -> float:
        """One request's share of the seconds that drafting on from `depth` adds to the round."""
        more_rows = self.verify_cost(rows + drafting * (depth + 1)) - self.verify_cost(rows + drafting * depth)
        return (self.step_cost(drafting) + max(more_rows, 0)) / drafting
