"""The propose step of one target's round: who drafts, how far, and how much of each draft is verified.

A request's draft length is *fixed* if the request or a schedule sets it, and otherwise *adaptive*.
"""

from collections.abc import Collection, Mapping

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.scheduler import Plan, Work
from outrider.cluster.speculation.draft_length import Budgets, DraftBudget, DraftLengthController, MaxLengths, one_step
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.hidden_state_demand import HiddenStateDemand
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.proposals import ProposalFetcher
from outrider.cluster.speculation.verify_cost import PassShape, verify_cost_for
from outrider.cluster.trees import first_nodes
from outrider.wire.worker_pb2 import ExpertCounts, Features, Tree, Verdict

_BUFFERED_CHUNKS = 4  # of hidden states that a head has yet to catch up on


class Drafting:
    """A drafter that is slow, late or dead costs only speed: its requests are decoded without drafts meanwhile."""

    def __init__(self, pool: DraftPool, metrics: Metrics, experts: ExpertCounts | None = None) -> None:
        """`experts` are the target's."""
        self._pool, self._settings, self._metrics = pool, pool.settings, metrics
        self._controller = DraftLengthController(verify_cost_for(experts or ExpertCounts()))
        self._probes = Probes()
        self._fetcher = ProposalFetcher(pool, self._controller, self._probes)
        self._demand = HiddenStateDemand(pool)
        self._budgets: Budgets = {}  # of the requests that draft in this round
        self._made_ahead: Collection[DecoderState] = ()  # the requests whose proposal for this round was made ahead

    async def propose(self, plan: Plan, expected_batch_size: int) -> dict[Work, Tree]:
        """A tree, which may be empty, for each work that is to be verified in this round."""
        fixed, adaptive = self._split_by_length(plan)
        rows = sum(work.end - work.start for work in plan) + sum(budget.max_len for budget in fixed.values())
        shape = PassShape(len(plan), rows)
        chosen = self._controller.plan(adaptive, shape)
        self._budgets = {**fixed, **chosen.budgets}
        asked = await self._fetch(fixed, adaptive, shape)

        trees = {state: proposal.tree for state, proposal in self._fetcher.current(fixed).items()}
        trees |= self._controller.trim(self._fetcher.current(adaptive), shape, chosen.speed)
        if self._pool.info.features.layers:
            self._update_demand(plan, expected_batch_size, fixed)
        self._fetcher.catch_up(self._worth_catching_up(plan, expected_batch_size))

        # A request that sets its own `draft_len` skips the round if its proposal is still on its way.
        lacking = [state for state in fixed if state.request.draft_len and state not in trees]
        skipping = {state for state in lacking if self._fetcher.is_coming(state, was_asked=state in asked)}
        if len(skipping) == len(plan):
            await self._fetcher.wait_briefly(skipping)
        most = self._settings.max_nodes + self._settings.scratch_nodes  # what the target's memory is sized for
        return {work: first_nodes(trees.get(work.state, Tree()), most) for work in plan if work.state not in skipping}

    def draft_ahead(self, trees: Mapping[Work, Tree]) -> None:
        """While the target verifies these trees, have the drafters prepare the next round's proposals."""
        if self._pool.any_drafts_ahead:
            drafting = {work.state: tree for work, tree in trees.items() if work.state in self._budgets}
            self._fetcher.ask_ahead(drafting, self._budgets, _shape(trees))

    def features(self, trees: Mapping[Work, Tree]) -> Mapping[Work, Features]:
        """The hidden states to ask the target for."""
        return self._demand.features(trees) if self._pool.info.features.layers else {}

    def buffer_hidden_states(self, state: DecoderState, verdict: Verdict) -> None:
        if verdict.scratch_draws or verdict.HasField("hidden_states"):
            positions = 1 if self._pool.info.features.newest_only else _BUFFERED_CHUNKS * self._settings.catch_up_chunk
            buffer = self._pool.drafter_for(state).hidden_states
            buffer.keep(state, verdict, positions, self._settings.hidden_state_bytes)

    def learn(self, trees: Mapping[Work, Tree], seconds: float, experts_read: int = 0) -> None:
        """Called after the commit. The target took `seconds` to verify these trees, and read so many experts."""
        shape = _shape(trees)
        self._controller.verify_cost.observe(shape, seconds, experts_read)
        self._probes.earn(seconds)
        for work, tree in trees.items():
            state = work.state
            proposal, committed = self._fetcher.pop(state, work.end), state.tokens[work.end :]
            if state in self._made_ahead and tree.tokens and committed:
                self._metrics.ahead_hits += 1
            if work.may_draft and self._pool.max_draft_len(state.request):
                self._controller.learn(state, proposal, committed)
            if state is self._probes.in_flight:
                accepted = max(0, len(committed) - 1)
                self._probes.finish(self._controller.seconds_saved(shape, len(tree.tokens), accepted))

    def release(self, state: DecoderState) -> None:
        self._pool.release(state)
        for part in (self._controller, self._probes, self._fetcher, self._demand):
            part.forget(state)

    def _split_by_length(self, plan: Plan) -> tuple[Budgets, MaxLengths]:
        """Of the requests that may draft, the budgets of the fixed ones, and the longest drafts of the adaptive."""
        fixed, adaptive = {}, {}
        for work in plan:
            if work.may_draft and (max_len := self._max_len(work.state)):
                length = self._settings.fixed_length(work.state.request, len(plan))
                if length is None:
                    adaptive[work.state] = max_len
                elif length:
                    fixed[work.state] = DraftBudget(min(length, max_len))
        return fixed, adaptive

    async def _fetch(self, fixed: Budgets, adaptive: MaxLengths, shape: PassShape) -> set[DecoderState]:
        """Take the proposals that were made ahead, and ask for the rest. Returns the requests that were asked for."""
        budgets = self._budgets
        self._made_ahead = made_ahead = await self._fetcher.take_made_ahead(budgets)
        if made_ahead and (missed := {state: most for state, most in adaptive.items() if state not in made_ahead}):
            # The whole batch would wait for these few, so their drafts have to repay the call on their own.
            nodes = sum(len(proposal.tree.tokens) for state, proposal in made_ahead.items() if state in adaptive)
            budgets = {**fixed, **self._controller.plan(missed, shape.plus(nodes)).budgets}
        if probed := self._probes.choose(adaptive, self._budgets):
            budgets = {probed: one_step(adaptive[probed]), **budgets}
        # A head that lacks the newest hidden state would propose nothing, which counts as a miss, so wait a round.
        budgets = {s: budget for s, budget in budgets.items() if s in fixed or not self._demand.is_stale(s)}
        return await self._fetcher.ask(budgets, shape)

    def _update_demand(self, plan: Plan, expected_batch_size: int, fixed: Budgets) -> None:
        """Work out who is going to draft at the coming batch size, so that their hidden states are fetched."""
        adaptive: dict[DecoderState, int] = {}
        drafting: set[DecoderState] = set()
        for state in (work.state for work in plan):
            if (max_len := self._max_len(state)) and self._pool.drafter_for(state).client.ready:
                length = self._settings.fixed_length(state.request, expected_batch_size)
                if length is None:
                    adaptive[state] = max_len
                if length or state in fixed:
                    drafting.add(state)
        probed = (self._probes.due, self._probes.in_flight)
        drafting.update(state for state in adaptive if state in self._budgets or state in probed)
        # Who drafts in a round with prefills says little about who will draft after them.
        if prefilling := [work.state for work in plan if not work.may_draft]:
            untried = adaptive.keys() & prefilling
            drafting |= self._controller.likely_to_draft(adaptive, _decoding(expected_batch_size), untried)
        self._demand.update(plan, drafting, adaptive)

    def _worth_catching_up(self, plan: Plan, expected_batch_size: int) -> list[DecoderState]:
        """The requests whose drafter is behind, and which are going to need it."""
        max_lengths, lags = {}, {}
        for work in plan:
            state = work.state
            tolerated = self._settings.max_inline_lag if work.may_draft else 1
            if (max_len := self._max_len(state)) and (lag := self._pool.drafter_for(state).lag(state)) > tolerated:
                max_lengths[state], lags[state] = max_len, lag
        lengths = {state: self._settings.fixed_length(state.request, expected_batch_size) for state in lags}
        adaptive_lags = {state: lag for state, lag in lags.items() if lengths[state] is None}
        paying = self._controller.worth_catching_up(adaptive_lags, max_lengths, _decoding(expected_batch_size))
        return [state for state in lags if lengths[state] or state in paying or self._probes.may_catch_up(state)]

    def _max_len(self, state: DecoderState) -> int:
        return min(self._pool.max_draft_len(state.request), self._pool.depth_left(state))


def _shape(trees: Mapping[Work, Tree]) -> PassShape:
    return PassShape(len(trees), sum(work.end - work.start + len(tree.tokens) for work, tree in trees.items()))


def _decoding(batch_size: int) -> PassShape:
    """The shape of a pass with no prefill and no drafts."""
    return PassShape(sequences=batch_size, rows=batch_size)
