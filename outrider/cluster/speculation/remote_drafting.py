"""The propose step with drafters that are workers of their own. Their trees pass through the coordinator."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.outcome import NO_DETAILS, Outcome
from outrider.cluster.scheduling.scheduler import Plan, Scheduler
from outrider.cluster.speculation.draft_length import Budgets, MaxLengths, one_step
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.drafting import Drafting, Drafts, decoding, shape_of
from outrider.cluster.speculation.proposals import ProposalFetcher
from outrider.cluster.speculation.verify_cost import PassShape
from outrider.cluster.worker_client import WorkerClient
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import VerifyReply, VerifyRequest

_NO_TREE = FlatTree()


@dataclass(frozen=True, kw_only=True)
class RemoteDrafts(Drafts):
    trees: Trees  # one for each work
    proposals: Trees  # the same before they were trimmed
    proposed: Collection[DecoderState] = ()  # the requests whose drafter answered, if only with an empty tree
    made_ahead: Collection[DecoderState] = ()


class RemoteDrafting(Drafting):
    def __init__(self, pool: DraftPool, metrics: Metrics, target: WorkerClient) -> None:
        super().__init__(pool, target.info.experts)
        self._metrics, self._target = metrics, target
        self._fetcher = ProposalFetcher(pool, self._controller, self._probes)
        self._has_head = bool(pool.info.features.layers)

    async def propose(self, plan: Plan, scheduler: Scheduler, overlaps: bool = False) -> Drafts:
        fixed, adaptive = self._split_by_length([work for work in plan if work.may_draft], len(plan))
        shape = shape_of(plan, sum([budget.max_len for budget in fixed.values()]))
        chosen = self._controller.plan(adaptive, shape)
        budgets = {**fixed, **chosen.budgets}
        self._probes.choose(adaptive, budgets)
        made_ahead, asked = ((), ()) if overlaps else await self._fetch(budgets, fixed, adaptive, shape)
        proposed = {} if overlaps else self._fetcher.current([*fixed, *adaptive])

        if self._has_head:
            available = [work for work in plan if self._pool.drafter_for(work.state).client.ready]
            for state in self._update_demand(plan, available, scheduler.expected_batch_size, budgets):
                self._pool.drafter_for(state).hidden_states.forget(state)
        behind = [work for work in plan if work.state not in proposed] if len(proposed) < len(plan) else []
        self._fetcher.catch_up(self._worth_catching_up(behind, scheduler.expected_batch_size))
        self.needs_verdicts = bool(fixed) or self._will_draft(plan, chosen.budgets, scheduler.expected_batch_size)

        works = await self._without_late(plan, [state for state in fixed if state not in proposed], asked)
        proposals = Trees.join([proposed.get(work.state, _NO_TREE) for work in works])
        trees = self._controller.trim(proposals, [work.state in adaptive for work in works], shape, chosen.speed)
        trees = trees.first(scheduler.fit(works, trees.sizes))
        shape = shape_of(works, sum(trees.sizes))
        if budgets and not overlaps and self._pool.any_drafts_ahead:
            drafting = {
                work.state: tree for work, tree in zip(works, trees.split(), strict=True) if work.state in budgets
            }
            self._fetcher.ask_ahead(drafting, budgets, shape)
        return RemoteDrafts(
            works=works,
            depths=trees.shape.guess_depths if works else (),
            shape=shape,
            wanted=self._demand.wanted(works) if self._has_head else (),
            trees=trees,
            proposals=proposals,
            proposed=proposed,
            made_ahead=made_ahead,
        )

    def write(self, drafts: Drafts, request: VerifyRequest) -> None:
        assert isinstance(drafts, RemoteDrafts)
        drafts.trees.write(request.trees)
        if drafts.wanted:
            request.keep_states.sequences.extend(drafts.wanted)
            request.keep_states.features.CopyFrom(self._pool.info.features)
            request.keep_states.most_positions = self._pool.kept_positions

    def verified(self, drafts: Drafts, reply: VerifyReply) -> Trees:
        assert isinstance(drafts, RemoteDrafts)
        self._fetcher.last_verdicts_at = time.monotonic()
        return drafts.trees

    def learn(
        self, drafts: Drafts, reply: VerifyReply, outcomes: Sequence[Outcome], committed: Sequence[int], seconds: float
    ) -> None:
        assert isinstance(drafts, RemoteDrafts)
        self._controller.verify_cost.observe(drafts.shape, seconds, reply.experts_read)
        self._probes.earn(seconds)
        self._learn_acceptance(drafts.works, drafts.proposals, drafts.proposed, outcomes, committed)
        self._note_for_drafters(drafts, outcomes)
        if drafts.made_ahead or self._probes.in_flight:
            for work, nodes, count in zip(drafts.works, drafts.trees.sizes, committed, strict=True):
                if work.state in drafts.made_ahead and nodes and count:
                    self._metrics.ahead_hits += 1
                if work.state is self._probes.in_flight:
                    self._probes.finish(self._controller.seconds_saved(drafts.shape, nodes, max(0, count - 1)))

    def release(self, state: DecoderState) -> None:
        super().release(state)
        self._pool.release(state)
        self._fetcher.forget(state)

    async def _fetch(
        self, budgets: Budgets, fixed: Budgets, adaptive: MaxLengths, shape: PassShape
    ) -> tuple[Collection[DecoderState], Collection[DecoderState]]:
        """Take the proposals that were made ahead, and ask for the rest. Returns the requests of each kind."""
        made_ahead = await self._fetcher.take_made_ahead(budgets, shape)
        if made_ahead and (missed := {state: most for state, most in adaptive.items() if state not in made_ahead}):
            # The whole batch would wait for these few, so their drafts have to repay the call on their own.
            nodes = sum(tree.size for state, tree in made_ahead.items() if state in adaptive)
            budgets = {**fixed, **self._controller.plan(missed, shape.plus(nodes)).budgets}
        if (probed := self._probes.due) and probed in adaptive:
            budgets = {probed: one_step(adaptive[probed]), **budgets}
        if self._has_head:  # one that lacks the newest hidden state would propose nothing, which counts as a miss
            budgets = {s: budget for s, budget in budgets.items() if s in fixed or not self._demand.is_stale(s)}
        return made_ahead, await self._fetcher.ask(budgets, shape) if budgets else ()

    async def _without_late(self, plan: Plan, lacking: Sequence[DecoderState], asked: Collection[DecoderState]) -> Plan:
        """A request that sets its own `draft_len` skips the round if its proposal is still on its way."""
        skipping = {s for s in lacking if s.request.draft_len and self._fetcher.is_coming(s, was_asked=s in asked)}
        if not skipping:
            return plan
        if len(skipping) == len(plan):
            await self._fetcher.wait_briefly(skipping)
        return [work for work in plan if work.state not in skipping]

    def _will_draft(self, plan: Plan, chosen: Budgets, expected_batch_size: int) -> bool:
        """Whether the next round may ask for a proposal. It will not for a request whose drafter has fallen behind."""
        due = self._probes.due
        if any(map(self._fetcher.is_caught_up, [*chosen, due] if due else chosen)):
            return True
        fixed, adaptive = self._split_by_length([w for w in plan if w.decodes and not w.may_draft], expected_batch_size)
        return bool(fixed or self._controller.plan(adaptive, decoding(expected_batch_size)).budgets)

    def _note_for_drafters(self, drafts: RemoteDrafts, outcomes: Sequence[Outcome]) -> None:
        """The target now keeps hidden states for a head, or has drawn after Lookahead's scratch nodes."""
        for index in drafts.wanted:
            work = drafts.works[index]
            if not work.state.finished:
                positions = work.end - work.start + len(outcomes[index].path)
                self._pool.drafter_for(work.state).hidden_states.add(work.state, positions, self._target.endpoint)
        if any(drafts.trees.scratch):
            for work, (_, _, details, _, _) in zip(drafts.works, outcomes, strict=True):
                if details is not NO_DETAILS and details.scratch_draws and not work.state.finished:
                    self._pool.drafter_for(work.state).scratch_draws[work.state] = details.scratch_draws[:]

    def _worth_catching_up(self, plan: Plan, expected_batch_size: int) -> list[DecoderState]:
        """The requests whose drafter is behind, and which are going to need it."""
        pool, lags = self._pool, {}
        fixed, adaptive = self._split_by_length(plan, expected_batch_size)
        for work in plan:
            if work.state in fixed or work.state in adaptive:
                lag = pool.drafter_for(work.state).lag(work.state)
                if lag > (self._settings.max_inline_lag if work.may_draft else 1):
                    lags[work.state] = lag
        adaptive_lags = {state: lag for state, lag in lags.items() if state in adaptive}
        paying = self._controller.worth_catching_up(adaptive_lags, adaptive, decoding(expected_batch_size))
        return [state for state in lags if state in fixed or state in paying or self._probes.may_catch_up(state)]
