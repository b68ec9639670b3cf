"""The round loop: plan, propose, verify, commit."""

import asyncio
import itertools
import time
from collections.abc import Sequence

from outrider.cluster.decoder import DecoderState
from outrider.cluster.detokenizer import Decode
from outrider.cluster.drafting import Drafting
from outrider.cluster.link import WorkerError, WorkerLink
from outrider.cluster.mirror import CacheMirror
from outrider.cluster.request import Request
from outrider.cluster.scheduler import CRASHES_UNTIL_ALONE, Limits, Plan, Scheduler
from outrider.errors import RequestError, UnavailableError
from outrider.pages import PAGE_SIZE
from outrider.wire.inference_pb2 import StatusResponse, WorkerStatus
from outrider.wire.worker_pb2 import Tree, Verdict, VerifyRequest, VerifyTask


class Coordinator:
    def __init__(self, target: WorkerLink, drafting: Drafting | None, limits: Limits, decode: Decode) -> None:
        """The links must be connected. `run` closes them."""
        self._target = target
        self._drafting = drafting
        self._decode = decode
        self._scheduler = Scheduler(limits, self._blank_cache(), drafting.release if drafting else lambda _: None)
        self._ids = itertools.count(1)
        self._has_work = asyncio.Event()
        self._stopped = False

    async def _round(self) -> None:
        plan = self._scheduler.plan()

        proposals = await self._drafting.propose(plan) if self._drafting else {}
        trees = [self._scheduler.fit(work, proposals.get(work.state, Tree())) for work in plan]

        started = time.monotonic()
        try:
            verdicts = await self._verify(plan, trees)
        except WorkerError as error:
            return self._blame(plan, error)
        seconds = time.monotonic() - started

        for work, tree, verdict in zip(plan, trees, verdicts, strict=True):
            self._scheduler.cache.acknowledge(work.state, work.end, tree)
            work.state.commit(tree, verdict)
        if self._drafting:
            rows = sum(work.end - work.start + len(tree.tokens) for work, tree in zip(plan, trees, strict=True))
            self._drafting.learn(plan, rows, seconds)
        return None

    async def _verify(self, plan: Plan, trees: Sequence[Tree]) -> Sequence[Verdict]:
        cache = self._scheduler.cache
        tasks = [
            VerifyTask(sequence=cache.update(work.state, work.end), tree=tree)
            for work, tree in zip(plan, trees, strict=True)
        ]
        return (await self._target.verify(VerifyRequest(call=cache.next_call(), tasks=tasks))).verdicts

    def _blame(self, plan: Plan, error: WorkerError) -> None:
        """The requests of a failed call are retried. Only one that also fails when it runs alone is given up."""
        for work in plan:
            work.state.crashes += 1
            if work.state.crashes > CRASHES_UNTIL_ALONE:
                work.state.fail(RequestError(f"this request keeps failing in the target worker: {error}"))

    async def run(self) -> None:
        """Serve until cancelled."""
        links = [self._target, *([self._drafting.link] if self._drafting else [])]
        try:
            async with asyncio.TaskGroup() as supervisors:
                for link in links:
                    supervisors.create_task(link.supervise())
                while True:
                    await self._until_ready()
                    await self._round()
        finally:
            self._stopped = True
            self._fail_all("the server is stopping")
            if self._drafting:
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

    def submit(self, request: Request) -> DecoderState:
        if self._stopped:
            raise UnavailableError("the server is stopping")
        state = DecoderState(next(self._ids), request, self._decode)
        self._scheduler.enqueue(state)
        self._has_work.set()
        return state

    def cancel(self, state: DecoderState) -> None:
        """Does nothing to a request that has finished."""
        if not state.finished:
            state.cancel()
            self._scheduler.drop(state)

    @property
    def healthy(self) -> bool:
        return self._target.ready

    def status(self) -> StatusResponse:
        scheduler = self._scheduler
        workers = [_worker_status(self._target, scheduler.cache)]
        if self._drafting:
            workers.append(_worker_status(self._drafting.link, self._drafting.cache))
        return StatusResponse(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            workers=workers,
            preemptions=scheduler.preemptions,
        )

    def _blank_cache(self) -> CacheMirror:
        return CacheMirror(self._target.epoch, self._target.info.pages)

    def _fail_all(self, reason: str) -> None:
        for state in [*self._scheduler.running, *self._scheduler.waiting]:
            state.fail(UnavailableError(reason))
        self._scheduler.waiting.clear()


def _worker_status(link: WorkerLink, cache: CacheMirror) -> WorkerStatus:
    return WorkerStatus(
        role=link.role,
        state="ready" if link.ready else "recovering",
        pid=link.info.pid,
        node=link.info.node,
        device=link.info.device,
        kernels=link.info.kernels,
        kv_tokens_in_use=cache.pool.in_use * PAGE_SIZE,
        kv_tokens=cache.pool.size * PAGE_SIZE,
    )
