"""One target's round loop: plan, propose, verify, commit.

Where it can, the loop sends a round before it has the verdicts of the last. The target then goes from one pass straight
to the next, while the coordinator commits and streams the one and plans the other.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from outrider.cluster.call_stream import PendingCall, UnsentError, WorkerError
from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.outcome import Outcome, outcomes_of
from outrider.cluster.requests.publisher import Publisher
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.cluster.scheduling.scheduler import CRASHES_UNTIL_ALONE, Limits, Scheduler, Work
from outrider.cluster.speculation.drafting import Drafting, Drafts
from outrider.cluster.worker_client import WorkerClient
from outrider.errors import RequestError
from outrider.wire.worker_pb2 import VerifyReply, VerifyRequest, VerifyTask

log = logging.getLogger(__name__)

# A round is planned only about this long before the last should end, so that a request which arrives meanwhile need
# not wait for both. Being late costs more on a GPU, which then stands idle while the host's cores work.
_CPU_LEAD_SECONDS, _GPU_LEAD_SECONDS = 0.01, 0.05


class _Sent(NamedTuple):
    """A round that the target has yet to answer."""

    drafts: Drafts
    call: PendingCall[VerifyReply]


class Replica:
    def __init__(
        self, client: WorkerClient, drafting: Drafting, limits: Limits, metrics: Metrics, overlap: bool = True
    ) -> None:
        self.client = client
        self._drafting = drafting
        self._limits = limits
        self._metrics = metrics
        self._overlap = overlap
        self.scheduler = Scheduler(limits, self._blank_cache(), drafting.release)
        self._in_flight: _Sent | None = None
        self._publisher = Publisher()
        self._wakeup = asyncio.Event()
        client.listeners.append(self._wakeup.set)

    async def _round(self) -> None:
        """Start a round. If the last one is still in flight, commit it while the target works on this one."""
        scheduler, timing, last = self.scheduler, self._metrics.timing, self._in_flight
        with timing("plan"):
            plan = scheduler.plan(last.drafts.most_new_tokens if last else None)
            plan = sorted(plan, key=attrgetter("is_step"))  # a call lists its steps last

        with timing("propose"):
            drafts = await self._drafting.propose(plan, scheduler, overlaps=last is not None)

        self._in_flight = _Sent(drafts, await self._verify(drafts)) if drafts.works else None
        if last:
            await self._commit(last)
        if self._in_flight:
            await self._wait_until_nearly_done(self._in_flight)
        elif not last:
            await asyncio.sleep(0)

    async def _verify(self, drafts: Drafts) -> PendingCall[VerifyReply]:
        cache = self.scheduler.cache
        tasks = [
            VerifyTask(
                sequence=cache.update(work.state, work.end),
                readouts=work.state.group.readouts(work.start, work.end),
                candidates=work.state.group.candidates(),
            )
            for work in drafts.works
            if not work.is_step
        ]
        request = VerifyRequest(tasks=tasks, call=cache.next_call())
        cache.write_steps([work.state for work in drafts.works[len(tasks) :]], request.steps, with_rewinds=False)
        self._drafting.write(drafts, request)
        # A request that has been in a failed call must not be blamed for a target that was already dead.
        return await self.client.verify(request, ping_first=any(work.state.crashes for work in drafts.works))

    async def _commit(self, sent: _Sent) -> None:
        try:
            reply = await sent.call.reply()
        except WorkerError as error:
            # A worker that dies in a call may take its answer to the call before with it, so both are suspect.
            following, self._in_flight = self._in_flight, None
            self._record_failure([*sent.drafts.works, *(following.drafts.works if following else ())], error)
            return
        # If the answer before this one was read late, the clock here makes this round seem shorter than it was.
        seconds = max(sent.call.ended - sent.call.started, reply.seconds)
        self._metrics.record_phase("verify", seconds)

        with self._metrics.timing("commit"):
            outcomes = outcomes_of(reply, self._drafting.verified(sent.drafts, reply))
            committed = [self._commit_one(*each) for each in zip(sent.drafts.works, outcomes, strict=True)]
            self._drafting.learn(sent.drafts, reply, outcomes, committed, seconds)
        self._publisher.add([work.state.group for work in sent.drafts.works])

    def _commit_one(self, work: Work, outcome: Outcome) -> int:
        """Returns how many tokens became output."""
        state, scheduler = work.state, self.scheduler
        if state.finish_reason:
            return 0
        length = len(state.tokens)
        end = length if work.decodes else work.end  # a round that was planned ahead has only a bound for it
        scheduler.cache.accept(state, end, outcome)
        if state.crashes:
            state.crashes = [position for position in state.crashes if position > end]
        if forks := state.group.commit(state, outcome, work.decodes):
            scheduler.fork(forks)
        if scheduler.cache.replays:
            state.replay = scheduler.cache.must_replay(state)
        if state.group.error:
            scheduler.drop(state.group)
        return len(state.tokens) - length

    def _may_overlap(self, sent: _Sent) -> bool:
        """Whether the next round can be planned without this one's verdicts."""
        if not self._overlap or sent.call.settled.done() or not self._is_current() or self._drafting.needs_verdicts:
            return False
        return self.scheduler.make_room_ahead(sent.drafts.works, sent.drafts.most_new_tokens)

    async def _wait_until_nearly_done(self, sent: _Sent) -> None:
        if self._overlap and not self._drafting.needs_verdicts:
            lead = _GPU_LEAD_SECONDS if self.client.info.queues_work else _CPU_LEAD_SECONDS
            early = sent.call.started + self._drafting.expected_seconds(sent.drafts) - lead - time.monotonic()
            if early > 0:
                await asyncio.wait([sent.call.settled], timeout=early)

    def _record_failure(self, works: Iterable[Work], error: WorkerError) -> None:
        """The requests of a failed call are retried. A request fails only if it also crashes when it runs alone."""
        if isinstance(error, UnsentError):
            return
        ends: dict[DecoderState, int] = {}
        for work in works:
            ends.setdefault(work.state, min(work.end, len(work.state.tokens)))
        ids = dict.fromkeys(state.request.id for state in ends)
        log.warning("%s was computing the requests %s", self.client.name, ", ".join(ids))
        for state, end in ends.items():
            state.crashes = [*state.crashes, end]
            if len(state.crashes) > CRASHES_UNTIL_ALONE:
                state.group.fail(RequestError(f"this request keeps failing in the target worker: {error}"))
                self.scheduler.drop(state.group)

    def enqueue(self, state: DecoderState) -> None:
        self.scheduler.enqueue(state)
        self._wakeup.set()

    async def run(self, rebalance: Callable[[], None]) -> None:
        """Serve until cancelled. `rebalance` moves waiting requests between this target and the others."""
        scheduler, client = self.scheduler, self.client
        while True:
            if scheduler.retire() and scheduler.waiting:
                await asyncio.sleep(0)  # let a list of prompts queue its next one, which may have a higher priority
                continue
            if (last := self._in_flight) and not self._may_overlap(last):
                self._in_flight = None
                await self._commit(last)
                continue
            if not self._is_current():
                scheduler.restart(self._blank_cache())
            rebalance()
            if self._in_flight or (client.ready and scheduler.load):
                await self._round()
            else:
                self._wakeup.clear()
                await self._wakeup.wait()

    def _is_current(self) -> bool:
        """Whether the target still holds what the scheduler believes."""
        return self.client.ready and self.scheduler.cache.epoch == self.client.epoch

    def _blank_cache(self) -> KVCacheManager:
        return KVCacheManager(self.client.epoch, self.client.info, self._limits.reach)
