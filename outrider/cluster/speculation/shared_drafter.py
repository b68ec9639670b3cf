"""One draft worker, which the rounds of all targets share.

Rounds submit jobs. The worker has one call in flight at a time, and the jobs that queue up meanwhile share the next.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.cluster.call_stream import WorkerError
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.kv_cache_manager import cache_manager_for
from outrider.cluster.speculation.draft_tasks import DraftTask, write_budgets
from outrider.cluster.speculation.hidden_state_backlog import HiddenStateBacklog
from outrider.cluster.speculation.proposal_checks import Branches, Proposals
from outrider.cluster.worker_client import WorkerClient
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import Ahead, ProposeReply, ProposeRequest

ReadProposals = Callable[[ProposeReply, Sequence[DraftTask], Sequence[Ahead | None]], Proposals]

_NO_BRANCHES: Branches = {}


class Order(NamedTuple):
    """What a job asks for one request."""

    end: int  # the drafter computes the tokens before this position
    task: DraftTask
    ahead: Ahead | None = None


Orders = dict[DecoderState, Order]


class Answer(NamedTuple):
    length: int  # of the sequence that it continues
    tree: FlatTree
    branches: Branches


class DraftResult(NamedTuple):
    answers: Mapping[DecoderState, Answer]  # for the job's requests that are still running
    steps: int  # passes of the draft model
    seconds: float  # since the job was submitted
    device_seconds: float  # of those, what the steps took on a device, or 0 if the host took part


@dataclass(eq=False)
class DraftJob:
    """What one round asks of one drafter."""

    orders: Orders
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
        read_proposals: ReadProposals,
        hidden_states: HiddenStateBacklog,
        most_positions: int,
    ) -> None:
        """One call takes the hidden states of at most `most_positions` to catch up on."""
        self.client = client
        self._most_positions = most_positions
        self.cache = cache_manager_for(client.epoch, client.info, reach)
        self.hidden_states = hidden_states
        self.scratch_draws: dict[DecoderState, Sequence[int]] = {}  # the target's, until the next call
        self.states: set[DecoderState] = set()  # the requests that it drafts for
        self._reach = reach
        self._read_proposals = read_proposals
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
        return all(job.timeout and job.orders.keys().isdisjoint(states) for job in self.jobs)

    def lag(self, state: DecoderState) -> int:
        """How many positions of this sequence the drafter has yet to read."""
        return max(len(state.tokens) - self.cache.computed(state), self.hidden_states.positions(state))

    def is_within(self, state: DecoderState, most_lag: float) -> bool:
        """Whether its `lag` is at most so much. That is usually plain without working out a rewind."""
        is_near = len(state.tokens) - self.cache.surely_computed(state) <= most_lag
        return (is_near and self.hidden_states.positions(state) <= most_lag) or self.lag(state) <= most_lag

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
        self.scratch_draws.pop(state, None)
        for job in self.jobs:
            job.orders.pop(state, None)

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
        long, short = self._orders_to_send()
        if not (orders := long | short):
            return
        try:
            reply = await self.client.propose(self._request(long, short))
            tasks, aheads = [order.task for order in orders.values()], [order.ahead for order in long.values()]
            trees, stored, branches = self._read_proposals(reply, tasks, aheads)
        except WorkerError:
            return
        except ValueError:
            self.client.reject("it sent a malformed proposal")
            return
        answers, by_state, acknowledge = {}, dict(zip(long, branches, strict=True)), self.cache.acknowledge
        for (state, (end, _, ahead)), tree, count in zip(orders.items(), trees, stored, strict=True):
            answers[state] = Answer(end, tree, by_state.get(state, _NO_BRANCHES))
            acknowledge(state, end, FlatTree.of(ahead.tree) if ahead else tree.first(count))
        for job in self._sent:
            if own := {state: answers[state] for state in job.orders if state in answers}:
                seconds = time.monotonic() - job.submitted_at
                device_seconds = reply.device_seconds if 0 < reply.device_seconds < seconds else 0.0
                job.on_result(DraftResult(own, reply.steps, seconds, device_seconds))

    def _request(self, long: Orders, short: Orders) -> ProposeRequest:
        request = ProposeRequest(hit_rates=self._sent[0].hit_rates, sources=self.hidden_states.take([*long, *short]))
        for state, (end, task, ahead) in long.items():
            update, draws = self.cache.update(state, end), self.scratch_draws.pop(state, ())
            request.tasks.add(**task._asdict(), sequence=update, ahead=ahead, scratch_draws=draws)
        if short:
            self.cache.write_steps(list(short), request.steps, with_rewinds=True)
            write_budgets([order.task for order in short.values()], request.budgets)
        request.call.CopyFrom(self.cache.next_call())
        return request

    def _orders_to_send(self) -> tuple[Orders, Orders]:
        """Those that go as tasks, and those that go as steps. Their pages are reserved."""
        long: Orders = {}
        short: Orders = {}
        positions_left, device_entries = self._most_positions, self.client.info.draft_entries
        for job in self._sent:
            for state, order in job.orders.items():
                # A request that drafts is nearly caught up, so its few hidden states are not counted.
                positions = 0 if order.task.max_len else self.hidden_states.positions(state)
                if (positions <= positions_left or not long) and self._reserve(state, order, device_entries):
                    is_step = order.task.max_len and not order.ahead and state not in self.scratch_draws
                    (short if is_step and self.cache.knows(state) else long)[state] = order
                    positions_left -= positions
        return long, short

    def _reserve(self, state: DecoderState, order: Order, device_entries: int) -> bool:
        """False if the order is out of date, or lacks pages."""
        end, task, ahead = order
        if not task.max_len:
            is_needed = end > self.cache.computed(state) or self.hidden_states.positions(state) > 0
            return is_needed and self.cache.reserve(state, end)
        if end != len(state.tokens):
            return False
        if ahead:  # an attention window limits the room
            entries = end + len(ahead.tree.tokens) + ahead.verdicts * task.max_nodes
            return self.cache.reserve(state, entries) and self.cache.room(state) >= entries
        # The last node that it proposes is never computed. With too few pages for its device, it drafts on the host.
        entries = max(0, task.max_nodes - 1)
        return (device_entries > entries and self.cache.reserve(state, end + device_entries)) or self.cache.reserve(
            state, end + entries
        )
