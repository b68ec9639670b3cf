"""One draft worker, as the rounds of every target share it. Orders that queue up behind a call go in the next."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.scheduling.kv_cache_manager import Eviction, cache_manager_for
from outrider.cluster.speculation.hidden_state_buffer import HiddenStateBuffer
from outrider.cluster.trees import subtree
from outrider.cluster.worker_client import WorkerClient, WorkerError
from outrider.wire.worker_pb2 import Proposal, ProposeRequest, ProposeTask


class Delivery(NamedTuple):
    proposals: Mapping[DecoderState, tuple[ProposeTask, Proposal]]  # for the requests that are still there
    steps: int
    seconds: float  # since the order was placed


@dataclass(eq=False)
class Order:
    """What one round asks. Of each task's `sequence` only `end` is set: the rest is written when it is sent."""

    tasks: dict[DecoderState, ProposeTask]
    hit_rates: Sequence[float]
    patience: float  # the seconds after its sending at which it is late, and not worth queueing behind
    on_delivery: Callable[[Delivery], None]
    placed: float = field(default_factory=lambda: time.monotonic())
    done: asyncio.Event = field(default_factory=asyncio.Event)  # answered or not
    deadline: float = 0.0  # until which its round waits for it

    @property
    def time_left(self) -> float:
        return self.deadline - time.monotonic()


class SharedDrafter:
    def __init__(
        self,
        client: WorkerClient,
        eviction: Eviction | None,
        is_sound: Callable[[Proposal, ProposeTask], bool],
        hidden_state_bytes: int,
    ) -> None:
        """`hidden_state_bytes` of hidden states to catch up on may go in one call."""
        self.client = client
        self._hidden_state_bytes = hidden_state_bytes
        self.cache = cache_manager_for(client.epoch, client.info, eviction)
        self.hidden_states = HiddenStateBuffer()
        self.states: set[DecoderState] = set()  # those that it drafts for
        self._eviction = eviction
        self._is_sound = is_sound
        self._queued: list[Order] = []
        self._sent: list[Order] = []
        self._late_at = 0.0  # of the call in flight
        self._wakeup = asyncio.Event()
        client.listeners.append(self._wakeup.set)

    @property
    def orders(self) -> list[Order]:
        return [*self._sent, *self._queued]

    @property
    def ready(self) -> bool:
        return self.client.ready and self.cache.epoch == self.client.epoch

    @property
    def has_queue(self) -> bool:
        return bool(self._queued)

    def takes(self, states: Iterable[DecoderState]) -> bool:
        """Not behind an order that is late, or will be. And a request is in one order at a time."""
        is_late = self._sent and time.monotonic() >= self._late_at
        is_open = all(order.patience and order.tasks.keys().isdisjoint(states) for order in self.orders)
        return self.ready and is_open and not is_late

    def lag(self, state: DecoderState) -> int:
        """How many positions it has to catch up on."""
        return max(len(state.tokens) - self.cache.computed(state), self.hidden_states.backlog(state))

    def place(self, order: Order) -> None:
        """It must `take` the order's requests."""
        self._queued.append(order)
        order.deadline = max(order.placed, self._late_at if self._sent else 0) + max(o.patience for o in self._queued)
        self._wakeup.set()

    def release(self, state: DecoderState) -> None:
        self.states.discard(state)
        self.cache.release(state)
        self.hidden_states.forget(state)
        for order in self.orders:
            order.tasks.pop(state, None)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            self._sent, self._queued = self._queued, []
            self._late_at = time.monotonic() + max((order.patience for order in self._sent), default=0)
            if self.ready:
                await self._exchange()
            elif self.client.ready:
                self.cache = cache_manager_for(self.client.epoch, self.client.info, self._eviction)
            for order in self._sent:
                order.done.set()
            self._sent = []

    async def _exchange(self) -> None:
        """Runs to its end even if the rounds have stopped waiting, because the drafter's cache has moved on."""
        tasks: dict[DecoderState, ProposeTask] = {}
        room = self._hidden_state_bytes
        for state, task in (item for order in self._sent for item in order.tasks.items()):
            size = 0 if task.max_len else self.hidden_states.backlog_bytes(state)  # one that drafts lags by little
            if (size <= room or not tasks) and self._complete(state, task):
                tasks[state], room = task, room - size
        if not tasks:
            return
        request = ProposeRequest(call=self.cache.next_call(), tasks=tasks.values(), hit_rates=self._sent[0].hit_rates)
        for state, sent in zip(tasks, request.tasks, strict=True):
            self.hidden_states.hand_over(state, sent)  # not into the order's own task, which would be one more copy
        try:
            reply = await self.client.propose(request)
        except WorkerError:
            return
        if len(reply.proposals) != len(tasks) or not all(map(self._is_sound, reply.proposals, tasks.values())):
            self.client.reject("it sent a malformed proposal")
            return
        answered = dict(zip(tasks, zip(tasks.values(), reply.proposals, strict=True), strict=True))
        for state, (task, proposal) in answered.items():
            stored = (
                task.ahead.tree if task.HasField("ahead") else subtree(proposal.tree, range(1, proposal.stored + 1))
            )
            self.cache.acknowledge(state, task.sequence.end, stored)
        for order in self._sent:
            if proposals := {state: answered[state] for state in order.tasks if state in answered}:
                order.on_delivery(Delivery(proposals, reply.steps, time.monotonic() - order.placed))

    def _complete(self, state: DecoderState, task: ProposeTask) -> bool:
        """Write a task's deltas, unless it was overtaken while it queued or there are no pages for it."""
        end, drafts = task.sequence.end, task.ahead.verdicts or 1
        is_due = (
            end == len(state.tokens)
            if task.max_len
            else end > self.cache.computed(state) or self.hidden_states.backlog(state)
        )
        entries = end + len(task.ahead.tree.tokens) + drafts * task.max_nodes - (not task.HasField("ahead"))
        if not is_due or not self.cache.reserve(state, max(entries, end)):
            return False
        if task.HasField("ahead") and self.cache.room(state) < entries:  # an attention window caps it
            return False
        task.sequence.CopyFrom(self.cache.update(state, end))
        return True
