"""The propose step of one target's round: who drafts, how far, and how much of each draft is verified."""

from collections.abc import Collection, Mapping

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.scheduler import Plan, Work
from outrider.cluster.speculation.draft_length import AdaptiveLength, Allowance, Allowances, one_step
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.hidden_state_demand import HiddenStateDemand
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.proposals import Proposals
from outrider.cluster.trees import first_nodes
from outrider.wire.worker_pb2 import Features, Tree, Verdict

Depths = Mapping[DecoderState, int]


class Drafting:
    """A drafter that is slow, late or dead costs speed only: its requests are decoded plainly meanwhile."""

    def __init__(self, pool: DraftPool, metrics: Metrics) -> None:
        self._pool, self._settings, self._metrics = pool, pool.settings, metrics
        self._adaptive, self._probes = AdaptiveLength(), Probes()
        self._proposals = Proposals(pool, self._adaptive, self._probes)
        self._demand = HiddenStateDemand(pool)
        self._allowances: Allowances = {}  # of this round
        self._hits: Collection[DecoderState] = ()  # likewise: the requests whose proposal was made ahead

    async def propose(self, plan: Plan, expected_batch_size: int) -> dict[Work, Tree]:
        """A tree for each of the round's works. One with a fixed length sits out until a drafter has served it."""
        given, free = self._lengths(plan)
        rows = sum(work.end - work.start for work in plan) + sum(a.max_len for a in given.values())
        chosen = self._adaptive.plan(free, rows)
        self._allowances = {**given, **chosen.allowances}
        asked = await self._gather(given, free, rows)

        proposals = {state: proposal for state in (*given, *free) if (proposal := self._proposals.get(state))}
        trees = {state: proposal.tree for state, proposal in proposals.items() if state in given}
        trees |= self._adaptive.trim({s: p for s, p in proposals.items() if s in free}, rows, chosen.speed)
        if self._pool.info.features.layers:
            self._update_demand(plan, expected_batch_size, given)
        self._proposals.catch_up(self._worth_catching_up(plan, expected_batch_size))

        unserved = [state for state in given if state.request.draft_len and state not in trees]
        out = {state for state in unserved if self._proposals.is_coming(state, state in asked)}
        if len(out) == len(plan):
            await self._proposals.pause(out)
        most = self._settings.max_nodes + self._settings.scratch_nodes  # what the target's memory is sized for
        return {work: first_nodes(trees.get(work.state, Tree()), most) for work in plan if work.state not in out}

    def draft_ahead(self, trees: Mapping[Work, Tree]) -> None:
        """While the target verifies these, have the drafters prepare the next round's proposals."""
        if self._pool.any_drafts_ahead:
            drafting = {work.state: tree for work, tree in trees.items() if work.state in self._allowances}
            self._proposals.ask_ahead(drafting, self._allowances, _rows(trees))

    def features(self, trees: Mapping[Work, Tree]) -> Mapping[Work, Features]:
        """The hidden states to ask the target for."""
        return self._demand.features(trees) if self._pool.info.features.layers else {}

    def buffer_hidden_states(self, state: DecoderState, verdict: Verdict) -> None:
        if verdict.scratch_draws or verdict.HasField("hidden_states"):
            positions = 1 if self._pool.info.features.newest_only else 4 * self._settings.catch_up_chunk
            self._pool.of(state).hidden_states.keep(state, verdict, positions, self._settings.hidden_state_bytes)

    def learn(self, trees: Mapping[Work, Tree], seconds: float) -> None:
        """After the commit: the target took `seconds` to verify these."""
        rows = _rows(trees)
        self._adaptive.verify_cost.observe(rows, seconds)
        self._probes.earn(seconds)
        for work, tree in trees.items():
            state, proposal = work.state, self._proposals.pop(work.state, work.end)
            committed = state.tokens[work.end :]
            self._metrics.ahead_hits += bool(state in self._hits and tree.tokens and committed)
            if work.may_draft and self._pool.max_draft_len(state.request):
                self._adaptive.learn(state, proposal, committed)
            if state is self._probes.under_way:
                self._probes.settle(self._adaptive.saving(rows, len(tree.tokens), max(0, len(committed) - 1)))

    def release(self, state: DecoderState) -> None:
        self._pool.release(state)
        for part in (self._adaptive, self._probes, self._proposals, self._demand):
            part.forget(state)

    def _lengths(self, plan: Plan) -> tuple[Allowances, Depths]:
        """Those whose length is given, and the limits of those for which it is to be chosen."""
        limits = {work.state: limit for work in plan if work.may_draft and (limit := self._limit(work.state))}
        lengths = {state: self._settings.given_length(state.request, len(plan)) for state in limits}
        given = {state: Allowance(min(length, limits[state])) for state, length in lengths.items() if length}
        return given, {state: limit for state, limit in limits.items() if lengths[state] is None}

    async def _gather(self, given: Allowances, free: Depths, rows: int) -> set[DecoderState]:
        """Take what was made ahead, and ask for the rest. Returns those that were asked for."""
        allowances = self._allowances
        self._hits = hits = await self._proposals.take_hits(allowances)
        if hits and (missed := {state: limit for state, limit in free.items() if state not in hits}):
            # The whole batch would wait for these few, so they have to be worth it on their own.
            ready = sum(len(proposal.tree.tokens) for state, proposal in hits.items() if state in free)
            allowances = {**given, **self._adaptive.plan(missed, rows + ready).allowances}
        if probe := self._probes.choose(free, self._allowances):
            allowances = {probe: one_step(free[probe]), **allowances}
        # An empty proposal would count as a miss, so these wait for the hidden states of one more round.
        allowances = {s: a for s, a in allowances.items() if s in given or not self._demand.is_stale(s)}
        return await self._proposals.ask(allowances, rows)

    def _update_demand(self, plan: Plan, expected_batch_size: int, given: Allowances) -> None:
        """Work out who is going to draft, at the batch size that is coming."""
        limits = {w.state: n for w in plan if (n := self._limit(w.state)) and self._pool.of(w.state).client.ready}
        lengths = {state: self._settings.given_length(state.request, expected_batch_size) for state in limits}
        free = {state: limit for state, limit in limits.items() if lengths[state] is None}
        drafting = {state for state in limits if lengths[state] or state in given}
        probed = (self._probes.due, self._probes.under_way)
        drafting.update(state for state in free if state in self._allowances or state in probed)
        if reading := [work.state for work in plan if not work.may_draft]:  # this round's choices then say little
            drafting |= self._adaptive.likely_to_draft(free, expected_batch_size, free.keys() & reading)
        self._demand.update(plan, drafting, free)

    def _worth_catching_up(self, plan: Plan, expected_batch_size: int) -> list[DecoderState]:
        """The requests that their drafter is behind on, and that are going to need it."""
        limits, lags = {}, {}
        for work in plan:
            state, small = work.state, self._settings.max_inline_lag if work.may_draft else 1
            if (limit := self._limit(state)) and (lag := self._pool.of(state).lag(state)) > small:
                limits[state], lags[state] = limit, lag
        lengths = {state: self._settings.given_length(state.request, expected_batch_size) for state in lags}
        paying = self._adaptive.worth_catching_up(
            {s: lags[s] for s in lags if lengths[s] is None}, limits, expected_batch_size
        )
        return [state for state in lags if lengths[state] or state in paying or self._probes.may_catch_up(state)]

    def _limit(self, state: DecoderState) -> int:
        return min(self._pool.max_draft_len(state.request), self._pool.depth_left(state))


def _rows(trees: Mapping[Work, Tree]) -> int:
    return sum(work.end - work.start + len(tree.tokens) for work, tree in trees.items())
