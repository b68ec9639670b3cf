"""The round loop: plan, propose, verify, commit."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence

from outrider.cluster.beams import BeamSearch
from outrider.cluster.decoder import FinishReason
from outrider.cluster.drafting import Drafting
from outrider.cluster.family import Family
from outrider.cluster.link import WorkerError, WorkerLink
from outrider.cluster.mirror import CacheMirror, Eviction
from outrider.cluster.request import Request
from outrider.cluster.scheduler import CRASHES_UNTIL_ALONE, Limits, Scheduler, Work
from outrider.errors import RequestError, UnavailableError
from outrider.pages import PAGE_SIZE
from outrider.text.vocabulary import Vocabulary
from outrider.wire.inference_pb2 import StatusResponse, WorkerStatus
from outrider.wire.worker_pb2 import Tree, Verdict, VerifyRequest, VerifyTask


class Coordinator:
    def __init__(
        self,
        target: WorkerLink,
        drafting: Drafting,
        limits: Limits,
        vocabulary: Vocabulary,
        eviction: Eviction | None,
    ) -> None:
        """The links must be connected. `run` closes them."""
        self._target = target
        self._drafting = drafting
        self._vocabulary = vocabulary
        self._eviction = eviction
        self._scheduler = Scheduler(limits, self._blank_cache(), drafting.release)
        self._ids = itertools.count(1)
        self._has_work = asyncio.Event()
        self._stopped = False

    async def _round(self) -> None:
        scheduler, drafting = self._scheduler, self._drafting
        plan = scheduler.plan()

        proposals = await drafting.propose(plan)
        trees = {work: scheduler.fit(work, tree) for work, tree in proposals.items()}
        if not trees:
            await asyncio.sleep(0)
            return

        started = time.monotonic()
        try:
            verdicts = await self._verify(trees)
        except WorkerError as error:
            self._blame(trees, error)
            return
        seconds = time.monotonic() - started

        for (work, tree), verdict in zip(trees.items(), verdicts, strict=True):
            self._commit(work, tree, verdict)
        drafting.learn(trees, seconds)

    async def _verify(self, trees: Mapping[Work, Tree]) -> Sequence[Verdict]:
        cache = self._scheduler.cache
        tasks = [
            VerifyTask(
                sequence=cache.update(work.state, work.end),
                tree=tree,
                readouts=work.state.family.readouts(work.start, work.end),
                candidates=work.state.family.candidates(),
                features=self._drafting.features(work),
            )
            for work, tree in trees.items()
        ]
        return (await self._target.verify(VerifyRequest(call=cache.next_call(), tasks=tasks))).verdicts

    def _commit(self, work: Work, tree: Tree, verdict: Verdict) -> None:
        state, scheduler = work.state, self._scheduler
        scheduler.cache.acknowledge(state, work.end, tree)
        state.crashes = [end for end in state.crashes if end > work.end]
        state.stats.replays += state.replay
        scheduler.fork(state.family.commit(state, tree, verdict, work.decodes))
        state.replay = scheduler.cache.must_replay(state)
        self._drafting.overhear(state, verdict)
        if state.family.error:
            scheduler.drop(state.family)

    def _blame(self, works: Iterable[Work], error: WorkerError) -> None:
        """The requests of a failed call are retried. Only one that also fails when it runs alone is given up."""
        for work in works:
            state = work.state
            state.crashes = [*state.crashes, work.end]
            if len(state.crashes) > CRASHES_UNTIL_ALONE:
                state.family.fail(RequestError(f"this request keeps failing in the target worker: {error}"))
                self._scheduler.drop(state.family)

    async def run(self) -> None:
        """Serve until cancelled, or until the target cannot be restarted."""
        links = [self._target, self._drafting.link]
        try:
            async with asyncio.TaskGroup() as supervisors:
                for link in links:
                    supervisors.create_task(link.supervise())
                while True:
                    await self._until_ready()
                    await self._round()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._stopped = True
            self._fail_all("the server is stopping")
            await self._drafting.close()
            for link in links:
                await link.close()

    async def _until_ready(self) -> None:
        """Wait for requests, and for a target whose cache is as the scheduler believes."""
        scheduler = self._scheduler
        while True:
            scheduler.retire()
            if not scheduler.running and not scheduler.waiting:
                self._has_work.clear()
                await self._has_work.wait()
            elif not self._target.ready:
                if not await self._target.recovered():
                    self._fail_all("the target worker is down")
            elif scheduler.cache.epoch != self._target.epoch:
                scheduler.restart(self._blank_cache())
            else:
                return

    def submit(self, request: Request) -> Family:
        if self._stopped:
            raise UnavailableError("the server is stopping")
        if request.beams:
            family: Family = BeamSearch(request, request.beams, self._vocabulary, self._ids)
        else:
            family = Family(request, self._vocabulary, self._ids)
        self._scheduler.enqueue(family.members[0])
        if request.timeout:
            family.timer = asyncio.get_running_loop().call_later(
                request.timeout, self.end, family, FinishReason.TIMED_OUT
            )
        self._has_work.set()
        return family

    def end(self, family: Family, reason: FinishReason) -> None:
        """Does nothing to a request that has finished."""
        if not family.finished:
            family.end(reason)
            self._scheduler.drop(family)

    @property
    def healthy(self) -> bool:
        return self._target.ready

    def status(self) -> StatusResponse:
        scheduler = self._scheduler
        workers = [_worker_status(self._target, scheduler.cache)]
        if not self._drafting.settings.external_only:  # which has no process of its own
            workers.append(_worker_status(self._drafting.link, self._drafting.cache))
        return StatusResponse(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            workers=workers,
            preemptions=scheduler.preemptions,
        )

    def _blank_cache(self) -> CacheMirror:
        return CacheMirror(self._target.epoch, self._target.info, self._eviction)

    def _fail_all(self, reason: str) -> None:
        for state in [*self._scheduler.running, *self._scheduler.waiting]:
            state.family.fail(UnavailableError(reason))
        self._scheduler.waiting.clear()


def _worker_status(link: WorkerLink, cache: CacheMirror) -> WorkerStatus:
    return WorkerStatus(
        role=link.role,
        state="ready" if link.ready else "recovering",
        pid=link.info.pid,
        rank_pids=link.info.rank_pids,
        node=link.info.node,
        device=link.info.device,
        kernels=link.info.kernels,
        kv_tokens_in_use=cache.pool.in_use * PAGE_SIZE,
        kv_tokens=cache.pool.size * PAGE_SIZE,
    )
