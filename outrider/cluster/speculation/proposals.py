"""Getting proposals for one target's requests from their drafters, in turn or ahead, and never waiting long."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.kv_cache_manager import NEW_SEQUENCE_BYTES
from outrider.cluster.speculation.draft_ahead import DraftAhead
from outrider.cluster.speculation.draft_length import AdaptiveLength, Allowance, Allowances
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.shared_drafter import Delivery, Order, SharedDrafter
from outrider.wire.worker_pb2 import Ahead, Proposal, ProposeTask, SequenceUpdate, Tree

_JITTER = 0.02  # seconds


class Proposals:
    def __init__(self, pool: DraftPool, adaptive: AdaptiveLength, probes: Probes) -> None:
        """It tells `adaptive` and `probes` what each order has cost."""
        self._pool, self._settings, self._adaptive, self._probes = pool, pool.settings, adaptive, probes
        self._ahead = DraftAhead()
        self._ahead_orders: list[Order] = []
        self._held: dict[DecoderState, tuple[int, Proposal]] = {}  # each with the length that it follows

    def get(self, state: DecoderState) -> Proposal | None:
        length, proposal = self._held.get(state, (0, None))
        return proposal if length == len(state.tokens) else None

    def pop(self, state: DecoderState, length: int) -> Proposal | None:
        """The one that followed so many tokens, if there was one."""
        followed, proposal = self._held.pop(state, (0, None))
        return proposal if followed == length else None

    def forget(self, state: DecoderState) -> None:
        self._held.pop(state, None)
        self._ahead.forget(state)

    async def ask(self, allowances: Allowances, rows: int) -> set[DecoderState]:
        """For those that have none, in a round of `rows` rows. Returns those for which an order could be placed."""
        orders = []
        for drafter, states in self._by_drafter(s for s in allowances if not self.get(s) and self._is_abreast(s)):
            tasks, is_probe = {s: self._task(s, allowances[s]) for s in states}, self._probes.due in states
            orders.append(self._place(drafter, tasks, self._patience(tasks, rows), partial(self._on_drafts, is_probe)))
            if is_probe:
                self._probes.start()
        await _wait(orders, max((order.time_left for order in orders), default=0))
        return {state for order in orders for state in order.tasks}

    def ask_ahead(self, trees: Mapping[DecoderState, Tree], allowances: Allowances, rows: int) -> None:
        """For the round after the one that verifies `trees`."""
        pool = self._pool
        for drafter, states in self._by_drafter(s for s in trees if self._is_abreast(s) and pool.depth_left(s) > 1):
            if pool.drafts_ahead(drafter) and (verdicts := self._ahead.verdicts(len(states))):
                aheads = {s: Ahead(tree=trees[s], verdicts=verdicts, room=pool.depth_left(s)) for s in states}
                tasks = {state: self._task(state, allowances[state], ahead) for state, ahead in aheads.items()}
                self._ahead_orders.append(self._place(drafter, tasks, self._patience(tasks, rows), self._ahead.keep))

    async def take_hits(self, allowances: Allowances) -> dict[DecoderState, Proposal]:
        """Of the proposals that were made ahead, those for the verdicts that came."""
        orders, self._ahead_orders, started = self._ahead_orders, [], time.monotonic()
        for order in orders:
            if requests := len(order.tasks):
                in_turn = self._drafting_cost(order.tasks)
                await _wait([order], order.time_left)
                self._ahead.learn(requests, time.monotonic() - started if order.done.is_set() else math.inf, in_turn)
        hits = {s: proposal for s, a in allowances.items() if (proposal := self._ahead.take(s, a.max_len))}
        self._held |= {state: (len(state.tokens), proposal) for state, proposal in hits.items()}
        return hits

    def catch_up(self, behind: Iterable[DecoderState]) -> None:
        """Have each drafter read one chunk of what it lacks. A round waits for that only if it is short."""
        for drafter, states in self._by_drafter(behind):
            tasks, rows, most = {}, 0, self._settings.catch_up_chunk
            for state in states:
                if rows < most and drafter.cache.reserve(state, len(state.tokens)):
                    start, backlog = drafter.cache.computed(state), drafter.hidden_states.backlog(state)
                    end = len(state.tokens) if backlog else min(len(state.tokens) - 1, start + most - rows)
                    if end > start:
                        tasks[state] = ProposeTask(sequence=SequenceUpdate(end=end), width=1)
                        rows += backlog or end - start
            if tasks:
                cost = self._adaptive.catch_up_cost(rows)
                patience = 2 * cost if 2 * cost < self._adaptive.verify_cost(1) else 0  # or a plain round is quicker
                if patience or not drafter.has_queue:  # it would go in the same call as a draft, and hold that up
                    self._place(drafter, tasks, patience, partial(self._on_caught_up, rows, self._probes.due in tasks))

    def is_coming(self, state: DecoderState, was_asked: bool) -> bool:
        """Whether waiting would bring a proposal: not if the drafter is down, or has no pages for it."""
        drafter = self._pool.of(state)
        is_pending = any(state in order.tasks for order in drafter.orders)
        is_next = not was_asked and (bool(drafter.orders) or self._is_abreast(state))
        return drafter.client.ready and (is_pending or is_next)

    async def pause(self, states: Iterable[DecoderState]) -> None:
        """Until these requests' drafters are free, but only briefly, since other requests may arrive."""
        await _wait([order for state in states for order in self._pool.of(state).orders], _JITTER)

    def _is_abreast(self, state: DecoderState) -> bool:
        return self._pool.of(state).lag(state) <= self._settings.max_inline_lag

    def _by_drafter(self, states: Iterable[DecoderState]) -> list[tuple[SharedDrafter, Collection[DecoderState]]]:
        """Without the drafters that take no order now. New sequences beyond one call's worth are left for later."""
        groups: defaultdict[SharedDrafter, list[DecoderState]] = defaultdict(list)
        new_bytes = 0
        for state in states:
            drafter = self._pool.of(state)
            if state in drafter.cache or new_bytes < NEW_SEQUENCE_BYTES:
                groups[drafter].append(state)
                new_bytes += 0 if state in drafter.cache else state.size
        return [(drafter, group) for drafter, group in groups.items() if drafter.takes(group)]

    def _task(self, state: DecoderState, allowance: Allowance, ahead: Ahead | None = None) -> ProposeTask:
        width, max_nodes = self._settings.shape(state.request, allowance.max_len, is_ahead=ahead is not None)
        return ProposeTask(
            sequence=SequenceUpdate(end=len(state.tokens)),
            max_len=allowance.max_len,
            floors=allowance.floors,
            repeatable=state.request.draft_len is not None,
            width=width,
            max_nodes=max_nodes,
            scratch_depth=min(self._settings.max_draft_len, self._pool.depth_left(state)),
            ahead=ahead,
        )

    def _drafting_cost(self, tasks: Mapping[DecoderState, ProposeTask]) -> float:
        """In seconds, if the drafter takes every step that it may."""
        steps = max(min(task.max_len, len(task.floors) or task.max_len) for task in tasks.values())
        return steps * self._adaptive.step_cost(len(tasks))

    def _patience(self, tasks: Mapping[DecoderState, ProposeTask], rows: int) -> float:
        return 2 * self._drafting_cost(tasks) + self._adaptive.verify_cost(rows) + _JITTER

    def _place(
        self,
        drafter: SharedDrafter,
        tasks: dict[DecoderState, ProposeTask],
        patience: float,
        on_delivery: Callable[[Delivery], None],
    ) -> Order:
        order = Order(tasks, self._adaptive.hit_rates, patience, on_delivery)
        drafter.place(order)
        return order

    def _on_drafts(self, is_probe: bool, delivery: Delivery) -> None:
        self._held |= {state: (task.sequence.end, proposal) for state, (task, proposal) in delivery.proposals.items()}
        self._adaptive.step_cost.observe(len(delivery.proposals), delivery.seconds / max(delivery.steps, 1))
        self._probes.credit -= delivery.seconds * is_probe

    def _on_caught_up(self, rows: int, is_probe: bool, delivery: Delivery) -> None:
        self._adaptive.catch_up_cost.observe(rows, delivery.seconds)
        self._probes.credit -= delivery.seconds * is_probe


async def _wait(orders: Iterable[Order], seconds: float) -> None:
    if pending := [order for order in orders if not order.done.is_set()]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for order in pending:
                    await order.done.wait()
