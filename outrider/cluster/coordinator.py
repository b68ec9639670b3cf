"""The owner of every request: it admits them, gives each to a target's round loop, and handles failures."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from outrider.cluster import routing
from outrider.cluster.metrics import Metrics
from outrider.cluster.replica import Replica
from outrider.cluster.requests.beams import BeamSearch
from outrider.cluster.requests.decoder import FinishReason
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.shared_drafter import SharedDrafter
from outrider.cluster.worker_client import WorkerClient
from outrider.errors import OutriderError, OverloadedError, UnavailableError
from outrider.pages import PAGE_SIZE
from outrider.text.vocabulary import Vocabulary
from outrider.wire.inference_pb2 import DraftAhead, StatusResponse, WorkerStatus
from outrider.wire.worker_pb2 import Grammar

log = logging.getLogger(__name__)

_RESTART_ATTEMPTS = 3  # once every target has failed so many, the server exits so that it can be started afresh
_DRAIN_POLL = 0.05  # seconds


class _Worker(NamedTuple):
    client: WorkerClient
    cache: KVCacheManager
    running: int


class Coordinator:
    def __init__(
        self,
        replicas: Sequence[Replica],
        drafters: DraftPool,
        max_waiting: int,
        vocabulary: Vocabulary,
        metrics: Metrics,
    ) -> None:
        """The clients must be connected. `run` closes them."""
        self.replicas, self.drafters, self.metrics = replicas, drafters, metrics
        self._max_waiting = max_waiting
        self._vocabulary = vocabulary
        self._ids = itertools.count(1)
        self._arrivals = itertools.count(1)
        self._reserved = 0  # places in the queue, held by requests that are still being tokenised
        self._stopping = self._stopped = False
        self._cluster_fault: str | None = None

    def check_room(self) -> None:
        """Raises the error that a new request would get now, if there is one."""
        if self._stopping:
            raise UnavailableError("the server is stopping")
        self._check_targets()
        waiting = self._reserved - sum(replica.scheduler.vacancies for replica in self.replicas)
        if waiting >= self._max_waiting:
            raise OverloadedError(f"the queue is full: {waiting} requests are waiting")

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Admit a request, and keep its place in the queue while it is tokenised. Submit it inside the block."""
        self.check_room()
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    async def load_grammar(self, grammar: Grammar) -> None:
        """Have the workers load a request's grammar before the request joins a round, so that no round waits for it.

        Once the first target has loaded it, the other workers get as long again. That bounds the wait for a hung one.
        """

        def load(clients: Iterable[WorkerClient]) -> list[asyncio.Task[None]]:
            return [asyncio.create_task(client.load_grammar(grammar)) for client in clients if client.ready]

        started = time.monotonic()
        if targets := load(replica.client for replica in self.replicas):
            drafters = load(drafter.client for drafter in self.drafters.dedicated if self.drafters.enabled)
            await asyncio.wait(targets, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(targets + drafters, timeout=time.monotonic() - started)

    def submit(self, request: Request) -> SequenceGroup:
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[SequenceGroup]:
        """Submit the prompts of one API call. Only as many are queued as could run at once, and one more as each
        finishes, so that a long list neither fills the queue nor makes other calls wait for all of it."""
        self._check_targets()
        groups = [self._new_group(request) for request in requests]
        unqueued = iter(groups)
        for _ in range(self.concurrency(requests[0].sequences)):
            self._enqueue_next(unqueued)
        return groups

    def concurrency(self, sequences: int) -> int:
        """How many prompts, of so many sequences each, fill the targets' batches."""
        return max(1, sum(replica.scheduler.max_num_seqs for replica in self.replicas) // sequences)

    def end(self, group: SequenceGroup, reason: FinishReason) -> None:
        """End a request early, unless it has already finished."""
        if not group.finished:
            group.end(reason)
            for replica in self.replicas:
                replica.scheduler.drop(group)

    async def run(self) -> None:
        """Serve until cancelled, or until no target can be restarted."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_targets())
                for worker in self._workers(self.drafters.members):
                    tasks.create_task(worker.client.supervise())
                for drafter in self.drafters.members:
                    tasks.create_task(drafter.run())
                for replica in self.replicas:
                    tasks.create_task(replica.run(self._rebalance))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._stopping = self._stopped = True
            self._fail_all("the server is stopping")
            for worker in self._workers(self.drafters.members):
                await worker.client.close()

    async def drain(self) -> None:
        """Take no more requests, and return when those that were taken have finished."""
        self._stopping = True
        while self._reserved or any(replica.scheduler.load for replica in self.replicas):  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL)

    def set_speculation(self, enabled: bool) -> None:
        log.warning("speculation is switched %s", "on" if enabled else "off")
        self.drafters.enabled = enabled

    def set_cluster_fault(self, fault: str | None) -> None:
        """Report what is wrong with Ray, which restarts the workers. None means that it is healthy."""
        if fault != self._cluster_fault:
            log.warning("%s", f"{fault}, so workers may not be restarted" if fault else "the cluster has recovered")
        self._cluster_fault = fault

    @property
    def problems(self) -> list[str]:
        """Why the server is degraded. These need no API key to read, so the details are only in the log."""
        clients = [worker.client for worker in self._workers(self.drafters.members)]
        down = [f"{client.name} is down: {client.failure}" for client in clients if not client.ready]
        return [self._cluster_fault, *down] if self._cluster_fault else down

    @property
    def trouble(self) -> str | None:
        """Why the server cannot serve a request now, or None if it can."""
        if self._stopping:
            return "the server is stopping"
        if any(replica.client.ready for replica in self.replicas):
            return None
        return f"the target worker is not answering ({'; '.join(self.problems)})"

    def status(self) -> StatusResponse:
        schedulers, metrics = [replica.scheduler for replica in self.replicas], self.metrics
        rounds = metrics.speculation.rounds
        return StatusResponse(
            running=sum(len(scheduler.running) for scheduler in schedulers),
            waiting=sum(len(scheduler.waiting) for scheduler in schedulers),
            workers=[_status(worker) for worker in self._workers(self.drafters.dedicated)],
            preemptions=sum(scheduler.preemptions for scheduler in schedulers),
            speculation=metrics.speculation.message(),
            speculation_enabled=self.drafters.enabled,
            draft_ahead=DraftAhead(
                enabled=self.drafters.any_drafts_ahead,
                hits=metrics.ahead_hits,
                hit_rate=metrics.ahead_hits / rounds if rounds else None,
            ),
            draining=self._stopping,
            problems=self.problems,
        )

    def _new_group(self, request: Request) -> SequenceGroup:
        kind = BeamSearch if request.beams else SequenceGroup
        return kind(request, self._vocabulary, self._ids, self.metrics)

    def _check_targets(self) -> None:
        if self._stopped:
            raise UnavailableError("the server is stopping")
        if self._failed_restarts:
            raise UnavailableError("the target worker is down")

    def _enqueue_next(self, groups: Iterator[SequenceGroup]) -> None:
        """Queue the next prompt of a list. When that finishes, it queues another."""
        for group in groups:
            if group.finished:
                continue
            try:
                self._check_targets()
            except UnavailableError as error:
                group.fail(error)
                continue
            group.arrival = next(self._arrivals)
            group.on_finish = partial(self._enqueue_next, groups)
            routing.route(group.members[0], self.replicas).enqueue(group.members[0])
            if (seconds := group.time_left) is not None:
                group.timer = asyncio.get_running_loop().call_later(seconds, self.end, group, FinishReason.TIMED_OUT)
            return

    def _workers(self, drafters: Iterable[SharedDrafter]) -> list[_Worker]:
        return [
            *(_Worker(each.client, each.scheduler.cache, len(each.scheduler.running)) for each in self.replicas),
            *(_Worker(each.client, each.cache, len(each.states)) for each in drafters),
        ]

    def _rebalance(self) -> None:
        if len(self.replicas) > 1:
            self.metrics.failovers.inc(routing.fail_over(self.replicas))
            routing.level(self.replicas)

    @property
    def _failed_restarts(self) -> int:
        return min(replica.client.failed_restarts for replica in self.replicas)

    async def _watch_targets(self) -> None:
        """Requests wait for a target that is restarting, but not for one whose restart has failed."""
        changed = asyncio.Event()
        for replica in self.replicas:
            replica.client.listeners.append(changed.set)
        while self._failed_restarts < _RESTART_ATTEMPTS:
            await changed.wait()
            changed.clear()
            if self._failed_restarts:
                self._fail_all("the target worker is down")
        cause = f", and {self._cluster_fault}" if self._cluster_fault else ""
        raise OutriderError(f"giving up: the target worker failed to restart {_RESTART_ATTEMPTS} times{cause}")

    def _fail_all(self, reason: str) -> None:
        for scheduler in (replica.scheduler for replica in self.replicas):
            for state in [*scheduler.running, *scheduler.waiting]:
                state.group.fail(UnavailableError(reason))
            scheduler.waiting.clear()


def _status(worker: _Worker) -> WorkerStatus:
    client, cache, running = worker
    return WorkerStatus(
        role=client.role,
        index=client.index,
        state="ready" if client.ready else "recovering",
        restarts=client.restarts,
        running=running,
        pid=client.info.pid,
        rank_pids=client.info.rank_pids,
        node=client.info.node,
        device=client.info.device,
        kernels=client.info.kernels,
        kv_tokens_in_use=cache.pool.in_use * PAGE_SIZE,
        kv_tokens=cache.pool.size * PAGE_SIZE,
    )
