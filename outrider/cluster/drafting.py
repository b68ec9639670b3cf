"""The propose step of a round. A drafter that is slow, late or dead costs speed only."""

import asyncio
import time
from collections.abc import Mapping

from outrider.cluster.decoder import DecoderState
from outrider.cluster.draft_length import AdaptiveLength, Allowance, one_step
from outrider.cluster.draft_settings import DraftSettings
from outrider.cluster.link import WorkerError, WorkerLink
from outrider.cluster.mirror import Eviction, mirror_of
from outrider.cluster.relay import Relay
from outrider.cluster.scheduler import Plan, Work
from outrider.cluster.trees import candidates, depths, subtree
from outrider.wire.worker_pb2 import Features, Proposal, ProposeRequest, ProposeTask, Tree, Verdict

_PROBE_SHARE = 0.01  # of the target's time, which may go to a drafter that does not pay
_JITTER = 0.02  # seconds


class Drafting:
    """At most one call is with the drafter at a time. A round that finds it busy decodes plainly."""

    def __init__(
        self, link: WorkerLink, settings: DraftSettings, vocab_size: int, eviction: Eviction | None = None
    ) -> None:
        self.link = link
        self.cache = mirror_of(link.epoch, link.info, eviction)
        self._eviction = eviction
        self.settings = settings
        self._vocab_size = vocab_size
        self._adaptive = AdaptiveLength()
        self._relay = Relay()
        self._call: asyncio.Task[None] | None = None
        self._proposals: dict[DecoderState, tuple[int, Proposal]] = {}  # each with the length that it follows
        self._probe: DecoderState | None = None  # a request at length 0 that is due to try the drafter again
        self._probed: DecoderState | None = None  # the one that last did, until its guess is judged
        self._probe_credit = 0.0  # seconds

    async def propose(self, plan: Plan) -> dict[Work, Tree]:
        """A tree for each of the round's works. One with a fixed length sits out until the drafter has served it."""
        if self.link.ready and self.cache.epoch != self.link.epoch and (not self._call or self._call.done()):
            self.cache = mirror_of(self.link.epoch, self.link.info, self._eviction)
        limits = {work.state: self._limit(work.state) for work in plan if work.may_draft}
        lengths = {state: self.settings.given_length(state.request, len(plan)) for state in limits}
        given = {state: Allowance(min(n, limits[state])) for state, n in lengths.items() if n and limits[state]}
        free = {state: limit for state, limit in limits.items() if lengths[state] is None and limit}
        rows = sum(work.end - work.start for work in plan) + sum(a.max_len for a in given.values())
        chosen = self._adaptive.plan(free, rows)
        allowances = {**given, **chosen.allowances}
        if self._probe not in free:
            self._probe = next((s for s in free if s not in allowances), None) if self._probe_credit > 0 else None
        if self._probe:
            allowances.setdefault(self._probe, one_step(free[self._probe]))

        behind = {state for state in allowances if self._lag(state) > self.settings.small_lag}
        asking = {s: allowance for s, allowance in allowances.items() if s not in behind and not self._proposal(s)}
        await self._draft(asking, self._patience(asking, rows))
        self._follow(plan)

        proposals = {state: proposal for state in limits if (proposal := self._proposal(state))}
        trees = {state: proposal.tree for state, proposal in proposals.items() if state in given}
        trees |= self._adaptive.trim({s: p for s, p in proposals.items() if s in free}, rows, chosen.speed)
        unserved = [state for state in given if state.request.draft_len and state not in trees and self.link.ready]
        out = {s for s in unserved if not self._is_free() or (s in behind and self._lag(s) <= self.settings.small_lag)}
        if len(out) == len(plan) and self._call:
            await asyncio.wait([self._call], timeout=_JITTER)  # briefly, since other requests may arrive
        return {work: trees.get(work.state, Tree()) for work in plan if work.state not in out}

    def features(self, work: Work) -> Features | None:
        """The hidden states to ask the target for."""
        features = self.link.info.features
        is_read = features.layers and (work.decodes or not features.newest_only)
        return features if is_read and self.settings.cap(work.state.request) else None

    def overhear(self, state: DecoderState, verdict: Verdict) -> None:
        self._relay.keep(state, verdict, 1 if self.link.info.features.newest_only else 4 * self.settings.catch_up_chunk)

    def learn(self, trees: Mapping[Work, Tree], seconds: float) -> None:
        """After the commit: the target took `seconds` to verify these."""
        rows = sum(work.end - work.start + len(tree.tokens) for work, tree in trees.items())
        self._adaptive.verify_cost.observe(rows, seconds)
        self._probe_credit = min(self._probe_credit, 0) + _PROBE_SHARE * seconds  # debt carries over; savings do not
        for work, tree in trees.items():
            length, proposal = self._proposals.pop(work.state, (0, None))
            committed = work.state.tokens[work.end :]
            if work.may_draft and self.settings.cap(work.state.request):
                self._adaptive.learn(work.state, proposal if length == work.end else None, committed)
            if work.state is self._probed:  # a probe that hit has paid its way, or some of it
                self._probe_credit += self._adaptive.saving(rows, len(tree.tokens), max(0, len(committed) - 1))
                self._probed = None

    def release(self, state: DecoderState) -> None:
        self.cache.release(state)
        self._adaptive.forget(state)
        self._relay.forget(state)
        self._proposals.pop(state, None)
        if self._probe is state:
            self._probe = None

    async def close(self) -> None:
        if self._call:
            self._call.cancel()
            await asyncio.wait([self._call])

    def _room(self, state: DecoderState) -> int:
        """A draft leaves room for the target's own token, and stays within the drafter's context."""
        room = min(state.request.max_tokens - state.output_len - 1, self.link.info.max_len - len(state.tokens))
        return max(0, min(self.settings.max_draft_len, room))

    def _limit(self, state: DecoderState) -> int:
        return min(self.settings.cap(state.request), self._room(state))

    def _patience(self, allowances: Mapping[DecoderState, Allowance], rows: int) -> float:
        steps = max((allowance.steps for allowance in allowances.values()), default=0)
        return 2 * steps * self._adaptive.step_cost(len(allowances)) + self._adaptive.verify_cost(rows) + _JITTER

    def _is_free(self) -> bool:
        if not self.link.ready or (self._call and not self._call.done()):
            return False
        if self._call:
            self._call.result()  # a bug in a call that nobody waited for must not pass unseen
        return self.cache.epoch == self.link.epoch

    def _lag(self, state: DecoderState) -> int:
        return max(len(state.tokens) - self.cache.computed(state), self._relay.backlog(state))

    def _proposal(self, state: DecoderState) -> Proposal | None:
        length, proposal = self._proposals.get(state, (0, None))
        return proposal if length == len(state.tokens) else None

    async def _draft(self, allowances: Mapping[DecoderState, Allowance], patience: float) -> None:
        if not allowances or not self._is_free():
            return
        tasks = {
            state: self._task(state, len(state.tokens), allowance)
            for state, allowance in allowances.items()
            if self.cache.reserve(
                state, len(state.tokens) + self.settings.shape(state.request, allowance.max_len)[1] - 1
            )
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
            if (limit := self._limit(work.state)) and self._lag(work.state) > (
                self.settings.small_lag if work.may_draft else 1
            ):
                behind[work.state] = limit
        lengths = {state: self.settings.given_length(state.request, len(plan)) for state in behind}
        lags = {state: self._lag(state) for state in behind if lengths[state] is None}
        paying = self._adaptive.worth_catching_up(lags, behind, len(plan))
        probe = self._probe if self._probe_credit > 0 else None
        self._catch_up([state for state in behind if lengths[state] or state in paying or state is probe])

    def _catch_up(self, states: list[DecoderState]) -> None:
        """Start a call that drafts nothing."""
        if not states or not self._is_free():
            return
        tasks, budget = {}, self.settings.catch_up_chunk
        for state in states:
            if budget > 0 and self.cache.reserve(state, len(state.tokens)):
                start = self.cache.computed(state)
                end = len(state.tokens) if self._relay.backlog(state) else min(len(state.tokens) - 1, start + budget)
                if end > start:
                    tasks[state] = self._task(state, end, Allowance(0))
                    budget -= _rows(tasks[state])
        if tasks:
            self._start(tasks)

    def _task(self, state: DecoderState, end: int, allowance: Allowance) -> ProposeTask:
        width, max_nodes = self.settings.shape(state.request, allowance.max_len)
        task = ProposeTask(
            sequence=self.cache.update(state, end),
            max_len=allowance.max_len,
            floors=allowance.floors,
            repeatable=state.request.draft_len is not None,
            width=width,
            max_nodes=max_nodes,
            scratch_depth=self._room(state) if allowance.max_len else 0,
        )
        self._relay.hand_over(state, task)
        return task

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
        if any(task.max_len for task in request.tasks):
            self._adaptive.step_cost.observe(len(states), seconds / max(reply.steps, 1))
        else:
            self._adaptive.catch_up_cost.observe(sum(map(_rows, request.tasks)), seconds)
        if is_probe:
            self._probe_credit -= seconds

    def _is_sound(self, proposal: Proposal, task: ProposeTask, request: ProposeRequest) -> bool:
        """What would crash the target must stop here."""
        tree = proposal.tree
        return (
            proposal.stored <= len(proposal.bands) == len(tree.tokens) - tree.scratch
            and len(tree.tokens) == len(tree.parents)
            and all(
                parent == i or (parent < i and not self.settings.chains_only) for i, parent in enumerate(tree.parents)
            )
            and max(depths(candidates(tree))) <= task.max_len
            and max(depths(tree)) <= task.scratch_depth
            and max(tree.tokens, default=0) < self._vocab_size
            and max(proposal.bands, default=0) < len(request.hit_rates)
        )


def _rows(task: ProposeTask) -> int:
    """How many the drafter computes to catch up."""
    return sum(states.positions for states in task.hidden_states) or task.sequence.end - task.sequence.rewind.keep
