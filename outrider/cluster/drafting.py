"""The propose step of a round. A drafter that is slow, late or dead costs speed only."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from outrider.cluster.decoder import DecoderState
from outrider.cluster.draft_length import AdaptiveLength, Allowance
from outrider.cluster.link import WorkerError, WorkerLink
from outrider.cluster.mirror import CacheMirror, Eviction
from outrider.cluster.scheduler import Plan, Work
from outrider.cluster.trees import depths, subtree
from outrider.config import Schedule
from outrider.wire.worker_pb2 import Proposal, ProposeRequest, ProposeTask, Tree

SMALL_LAG = 16  # tokens that the drafter may catch up on while a round waits for it
_PROBE_SHARE = 0.01  # of the target's time, which may go to a drafter that does not pay
_JITTER = 0.02  # seconds


@dataclass(frozen=True)
class DraftSettings:
    max_draft_len: int = 8
    schedule: Schedule | None = None
    catch_up_chunk: int = 128  # tokens in one call


class Drafting:
    """At most one call is with the drafter at a time. A round that finds it busy decodes plainly."""

    def __init__(
        self, link: WorkerLink, settings: DraftSettings, vocab_size: int, eviction: Eviction | None = None
    ) -> None:
        self.link = link
        self.cache = CacheMirror(link.epoch, link.info.pages, eviction)
        self._eviction = eviction
        self._settings = settings
        self._vocab_size = vocab_size
        self._adaptive = AdaptiveLength()
        self._call: asyncio.Task[None] | None = None
        self._proposals: dict[DecoderState, tuple[int, Proposal]] = {}  # each with the length that it follows
        self._probe: DecoderState | None = None  # a request at length 0 that is due to try the drafter again
        self._probed: DecoderState | None = None  # the one that last did, until its guess is judged
        self._probe_credit = 0.0  # seconds

    async def propose(self, plan: Plan) -> dict[Work, Tree]:
        """A tree for each of the round's works. One with a fixed length sits out until the drafter has served it."""
        if self.link.ready and self.cache.epoch != self.link.epoch and (not self._call or self._call.done()):
            self.cache = CacheMirror(self.link.epoch, self.link.info.pages, self._eviction)
        limits = {work.state: self._limit(work.state) for work in plan if work.may_draft}
        lengths = {state: self._given_length(state, len(plan)) for state in limits}
        given = {state: Allowance(min(n, limits[state])) for state, n in lengths.items() if n and limits[state]}
        free = {state: limit for state, limit in limits.items() if lengths[state] is None and limit}
        rows = sum(work.end - work.start for work in plan) + sum(a.max_len for a in given.values())
        chosen = self._adaptive.plan(free, rows)
        allowances = {**given, **chosen.allowances}
        if self._probe not in free:
            self._probe = next((s for s in free if s not in allowances), None) if self._probe_credit > 0 else None
        if self._probe:
            allowances.setdefault(self._probe, Allowance(1))

        behind = {state for state in allowances if self._lag(state) > SMALL_LAG}
        asking = {s: allowance for s, allowance in allowances.items() if s not in behind and not self._proposal(s)}
        await self._draft(asking, self._patience(asking, rows))
        self._follow(plan)

        proposals = {state: proposal for state in limits if (proposal := self._proposal(state))}
        trees = {state: proposal.tree for state, proposal in proposals.items() if state in given}
        trees |= self._adaptive.trim({s: p for s, p in proposals.items() if s in free}, rows, chosen.speed)
        unserved = [state for state in given if state.request.draft_len and state not in trees and self.link.ready]
        out = {s for s in unserved if not self._is_free() or (s in behind and self._lag(s) <= SMALL_LAG)}
        if len(out) == len(plan) and self._call:
            await asyncio.wait([self._call], timeout=_JITTER)  # briefly, since other requests may arrive
        return {work: trees.get(work.state, Tree()) for work in plan if work.state not in out}

    def learn(self, trees: Mapping[Work, Tree], seconds: float) -> None:
        """After the commit: the target took `seconds` to verify these."""
        rows = sum(work.end - work.start + len(tree.tokens) for work, tree in trees.items())
        self._adaptive.verify_cost.observe(rows, seconds)
        self._probe_credit = min(self._probe_credit, 0) + _PROBE_SHARE * seconds  # debt carries over; savings do not
        for work in trees:
            length, proposal = self._proposals.pop(work.state, (0, Proposal()))
            if work.may_draft:
                judged = proposal if length == work.end else Proposal()
                self._adaptive.learn(work.state, judged, work.state.tokens[work.end :])
            if work.state is self._probed:  # a probe that hit has paid its way, or some of it
                self._probe_credit += self._adaptive.saving(rows) * (len(work.state.tokens) > work.end + 1)
                self._probed = None

    def release(self, state: DecoderState) -> None:
        self.cache.release(state)
        self._adaptive.forget(state)
        self._proposals.pop(state, None)
        if self._probe is state:
            self._probe = None

    async def close(self) -> None:
        if self._call:
            self._call.cancel()
            await asyncio.wait([self._call])

    def _limit(self, state: DecoderState) -> int:
        """A draft leaves room for the target's own token, and stays within the drafter's context."""
        request = state.request
        cap = self._settings.max_draft_len if request.max_draft_len is None else request.max_draft_len
        room = min(request.max_tokens - state.output_len - 1, self.link.info.max_len - len(state.tokens))
        return max(0, min(self._settings.max_draft_len, cap, room))

    def _given_length(self, state: DecoderState, batch_size: int) -> int | None:
        if state.request.draft_len is not None:
            return state.request.draft_len
        return self._settings.schedule(batch_size) if self._settings.schedule else None

    def _patience(self, allowances: Mapping[DecoderState, Allowance], rows: int) -> float:
        steps = max((allowance.max_len for allowance in allowances.values()), default=0)
        return 2 * steps * self._adaptive.step_cost(len(allowances)) + self._adaptive.verify_cost(rows) + _JITTER

    def _is_free(self) -> bool:
        if not self.link.ready or (self._call and not self._call.done()):
            return False
        if self._call:
            self._call.result()  # a bug in a call that nobody waited for must not pass unseen
        return self.cache.epoch == self.link.epoch

    def _lag(self, state: DecoderState) -> int:
        return len(state.tokens) - self.cache.computed(state)

    def _proposal(self, state: DecoderState) -> Proposal | None:
        length, proposal = self._proposals.get(state, (0, None))
        return proposal if length == len(state.tokens) else None

    async def _draft(self, allowances: Mapping[DecoderState, Allowance], patience: float) -> None:
        if not allowances or not self._is_free():
            return
        tasks = {
            state: self._task(state, len(state.tokens), allowance)
            for state, allowance in allowances.items()
            if self.cache.reserve(state, len(state.tokens) + allowance.max_len - 1)
        }
        if not tasks:
            return
        call = self._start(tasks)
        if self._probe in tasks:
            self._probe, self._probed = None, self._probe
        await asyncio.wait([call], timeout=patience)

    def _follow(self, plan: Plan) -> None:
        """While the target works, let the drafter catch up on the requests that are going to need it."""
        behind = {}
        for work in plan:
            if (limit := self._limit(work.state)) and self._lag(work.state) > (SMALL_LAG if work.may_draft else 1):
                behind[work.state] = limit
        lengths = {state: self._given_length(state, len(plan)) for state in behind}
        lags = {state: self._lag(state) for state in behind if lengths[state] is None}
        paying = self._adaptive.worth_catching_up(lags, behind, len(plan))
        probe = self._probe if self._probe_credit > 0 else None
        self._catch_up([state for state in behind if lengths[state] or state in paying or state is probe])

    def _catch_up(self, states: list[DecoderState]) -> None:
        """Start a call that drafts nothing."""
        if not states or not self._is_free():
            return
        tasks, budget = {}, self._settings.catch_up_chunk
        for state in states:
            if budget and self.cache.reserve(state, len(state.tokens)):
                start = self.cache.computed(state)
                if (end := min(len(state.tokens) - 1, start + budget)) > start:
                    tasks[state] = self._task(state, end, Allowance(0))
                    budget -= end - start
        if tasks:
            self._start(tasks)

    def _task(self, state: DecoderState, end: int, allowance: Allowance) -> ProposeTask:
        return ProposeTask(
            sequence=self.cache.update(state, end),
            max_len=allowance.max_len,
            floors=allowance.floors,
            shortcut=state.request.draft_len is None,
        )

    def _start(self, tasks: Mapping[DecoderState, ProposeTask]) -> asyncio.Task[None]:
        hit_rates = self._adaptive.hit_rates()
        request = ProposeRequest(call=self.cache.next_call(), tasks=tasks.values(), hit_rates=hit_rates)
        self._call = asyncio.create_task(self._exchange(list(tasks), request, is_probe=self._probe in tasks))
        return self._call

    async def _exchange(self, states: list[DecoderState], request: ProposeRequest, is_probe: bool) -> None:
        """Runs to its end even if the round has stopped waiting, because the drafter's cache has moved on."""
        started = time.monotonic()
        try:
            reply = await self.link.propose(request)
        except WorkerError:
            return
        seconds, proposals = time.monotonic() - started, reply.proposals
        if len(proposals) != len(states) or not all(
            self._is_sound(p, t, request) for p, t in zip(proposals, request.tasks, strict=True)
        ):
            self.link.fail("it sent a malformed proposal")
            return
        for state, task, proposal in zip(states, request.tasks, proposals, strict=True):
            self.cache.acknowledge(state, task.sequence.end, subtree(proposal.tree, range(1, proposal.stored + 1)))
            if task.max_len and state in self.cache:
                self._proposals[state] = task.sequence.end, proposal
        if reply.steps and any(task.max_len for task in request.tasks):
            self._adaptive.step_cost.observe(len(states), seconds / reply.steps)
        else:
            rows = sum(task.sequence.end - task.sequence.rewind.keep for task in request.tasks)
            self._adaptive.catch_up_cost.observe(rows, seconds)
        if is_probe:
            self._probe_credit -= seconds

    def _is_sound(self, proposal: Proposal, task: ProposeTask, request: ProposeRequest) -> bool:
        """What would crash the target must stop here."""
        tree = proposal.tree
        return (
            max(proposal.stored, tree.scratch) <= len(tree.tokens) == len(tree.parents) == len(proposal.bands)
            and all(parent <= index for index, parent in enumerate(tree.parents))
            and max(depths(tree)) <= task.max_len
            and max(tree.tokens, default=0) < self._vocab_size
            and max(proposal.bands, default=0) < len(request.hit_rates)
        )
