"""The propose step of a round. A drafter that is slow, late or dead costs speed only."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from outrider.cluster.decoder import DecoderState
from outrider.cluster.draft_ahead import DraftAhead
from outrider.cluster.draft_length import AdaptiveLength, Allowance, one_step
from outrider.cluster.draft_pool import DraftPool
from outrider.cluster.metrics import Metrics
from outrider.cluster.probes import Probes
from outrider.cluster.scheduler import Plan, Work
from outrider.cluster.shared_drafter import Answer, Order, SharedDrafter
from outrider.wire.worker_pb2 import Ahead, Features, Proposal, ProposeTask, SequenceUpdate, Tree, Verdict

_JITTER = 0.02  # seconds

T = TypeVar("T")
Allowances = Mapping[DecoderState, Allowance]


class Drafting:
    """For one target. A request whose drafter is late, or busy catching up, is decoded plainly."""

    def __init__(self, pool: DraftPool, metrics: Metrics) -> None:
        self._pool, self._settings, self._metrics = pool, pool.settings, metrics
        self._adaptive = AdaptiveLength()
        self._probes = Probes()
        self._ahead = DraftAhead()
        self._ahead_orders: list[Order] = []
        self._allowances: Allowances = {}  # of this round
        self._hits: set[DecoderState] = set()  # likewise: the requests whose proposal was made ahead
        self._proposals: dict[DecoderState, tuple[int, Proposal]] = {}  # each with the length that it follows

    async def propose(self, plan: Plan, crowd: int = 0) -> dict[Work, Tree]:
        """A tree for each of the round's works. One with a fixed length sits out until a drafter has served it.

        `crowd` is how large the batch is going to be, once those that wait for their prefill have had it.
        """
        given, free = self._lengths(plan)
        rows = sum(work.end - work.start for work in plan) + sum(a.max_len for a in given.values())
        chosen = self._adaptive.plan(free, rows)
        self._allowances = allowances = {**given, **chosen.allowances}

        await self._take_prepared(allowances)
        if self._hits and (missed := {s: limit for s, limit in free.items() if s not in self._hits}):
            ready = sum(len(self._proposals[state][1].tree.tokens) for state in self._hits if state in free)
            allowances = {**given, **self._adaptive.plan(missed, rows + ready).allowances}  # the others would wait
        if probe := self._probes.choose(free, self._allowances):
            allowances = {probe: one_step(free[probe]), **allowances}
        asking = {s: allowance for s, allowance in allowances.items() if not self._proposal(s) and self._is_abreast(s)}
        asked = await self._draft(asking, rows)

        proposals = {state: proposal for state in (*given, *free) if (proposal := self._proposal(state))}
        trees = {state: proposal.tree for state, proposal in proposals.items() if state in given}
        trees |= self._adaptive.trim({s: p for s, p in proposals.items() if s in free}, rows, chosen.speed)
        self._follow(plan, max(crowd, len(plan)))
        out = {s for s in given if s.request.draft_len and s not in trees and self._will_be_served(s, s in asked)}
        if len(out) == len(plan):  # only briefly, since other requests may arrive
            await _wait([order for state in out for order in self._pool.of(state).orders], _JITTER)
        return {work: trees.get(work.state, Tree()) for work in plan if work.state not in out}

    def look_ahead(self, trees: Mapping[Work, Tree]) -> None:
        """While the target verifies these, have the drafters prepare the next round's proposals."""
        due = {work.state: tree for work, tree in trees.items() if work.state in self._allowances}
        for drafter, states in self._by_drafter(due).items():
            if not self._pool.drafts_ahead(drafter) or not drafter.takes(states):
                continue
            abreast = [state for state in states if self._is_abreast(state) and self._room(state) > 1]
            if abreast and (verdicts := self._ahead.verdicts(len(abreast))):
                tasks = {
                    s: self._task(s, self._allowances[s], Ahead(tree=due[s], verdicts=verdicts, room=self._room(s)))
                    for s in abreast
                }
                rows = sum(work.end - work.start + len(tree.tokens) for work, tree in trees.items())
                patience = self._patience({s: self._allowances[s] for s in tasks}, rows)
                self._ahead_orders.append(self._order(drafter, tasks, patience, self._ahead.keep))

    def features(self, work: Work) -> Features | None:
        """The hidden states to ask the target for."""
        features = self._pool.info.features
        is_read = features.layers and (work.decodes or not features.newest_only)
        return features if is_read and self._cap(work.state) else None

    def overhear(self, state: DecoderState, verdict: Verdict) -> None:
        if verdict.scratch_draws or verdict.HasField("hidden_states"):
            positions = 1 if self._pool.info.features.newest_only else 4 * self._settings.catch_up_chunk
            self._pool.of(state).relay.keep(state, verdict, positions)

    def learn(self, trees: Mapping[Work, Tree], seconds: float) -> None:
        """After the commit: the target took `seconds` to verify these."""
        rows = sum(work.end - work.start + len(tree.tokens) for work, tree in trees.items())
        self._adaptive.verify_cost.observe(rows, seconds)
        self._probes.earn(seconds)
        for work, tree in trees.items():
            length, proposal = self._proposals.pop(work.state, (0, None))
            committed = work.state.tokens[work.end :]
            self._metrics.ahead_hits += bool(work.state in self._hits and tree.tokens and committed)
            if work.may_draft and self._cap(work.state):
                self._adaptive.learn(work.state, proposal if length == work.end else None, committed)
            if work.state is self._probes.under_way:
                self._probes.settle(self._adaptive.saving(rows, len(tree.tokens), max(0, len(committed) - 1)))

    def release(self, state: DecoderState) -> None:
        self._pool.release(state)
        self._proposals.pop(state, None)
        for part in (self._adaptive, self._probes, self._ahead):
            part.forget(state)

    # How far each request may draft.

    def _lengths(self, plan: Plan) -> tuple[Allowances, Mapping[DecoderState, int]]:
        """Those whose length is given, and the limits of those for which it is to be chosen."""
        limits = {work.state: limit for work in plan if work.may_draft and (limit := self._limit(work.state))}
        lengths = {state: self._settings.given_length(state.request, len(plan)) for state in limits}
        given = {state: Allowance(min(length, limits[state])) for state, length in lengths.items() if length}
        return given, {state: limit for state, limit in limits.items() if lengths[state] is None}

    def _cap(self, state: DecoderState) -> int:
        return self._settings.cap(state.request) if self._pool.enabled else 0

    def _room(self, state: DecoderState) -> int:
        """A draft leaves room for the target's own token, and stays within the drafter's context."""
        room = min(state.request.max_tokens - state.output_len - 1, self._pool.info.max_len - len(state.tokens))
        return max(0, room)

    def _limit(self, state: DecoderState) -> int:
        return min(self._cap(state), self._room(state))

    # Getting proposals.

    def _proposal(self, state: DecoderState) -> Proposal | None:
        length, proposal = self._proposals.get(state, (0, None))
        return proposal if length == len(state.tokens) else None

    def _is_abreast(self, state: DecoderState) -> bool:
        return self._pool.of(state).lag(state) <= self._settings.small_lag

    def _will_be_served(self, state: DecoderState, was_asked: bool) -> bool:
        """Not if its drafter is down, or has no pages for it."""
        drafter = self._pool.of(state)
        is_pending = any(state in order.tasks for order in drafter.orders)
        is_next = not was_asked and (bool(drafter.orders) or self._is_abreast(state))
        return drafter.link.ready and (is_pending or is_next)

    async def _take_prepared(self, allowances: Allowances) -> None:
        orders, self._ahead_orders, started = self._ahead_orders, [], time.monotonic()
        for order in orders:
            if requests := len(order.tasks):
                steps = max(Allowance(task.max_len, task.floors).steps for task in order.tasks.values())
                await _wait([order], order.time_left)
                waited = time.monotonic() - started if order.done.is_set() else math.inf
                self._ahead.learn(requests, waited, steps * self._adaptive.step_cost(requests))
        prepared = {s: proposal for s, a in allowances.items() if (proposal := self._ahead.take(s, a.max_len))}
        self._proposals |= {state: (len(state.tokens), proposal) for state, proposal in prepared.items()}
        self._hits = set(prepared)

    async def _draft(self, allowances: Allowances, rows: int) -> set[DecoderState]:
        """Returns the requests for which an order could be placed."""
        orders = []
        for drafter, asking in self._by_drafter(allowances).items():
            if drafter.takes(asking):
                is_probe = self._probes.due in asking
                tasks = {state: self._task(state, allowance) for state, allowance in asking.items()}
                patience = self._patience(asking, rows)
                orders.append(self._order(drafter, tasks, patience, partial(self._on_proposals, is_probe)))
                if is_probe:
                    self._probes.start()
        await _wait(orders, max((order.time_left for order in orders), default=0))
        return {state for order in orders for state in order.tasks}

    def _on_proposals(self, is_probe: bool, answer: Answer) -> None:
        self._proposals |= {s: (task.sequence.end, proposal) for s, (task, proposal) in answer.proposals.items()}
        self._adaptive.step_cost.observe(len(answer.proposals), answer.seconds / max(answer.steps, 1))
        self._probes.credit -= answer.seconds * is_probe

    def _patience(self, allowances: Allowances, rows: int) -> float:
        steps = max(allowance.steps for allowance in allowances.values())
        return 2 * steps * self._adaptive.step_cost(len(allowances)) + self._adaptive.verify_cost(rows) + _JITTER

    # Catching up.

    def _follow(self, plan: Plan, crowd: int) -> None:
        """While the target works, let the drafters catch up on the requests that are going to need them."""
        limits = {work: limit for work in plan if (limit := self._limit(work.state))}
        lags = {
            work.state: lag
            for work in limits
            if (lag := self._pool.of(work.state).lag(work.state)) > (self._settings.small_lag if work.may_draft else 1)
        }
        lengths = {state: self._settings.given_length(state.request, len(plan)) for state in lags}
        free = {state: lag for state, lag in lags.items() if lengths[state] is None}
        paying = self._adaptive.worth_catching_up(free, {work.state: n for work, n in limits.items()}, crowd)
        behind = {s: None for s in lags if lengths[s] or s in paying or self._probes.may_catch_up(s)}
        for drafter, states in self._by_drafter(behind).items():
            if drafter.takes(states):
                self._catch_up(drafter, states)

    def _catch_up(self, drafter: SharedDrafter, states: Iterable[DecoderState]) -> None:
        """Place an order that drafts nothing."""
        tasks, rows, most = {}, 0, self._settings.catch_up_chunk
        for state in states:
            if rows < most and drafter.cache.reserve(state, len(state.tokens)):
                start, backlog = drafter.cache.computed(state), drafter.relay.backlog(state)
                end = len(state.tokens) if backlog else min(len(state.tokens) - 1, start + most - rows)
                if end > start:
                    tasks[state] = ProposeTask(sequence=SequenceUpdate(end=end), width=1)
                    rows += backlog or end - start
        if tasks:
            cost = self._adaptive.catch_up_cost(rows)
            patience = 2 * cost if 2 * cost < self._adaptive.verify_cost(1) else 0  # or a plain round is quicker
            self._order(drafter, tasks, patience, partial(self._on_caught_up, rows, self._probes.due in tasks))

    def _on_caught_up(self, rows: int, is_probe: bool, answer: Answer) -> None:
        self._adaptive.catch_up_cost.observe(rows, answer.seconds)
        self._probes.credit -= answer.seconds * is_probe

    # Orders.

    def _by_drafter(self, items: Mapping[DecoderState, T]) -> Mapping[SharedDrafter, Mapping[DecoderState, T]]:
        groups: defaultdict[SharedDrafter, dict[DecoderState, T]] = defaultdict(dict)
        for state, item in items.items():
            groups[self._pool.of(state)][state] = item
        return groups

    def _task(self, state: DecoderState, allowance: Allowance, ahead: Ahead | None = None) -> ProposeTask:
        width, max_nodes = self._settings.shape(state.request, allowance.max_len, is_ahead=ahead is not None)
        return ProposeTask(
            sequence=SequenceUpdate(end=len(state.tokens)),
            max_len=allowance.max_len,
            floors=allowance.floors,
            repeatable=state.request.draft_len is not None,
            width=width,
            max_nodes=max_nodes,
            scratch_depth=min(self._settings.max_draft_len, self._room(state)),
            ahead=ahead,
        )

    def _order(
        self,
        drafter: SharedDrafter,
        tasks: dict[DecoderState, ProposeTask],
        patience: float,
        on_answer: Callable[[Answer], None],
    ) -> Order:
        order = Order(tasks, self._adaptive.hit_rates, patience, on_answer)
        drafter.place(order)
        return order


async def _wait(orders: Iterable[Order], seconds: float) -> None:
    if pending := [order for order in orders if not order.done.is_set()]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for order in pending:
                    await order.done.wait()
