"""One target's round loop: plan, propose, verify, commit."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.cluster.scheduling.scheduler import CRASHES_UNTIL_ALONE, Limits, Scheduler, Work
from outrider.cluster.speculation.drafting import Drafting
from outrider.cluster.worker_client import UnsentError, WorkerClient, WorkerError
from outrider.errors import RequestError
from outrider.wire.worker_pb2 import Tree, Verdict, VerifyReply, VerifyRequest, VerifyTask

log = logging.getLogger(__name__)


class Replica:
    def __init__(self, client: WorkerClient, drafting: Drafting, limits: Limits, metrics: Metrics) -> None:
        self.client = client
        self._drafting = drafting
        self._limits = limits
        self._metrics = metrics
        self.scheduler = Scheduler(limits, self._blank_cache(), drafting.release)
        self._wakeup = asyncio.Event()
        client.listeners.append(self._wakeup.set)

    async def _round(self) -> None:
        scheduler, drafting, timing = self.scheduler, self._drafting, self._metrics.timing
        with timing("plan"):
            plan = scheduler.plan()

        with timing("propose"):
            proposals = await drafting.propose(plan, scheduler.expected_batch_size)
            trees = {work: scheduler.fit(work, tree) for work, tree in proposals.items()}
            drafting.draft_ahead(trees)
        if not trees:
            await asyncio.sleep(0)
            return

        started = time.monotonic()
        try:
            with timing("verify"):
                reply = await self._verify(trees)
        except WorkerError as error:
            self._record_failure(trees, error)
            return
        seconds = time.monotonic() - started

        with timing("commit"):
            for (work, tree), verdict in zip(trees.items(), reply.verdicts, strict=True):
                self._commit(work, tree, verdict)
            drafting.learn(trees, seconds, reply.experts_read)

    async def _verify(self, trees: Mapping[Work, Tree]) -> VerifyReply:
        cache, features = self.scheduler.cache, self._drafting.features(trees)
        tasks = [
            VerifyTask(
                sequence=cache.update(work.state, work.end),
                tree=tree,
                readouts=work.state.group.readouts(work.start, work.end),
                candidates=work.state.group.candidates(),
                features=features.get(work),
            )
            for work, tree in trees.items()
        ]
        request = VerifyRequest(call=cache.next_call(), tasks=tasks)
        # A request that has been in a failed call must not be blamed for a target that was already dead.
        return await self.client.verify(request, ping_first=any(work.state.crashes for work in trees))

    def _commit(self, work: Work, tree: Tree, verdict: Verdict) -> None:
        state, scheduler = work.state, self.scheduler
        scheduler.cache.acknowledge(state, work.end, tree)
        state.crashes = [end for end in state.crashes if end > work.end]
        scheduler.fork(state.group.commit(state, tree, verdict, work.decodes))
        state.replay = scheduler.cache.must_replay(state)
        self._drafting.buffer_hidden_states(state, verdict)
        if state.group.error:
            scheduler.drop(state.group)

    def _record_failure(self, works: Iterable[Work], error: WorkerError) -> None:
        """The requests of a failed call are retried. A request fails only if it also crashes when it runs alone."""
        if isinstance(error, UnsentError):
            return
        ids = dict.fromkeys(work.state.request.id for work in works)
        log.warning("%s was computing the requests %s", self.client.name, ", ".join(ids))
        for work in works:
            state = work.state
            state.crashes = [*state.crashes, work.end]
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
            if not client.ready or scheduler.cache.epoch != client.epoch:
                scheduler.restart(self._blank_cache())
            rebalance()
            if client.ready and scheduler.load:
                await self._round()
            else:
                self._wakeup.clear()
                await self._wakeup.wait()

    def _blank_cache(self) -> KVCacheManager:
        return KVCacheManager(self.client.epoch, self.client.info, self._limits.reach)
