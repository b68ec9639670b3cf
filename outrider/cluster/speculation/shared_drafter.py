"""One draft worker, which the rounds of all targets share.

Rounds submit jobs. The worker has one call in flight at a time, and the jobs that queue up meanwhile share the next.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.kv_cache_manager import cache_manager_for
from outrider.cluster.speculation.hidden_state_buffer import HiddenStateBuffer
from outrider.cluster.trees import subtree
from outrider.cluster.worker_client import WorkerClient, WorkerError
from outrider.wire.worker_pb2 import Proposal, ProposeRequest, ProposeTask, Tree

Tasks = dict[DecoderState, ProposeTask]


class DraftResult(NamedTuple):
    proposals: Mapping[DecoderState, tuple[ProposeTask, Proposal]]  # for the job's requests that are still running
    steps: int  # passes of the draft model
    seconds: float  # since the job was submitted


@dataclass(eq=False)
class DraftJob:
    """What one round asks of one drafter. A task's `sequence` has only its `end` until the job is sent."""

    tasks: Tasks
    hit_rates: Sequence[float]
    timeout: float  # the job is late so many seconds after it was sent; with 0, no other job waits behind it
    on_result: Callable[[DraftResult], None]
    submitted_at: float = field(default_factory=lambda: time.monotonic())
    done: asyncio.Event = field(default_factory=asyncio.Event)  # set also if the call has failed
    deadline: float = 0.0  # until when its round waits for it

    @property
    def time_left(self) -> float:
        return self.deadline - time.monotonic()


class SharedDrafter:
    def __init__(
        self,
        client: WorkerClient,
        reach: int,
        is_sound: Callable[[Proposal, ProposeTask], bool],
        hidden_state_bytes: int,
    ) -> None:
        """One call carries at most `hidden_state_bytes` of hidden states to catch up on."""
        self.client = client
        self._hidden_state_bytes = hidden_state_bytes
        self.cache = cache_manager_for(client.epoch, client.info, reach)
        self.hidden_states = HiddenStateBuffer()
        self.states: set[DecoderState] = set()  # the requests that it drafts for
        self._reach = reach
        self._is_sound = is_sound
        self._queued: list[DraftJob] = []
        self._sent: list[DraftJob] = []
        self._late_at = 0.0  # when the call in flight becomes late
        self._wakeup = asyncio.Event()
        client.listeners.append(self._wakeup.set)

    @property
    def jobs(self) -> list[DraftJob]:
        return [*self._sent, *self._queued]

    @property
    def ready(self) -> bool:
        return self.client.ready and self.cache.epoch == self.client.epoch

    @property
    def has_queue(self) -> bool:
        return bool(self._queued)

    def accepts(self, states: Iterable[DecoderState]) -> bool:
        """Whether a job for these requests may be submitted now.

        It may not queue behind a call that is late, or behind a job that is known to be slow. Nor may a request be
        in two jobs at once.
        """
        if not self.ready or (self._sent and time.monotonic() >= self._late_at):
            return False
        return all(job.timeout and job.tasks.keys().isdisjoint(states) for job in self.jobs)

    def lag(self, state: DecoderState) -> int:
        """How many positions of this sequence the drafter has yet to read."""
        return max(len(state.tokens) - self.cache.computed(state), self.hidden_states.backlog(state))

    def submit(self, job: DraftJob) -> None:
        """The caller has checked `accepts`."""
        self._queued.append(job)
        sent_by = max(job.submitted_at, self._late_at) if self._sent else job.submitted_at
        job.deadline = sent_by + max(queued.timeout for queued in self._queued)
        self._wakeup.set()

    def release(self, state: DecoderState) -> None:
        self.states.discard(state)
        self.cache.release(state)
        self.hidden_states.forget(state)
        for job in self.jobs:
            job.tasks.pop(state, None)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            self._sent, self._queued = self._queued, []
            self._late_at = time.monotonic() + max((job.timeout for job in self._sent), default=0)
            if self.ready:
                await self._call()
            elif self.client.ready:  # the worker has been reset, and holds nothing
                self.cache = cache_manager_for(self.client.epoch, self.client.info, self._reach)
            for job in self._sent:
                job.done.set()
            self._sent = []

    async def _call(self) -> None:
        """Runs to its end even if the rounds have stopped waiting, because the call changes the drafter's cache."""
        tasks = self._tasks_to_send()
        if not tasks:
            return
        request = ProposeRequest(call=self.cache.next_call(), tasks=tasks.values(), hit_rates=self._sent[0].hit_rates)
        for state, copied in zip(tasks, request.tasks, strict=True):
            self.hidden_states.move_into(copied, state)  # adding them to the job's own task would copy them twice
        try:
            reply = await self.client.propose(request)
        except WorkerError:
            return
        if len(reply.proposals) != len(tasks) or not all(map(self._is_sound, reply.proposals, tasks.values())):
            self.client.reject("it sent a malformed proposal")
            return
        answered = {}
        for (state, task), proposal in zip(tasks.items(), reply.proposals, strict=True):
            answered[state] = task, proposal
            self.cache.acknowledge(state, task.sequence.end, _stored_nodes(task, proposal))
        for job in self._sent:
            if proposals := {state: answered[state] for state in job.tasks if state in answered}:
                job.on_result(DraftResult(proposals, reply.steps, time.monotonic() - job.submitted_at))

    def _tasks_to_send(self) -> Tasks:
        tasks: Tasks = {}
        bytes_left = self._hidden_state_bytes
        for job in self._sent:
            for state, task in job.tasks.items():
                # A request that drafts is nearly caught up, so its few hidden states are not counted.
                size = 0 if task.max_len else self.hidden_states.backlog_bytes(state)
                if (size <= bytes_left or not tasks) and self._prepare(state, task):
                    tasks[state] = task
                    bytes_left -= size
        return tasks

    def _prepare(self, state: DecoderState, task: ProposeTask) -> bool:
        """Reserve a task's pages and fill in its `sequence`. False if the task is out of date, or lacks pages."""
        end = task.sequence.end
        if task.max_len:
            is_needed = end == len(state.tokens)
        else:
            is_needed = end > self.cache.computed(state) or self.hidden_states.backlog(state) > 0
        entries = end + _node_entries(task)
        if not is_needed or not self.cache.reserve(state, entries):
            return False
        if task.HasField("ahead") and self.cache.room(state) < entries:  # an attention window limits the room
            return False
        task.sequence.CopyFrom(self.cache.update(state, end))
        return True


def _node_entries(task: ProposeTask) -> int:
    """How many cache entries the drafter may fill for a task, behind those of the sequence's tokens."""
    if task.HasField("ahead"):
        return len(task.ahead.tree.tokens) + task.ahead.verdicts * task.max_nodes
    return max(0, task.max_nodes - 1)  # the last node that it proposes is never computed


def _stored_nodes(task: ProposeTask, proposal: Proposal) -> Tree:
    """The nodes whose KV the drafter holds after a task."""
    return task.ahead.tree if task.HasField("ahead") else subtree(proposal.tree, range(1, proposal.stored + 1))
