"""Fetching proposals for one target's requests from their drafters, in turn or ahead, without ever waiting long."""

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
from outrider.cluster.speculation.draft_length import Budgets, DraftBudget, DraftLengthController
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_tasks import CATCH_UP, task_for
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.shared_drafter import Answer, DraftJob, DraftResult, Order, Orders, SharedDrafter
from outrider.cluster.speculation.verify_cost import PassShape
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import Ahead

_JITTER = 0.02  # seconds, by which any call may be late for no reason


class ProposalFetcher:
    def __init__(self, pool: DraftPool, controller: DraftLengthController, probes: Probes) -> None:
        """It tells `controller` and `probes` how long each job has taken."""
        self._pool, self._settings, self._controller, self._probes = pool, pool.settings, controller, probes
        self.last_verdicts_at = math.inf  # on the monotonic clock
        self._ahead = DraftAhead()
        self._ahead_jobs: list[DraftJob] = []
        self._received: dict[DecoderState, Answer] = {}

    def current(self, states: Iterable[DecoderState]) -> dict[DecoderState, FlatTree]:
        """The proposals that continue these sequences as they are now. One that came too late is left out.

        Each is cut to the nodes that the target's memory is sized for.
        """
        received, most = self._received, self._settings.max_nodes + self._settings.scratch_nodes
        return {
            state: answer.tree.first(most)
            for state in states
            if (answer := received.get(state)) and answer.length == len(state.tokens)
        }

    def forget(self, state: DecoderState) -> None:
        self._received.pop(state, None)
        self._ahead.forget(state)

    async def ask(self, budgets: Budgets, shape: PassShape) -> set[DecoderState]:
        """Ask for the proposals that a round of this shape still lacks, and wait for them until they are late.

        Returns the requests that were asked for. A drafter that is busy or behind is not asked.
        """
        lacking = [state for state in budgets if not self._has_proposal(state)]
        jobs, most_lag = [], self._settings.max_inline_lag
        for drafter, states in self._by_drafter(lacking, most_lag):
            orders = {state: self._order(state, budgets[state]) for state in states}
            is_probe = self._probes.due in states
            on_drafts = partial(self._on_drafts, shape.sequences, is_probe)
            jobs.append(self._submit(drafter, orders, self._timeout(orders, shape), on_drafts))
            if is_probe:
                self._probes.start()
        await _wait(jobs, max((job.time_left for job in jobs), default=0))
        return {state for job in jobs for state in job.orders}

    def ask_ahead(self, trees: Mapping[DecoderState, FlatTree], budgets: Budgets, shape: PassShape) -> None:
        """Ask for proposals for the round after the one that verifies `trees`, and do not wait."""
        pool = self._pool
        continuing = (state for state in trees if self.is_caught_up(state) and pool.depth_left(state) > 1)
        for drafter, states in self._by_drafter(continuing):
            if pool.drafts_ahead(drafter) and (verdicts := self._ahead.verdicts(len(states))):
                orders = {}
                for state in states:
                    ahead = Ahead(tree=trees[state].message(), verdicts=verdicts, room=pool.depth_left(state))
                    orders[state] = self._order(state, budgets[state], ahead)
                self._ahead_jobs.append(self._submit(drafter, orders, self._timeout(orders, shape), self._ahead.keep))

    async def take_made_ahead(self, budgets: Budgets, shape: PassShape) -> dict[DecoderState, FlatTree]:
        """Wait for the last round's `ask_ahead`, and return the proposals that were made for the right verdict."""
        jobs, self._ahead_jobs = self._ahead_jobs, []
        started = time.monotonic()
        for job in jobs:
            if requests := len(job.orders):
                in_turn = self._drafting_cost(job.orders, shape)
                await _wait([job], job.time_left)
                waited = time.monotonic() - started if job.done.is_set() else math.inf
                self._ahead.learn(requests, waited, in_turn)
        hits = {}
        for state, budget in budgets.items():
            if proposal := self._ahead.take(state, budget.max_len):
                hits[state] = proposal
                self._received[state] = Answer(len(state.tokens), proposal, {})
        return hits

    def catch_up(self, behind: Iterable[DecoderState]) -> None:
        """Have each drafter read one chunk of the tokens that it lacks, while the target verifies."""
        for drafter, states in self._by_drafter(behind):
            orders, tokens = self._catch_up_orders(drafter, states)
            if not orders:
                continue
            # The next round waits for the job only if that is quicker than decoding without drafts.
            timeout = 2 * self._controller.catch_up_cost(tokens)
            if timeout >= self._controller.verify_cost(PassShape(sequences=1, rows=1)):
                timeout = 0
            # A slow job must not join a queued one, because they would share a call and it would hold up the draft.
            if timeout or not drafter.has_queue:
                self._submit(drafter, orders, timeout, partial(self._on_caught_up, tokens, self._probes.due in orders))

    def is_coming(self, state: DecoderState, was_asked: bool) -> bool:
        """Whether waiting would bring a proposal. It would not if the drafter is down, or has no pages for it."""
        drafter = self._pool.drafter_for(state)
        is_in_a_job = any(state in job.orders for job in drafter.jobs)
        will_be_asked = not was_asked and (bool(drafter.jobs) or self.is_caught_up(state))
        return drafter.client.ready and (is_in_a_job or will_be_asked)

    async def wait_briefly(self, states: Iterable[DecoderState]) -> None:
        """Wait for these requests' drafters to be free, but not for long, since other requests may arrive."""
        await _wait([job for state in states for job in self._pool.drafter_for(state).jobs], _JITTER)

    def _has_proposal(self, state: DecoderState) -> bool:
        answer = self._received.get(state)
        return answer is not None and answer.length == len(state.tokens)

    def is_caught_up(self, state: DecoderState) -> bool:
        return self._pool.drafter_for(state).is_within(state, self._settings.max_inline_lag)

    def _by_drafter(
        self, states: Iterable[DecoderState], most_lag: float = math.inf
    ) -> list[tuple[SharedDrafter, Collection[DecoderState]]]:
        """Group requests by their drafters, leaving out those that lag more, and drafters that accept no job now.

        Sequences that are new to their drafter are bounded in bytes, as at admission. The rest are left for later.
        """
        groups: defaultdict[SharedDrafter, list[DecoderState]] = defaultdict(list)
        new_bytes = 0
        for state in states:
            drafter = self._pool.drafter_for(state)
            if not drafter.is_within(state, most_lag):
                continue
            if state in drafter.cache:
                groups[drafter].append(state)
            elif new_bytes < NEW_SEQUENCE_BYTES:
                groups[drafter].append(state)
                new_bytes += state.size
        return [(drafter, group) for drafter, group in groups.items() if drafter.accepts(group)]

    def _order(self, state: DecoderState, budget: DraftBudget, ahead: Ahead | None = None) -> Order:
        settings = self._settings
        scratch_depth = min(settings.max_draft_len, self._pool.depth_left(state)) if settings.scratch_nodes else 0
        return Order(len(state.tokens), task_for(state.request, budget, settings, scratch_depth, bool(ahead)), ahead)

    def _catch_up_orders(self, drafter: SharedDrafter, states: Iterable[DecoderState]) -> tuple[Orders, int]:
        """Orders for about one chunk of tokens in all, and how many tokens they have."""
        orders: Orders = {}
        tokens, chunk = 0, self._settings.catch_up_chunk
        for state in states:
            if tokens < chunk and drafter.cache.reserve(state, len(state.tokens)):
                start, backlog = drafter.cache.computed(state), drafter.hidden_states.positions(state)
                # A head reads its whole backlog at once. A model leaves the last token for the call that drafts.
                end = len(state.tokens) if backlog else min(len(state.tokens) - 1, start + chunk - tokens)
                if end > start:
                    orders[state] = Order(end, CATCH_UP)
                    tokens += backlog or end - start
        return orders, tokens

    def _drafting_cost(self, orders: Orders, shape: PassShape) -> float:
        """In seconds, if the drafter takes every step that it may."""
        tasks = {id(order.task): order.task for order in orders.values()}.values()
        steps = max(min(task.max_len, len(task.floors) or task.max_len) for task in tasks)
        return self._controller.call_cost(shape.sequences) + steps * self._controller.step_cost(len(orders))

    def _timeout(self, orders: Orders, shape: PassShape) -> float:
        return 2 * self._drafting_cost(orders, shape) + self._controller.verify_cost(shape) + _JITTER

    def _submit(
        self, drafter: SharedDrafter, orders: Orders, timeout: float, on_result: Callable[[DraftResult], None]
    ) -> DraftJob:
        job = DraftJob(orders, self._controller.acceptance.hit_rates, timeout, on_result)
        drafter.submit(job)
        return job

    def _on_drafts(self, batch_size: int, is_probe: bool, result: DraftResult) -> None:
        self._received.update(result.answers)
        requests, seconds = len(result.answers), result.seconds
        self._controller.step_cost.observe(requests, (result.device_seconds or seconds) / max(result.steps, 1))
        if result.device_seconds:  # the target has also waited for the commit and the plan, which otherwise overlap
            seconds = max(seconds, time.monotonic() - self.last_verdicts_at)
            self._controller.call_cost.observe(batch_size, seconds - result.device_seconds)
        if is_probe:
            self._probes.charge(seconds)

    def _on_caught_up(self, tokens: int, is_probe: bool, result: DraftResult) -> None:
        self._controller.catch_up_cost.observe(tokens, result.seconds)
        if is_probe:
            self._probes.charge(result.seconds)


async def _wait(jobs: Iterable[DraftJob], seconds: float) -> None:
    if pending := [job for job in jobs if not job.done.is_set()]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for job in pending:
                    await job.done.wait()
