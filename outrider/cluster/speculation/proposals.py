"""Fetching proposals for one target's requests from their drafters, in turn or ahead, without ever waiting long."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.kv_cache_manager import NEW_SEQUENCE_BYTES
from outrider.cluster.speculation.draft_ahead import DraftAhead
from outrider.cluster.speculation.draft_length import Budgets, DraftBudget, DraftLengthController
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.shared_drafter import DraftJob, DraftResult, SharedDrafter, Tasks
from outrider.cluster.speculation.verify_cost import PassShape
from outrider.wire.worker_pb2 import Ahead, Proposal, ProposeTask, SequenceUpdate, Tree

_JITTER = 0.02  # seconds, by which any call may be late for no reason


class _Received(NamedTuple):
    length: int  # of the sequence that the proposal continues
    proposal: Proposal


class ProposalFetcher:
    def __init__(self, pool: DraftPool, controller: DraftLengthController, probes: Probes) -> None:
        """It tells `controller` and `probes` how long each job has taken."""
        self._pool, self._settings, self._controller, self._probes = pool, pool.settings, controller, probes
        self._ahead = DraftAhead()
        self._ahead_jobs: list[DraftJob] = []
        self._received: dict[DecoderState, _Received] = {}

    def current(self, states: Iterable[DecoderState]) -> dict[DecoderState, Proposal]:
        """The proposals that continue these sequences as they are now. One that came too late is left out."""
        return {state: self._received[state].proposal for state in states if self._has_proposal(state)}

    def pop(self, state: DecoderState, length: int) -> Proposal | None:
        """The proposal that continued the sequence's first `length` tokens, if there was one."""
        received = self._received.pop(state, None)
        return received.proposal if received and received.length == length else None

    def forget(self, state: DecoderState) -> None:
        self._received.pop(state, None)
        self._ahead.forget(state)

    async def ask(self, budgets: Budgets, shape: PassShape) -> set[DecoderState]:
        """Ask for the proposals that a round of this shape still lacks, and wait for them until they are late.

        Returns the requests that were asked for. A drafter that is busy or behind is not asked.
        """
        lacking = (state for state in budgets if not self._has_proposal(state) and self._is_caught_up(state))
        jobs = []
        for drafter, states in self._by_drafter(lacking):
            tasks = {state: self._task(state, budgets[state]) for state in states}
            is_probe = self._probes.due in states
            jobs.append(self._submit(drafter, tasks, self._timeout(tasks, shape), partial(self._on_drafts, is_probe)))
            if is_probe:
                self._probes.start()
        await _wait(jobs, max((job.time_left for job in jobs), default=0))
        return {state for job in jobs for state in job.tasks}

    def ask_ahead(self, trees: Mapping[DecoderState, Tree], budgets: Budgets, shape: PassShape) -> None:
        """Ask for proposals for the round after the one that verifies `trees`, and do not wait."""
        pool = self._pool
        continuing = (state for state in trees if self._is_caught_up(state) and pool.depth_left(state) > 1)
        for drafter, states in self._by_drafter(continuing):
            if pool.drafts_ahead(drafter) and (verdicts := self._ahead.verdicts(len(states))):
                tasks = {}
                for state in states:
                    ahead = Ahead(tree=trees[state], verdicts=verdicts, room=pool.depth_left(state))
                    tasks[state] = self._task(state, budgets[state], ahead)
                self._ahead_jobs.append(self._submit(drafter, tasks, self._timeout(tasks, shape), self._ahead.keep))

    async def take_made_ahead(self, budgets: Budgets) -> dict[DecoderState, Proposal]:
        """Wait for the last round's `ask_ahead`, and return the proposals that were made for the right verdict."""
        jobs, self._ahead_jobs = self._ahead_jobs, []
        started = time.monotonic()
        for job in jobs:
            if requests := len(job.tasks):
                in_turn = self._drafting_cost(job.tasks)
                await _wait([job], job.time_left)
                waited = time.monotonic() - started if job.done.is_set() else math.inf
                self._ahead.learn(requests, waited, in_turn)
        hits = {}
        for state, budget in budgets.items():
            if proposal := self._ahead.take(state, budget.max_len):
                hits[state] = proposal
                self._received[state] = _Received(len(state.tokens), proposal)
        return hits

    def catch_up(self, behind: Iterable[DecoderState]) -> None:
        """Have each drafter read one chunk of the tokens that it lacks, while the target verifies."""
        for drafter, states in self._by_drafter(behind):
            tasks, tokens = self._catch_up_tasks(drafter, states)
            if not tasks:
                continue
            # The next round waits for the job only if that is quicker than decoding without drafts.
            timeout = 2 * self._controller.catch_up_cost(tokens)
            if timeout >= self._controller.verify_cost(PassShape(sequences=1, rows=1)):
                timeout = 0
            # A slow job must not join a queued one, because they would share a call and it would hold up the draft.
            if timeout or not drafter.has_queue:
                self._submit(drafter, tasks, timeout, partial(self._on_caught_up, tokens, self._probes.due in tasks))

    def is_coming(self, state: DecoderState, was_asked: bool) -> bool:
        """Whether waiting would bring a proposal. It would not if the drafter is down, or has no pages for it."""
        drafter = self._pool.drafter_for(state)
        is_in_a_job = any(state in job.tasks for job in drafter.jobs)
        will_be_asked = not was_asked and (bool(drafter.jobs) or self._is_caught_up(state))
        return drafter.client.ready and (is_in_a_job or will_be_asked)

    async def wait_briefly(self, states: Iterable[DecoderState]) -> None:
        """Wait for these requests' drafters to be free, but not for long, since other requests may arrive."""
        await _wait([job for state in states for job in self._pool.drafter_for(state).jobs], _JITTER)

    def _has_proposal(self, state: DecoderState) -> bool:
        return state in self._received and self._received[state].length == len(state.tokens)

    def _is_caught_up(self, state: DecoderState) -> bool:
        return self._pool.drafter_for(state).lag(state) <= self._settings.max_inline_lag

    def _by_drafter(self, states: Iterable[DecoderState]) -> list[tuple[SharedDrafter, Collection[DecoderState]]]:
        """Group requests by their drafters, leaving out the drafters that accept no job now.

        Sequences that are new to their drafter are bounded in bytes, as at admission. The rest are left for later.
        """
        groups: defaultdict[SharedDrafter, list[DecoderState]] = defaultdict(list)
        new_bytes = 0
        for state in states:
            drafter = self._pool.drafter_for(state)
            if state in drafter.cache:
                groups[drafter].append(state)
            elif new_bytes < NEW_SEQUENCE_BYTES:
                groups[drafter].append(state)
                new_bytes += state.size
        return [(drafter, group) for drafter, group in groups.items() if drafter.accepts(group)]

    def _task(self, state: DecoderState, budget: DraftBudget, ahead: Ahead | None = None) -> ProposeTask:
        width, max_nodes = self._settings.tree_shape(state.request, budget.max_len, is_ahead=ahead is not None)
        return ProposeTask(
            sequence=SequenceUpdate(end=len(state.tokens)),
            max_len=budget.max_len,
            floors=budget.floors,
            repeatable=state.request.draft_len is not None,
            width=width,
            max_nodes=max_nodes,
            scratch_depth=min(self._settings.max_draft_len, self._pool.depth_left(state)),
            ahead=ahead,
        )

    def _catch_up_tasks(self, drafter: SharedDrafter, states: Iterable[DecoderState]) -> tuple[Tasks, int]:
        """Tasks for about one chunk of tokens in all, and how many tokens they have."""
        tasks: Tasks = {}
        tokens, chunk = 0, self._settings.catch_up_chunk
        for state in states:
            if tokens < chunk and drafter.cache.reserve(state, len(state.tokens)):
                start, backlog = drafter.cache.computed(state), drafter.hidden_states.backlog(state)
                # A head reads its whole backlog at once. A model leaves the last token for the call that drafts.
                end = len(state.tokens) if backlog else min(len(state.tokens) - 1, start + chunk - tokens)
                if end > start:
                    tasks[state] = ProposeTask(sequence=SequenceUpdate(end=end), width=1)
                    tokens += backlog or end - start
        return tasks, tokens

    def _drafting_cost(self, tasks: Tasks) -> float:
        """In seconds, if the drafter takes every step that it may."""
        steps = max(min(task.max_len, len(task.floors) or task.max_len) for task in tasks.values())
        return steps * self._controller.step_cost(len(tasks))

    def _timeout(self, tasks: Tasks, shape: PassShape) -> float:
        return 2 * self._drafting_cost(tasks) + self._controller.verify_cost(shape) + _JITTER

    def _submit(
        self, drafter: SharedDrafter, tasks: Tasks, timeout: float, on_result: Callable[[DraftResult], None]
    ) -> DraftJob:
        job = DraftJob(tasks, self._controller.acceptance.hit_rates, timeout, on_result)
        drafter.submit(job)
        return job

    def _on_drafts(self, is_probe: bool, result: DraftResult) -> None:
        for state, (task, proposal) in result.proposals.items():
            self._received[state] = _Received(task.sequence.end, proposal)
        self._controller.step_cost.observe(len(result.proposals), result.seconds / max(result.steps, 1))
        if is_probe:
            self._probes.charge(result.seconds)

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
