"""The propose step with a head that is resident in the target's process.

The trees never come here before they are verified. The coordinator still decides who drafts, how far, and what a node
has to be worth, and sends that with the round. It learns from the trees when they come back with the verdicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.scheduling.page_pool import PagePool
from outrider.cluster.scheduling.scheduler import Plan, Scheduler
from outrider.cluster.speculation.draft_length import Prices, one_step
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_tasks import CATCH_UP, DraftTask, task_for, write_budgets
from outrider.cluster.speculation.drafting import Drafting, Drafts, shape_of
from outrider.pages import pages_for
from outrider.wire.trees import Trees
from outrider.wire.worker_pb2 import ExpertCounts, VerifyReply, VerifyRequest

_PROBE_ROUNDS = 2  # one to draft, and one to verify


@dataclass(frozen=True, kw_only=True)
class ResidentOrders(Drafts):
    tasks: Sequence[DraftTask]  # one for each work
    prices: Prices | None
    is_expected_to_pay: bool


@dataclass
class _HeadPages:
    first_position: int  # the head has seen none before it
    pages: list[int]


class ResidentDrafting(Drafting):
    def __init__(self, pool: DraftPool, experts: ExpertCounts | None = None) -> None:
        super().__init__(pool, experts)
        self._page_pool = PagePool(pool.info.pages)
        self._pages: dict[DecoderState, _HeadPages] = {}
        self._had_states: set[DecoderState] = set()  # in the last round that was committed

    async def propose(self, plan: Plan, scheduler: Scheduler, overlaps: bool = False) -> Drafts:
        # The round that draws a request's first token already drafts for the next.
        fixed, adaptive = self._split_by_length([work for work in plan if work.decodes], len(plan))
        shape = shape_of(plan, sum([budget.max_len for budget in fixed.values()]))
        chosen = self._controller.plan(adaptive, shape)
        budgets = {**fixed, **chosen.budgets}
        self._update_demand(plan, plan, scheduler.expected_batch_size, budgets)
        if probed := self._probes.choose(adaptive, self._demand):
            self._demand.extend(probed, _PROBE_ROUNDS)
            self._probes.forget(probed)
        wanted = self._demand.wanted(plan)

        tasks, optional_nodes = [CATCH_UP] * len(plan), 0
        for index in wanted:
            state = plan[index].state
            # A head that reads a request's hidden states anyway has its first guesses almost for nothing.
            if budget := budgets.get(state) or (state in adaptive and one_step(adaptive[state])):
                tasks[index] = task_for(state.request, budget, self._settings)
                optional_nodes += tasks[index].max_nodes if budget.floors else 0
        scheduler.fit(plan, [task.max_nodes for task in tasks])
        return ResidentOrders(
            works=plan,
            depths=[task.max_len for task in tasks],
            shape=shape,
            wanted=wanted,
            tasks=tasks,
            prices=self._controller.prices(shape, optional_nodes, chosen.speed) if optional_nodes else None,
            is_expected_to_pay=bool(budgets),
        )

    def write(self, drafts: Drafts, request: VerifyRequest) -> None:
        assert isinstance(drafts, ResidentOrders)
        orders = request.drafts
        write_budgets(drafts.tasks, orders.budgets)
        if drafts.wanted:
            request.keep_states.sequences.extend(drafts.wanted)
            request.keep_states.features.CopyFrom(self._pool.info.features)
            orders.hit_rates.extend(self._controller.acceptance.hit_rates)
            orders.pages.extend(self._new_pages(drafts))
        if drafts.prices:
            orders.node_counts.extend(drafts.prices.node_counts)
            orders.prices.extend(drafts.prices.tokens)

    def verified(self, drafts: Drafts, reply: VerifyReply) -> Trees:
        return Trees.read(reply.drafts.trees)

    def learn(
        self, drafts: Drafts, reply: VerifyReply, outcomes: Sequence[Outcome], committed: Sequence[int], seconds: float
    ) -> None:
        assert isinstance(drafts, ResidentOrders)
        report, trees = reply.drafts, outcomes[0].trees
        verifying = max(seconds - report.seconds, seconds / 100)
        if all(committed) or not all(work.decodes for work in drafts.works):  # or else some rows were skipped
            self._controller.verify_cost.observe(
                shape_of(drafts.works, sum(trees.sizes)), verifying, reply.experts_read
            )
        if report.steps and all(work.may_draft for work in drafts.works):  # or else the head also read a prompt
            self._controller.step_cost.observe(len(drafts.wanted), report.seconds / report.steps)
        self._probes.earn(verifying)
        if drafts.wanted and not drafts.is_expected_to_pay:
            self._probes.charge(report.seconds)

        drafting = {drafts.works[index].state for index in drafts.wanted}
        proposals = Trees.read(report.proposals) if report.HasField("proposals") else trees
        self._learn_acceptance(drafts.works, proposals, drafting & self._had_states, outcomes, committed)
        self._had_states = {state for state in drafting if not state.finished}

    def release(self, state: DecoderState) -> None:
        super().release(state)
        self._had_states.discard(state)
        if held := self._pages.pop(state, None):
            self._page_pool.release(held.pages)

    def _new_pages(self, drafts: ResidentOrders) -> list[int]:
        """In twos, as on the wire. A head that lacks pages starts its context afresh, so none has to be preempted."""
        pool, info, found = self._page_pool, self._pool.info, list[int]()
        spare = 1 + self._settings.max_draft_len + max(info.draft_entries, self._settings.max_nodes)
        for index in drafts.wanted if pool.size else ():
            work = drafts.works[index]
            if not (held := self._pages.get(work.state)):
                first = min(work.start, len(work.state.tokens) - 1)
                held = self._pages[work.state] = _HeadPages(first, [])
            needed = pages_for(min(work.end - held.first_position + spare, info.max_entries))
            while len(held.pages) < needed and pool.available:
                held.pages.append(pool.allocate())
                found += index, held.pages[-1]
        return found
