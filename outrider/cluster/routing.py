"""Which target serves a request. A request can move to another target, and loses only its KV cache."""

import itertools
from collections.abc import Sequence

from outrider.cluster.replica import Replica
from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.sequence_group import SequenceGroup


def route(state: DecoderState, replicas: Sequence[Replica]) -> Replica:
    """Prefer a target that is ready, then one that has room, and then go by its load and its cached prefix."""

    def cost(replica: Replica) -> tuple[bool, bool, int]:
        scheduler = replica.scheduler
        return not replica.client.ready, scheduler.is_full, scheduler.cache.cost(state, scheduler.load)

    return min(replicas, key=cost) if len(replicas) > 1 else replicas[0]


def fail_over(replicas: Sequence[Replica]) -> int:
    """Move the requests of failed targets whose rounds have ended, and return how many were moved.

    The sequences of one request all go to the same target.
    """
    moved: dict[SequenceGroup, Replica] = {}
    if any(replica.client.ready for replica in replicas):
        for failed in (replica for replica in replicas if not replica.client.ready and not replica.scheduler.running):
            waiting = list(failed.scheduler.waiting)
            failed.scheduler.waiting.clear()
            for state in waiting:
                if state.group not in moved:
                    moved[state.group] = route(state, replicas)
                moved[state.group].enqueue(state)
    return len(moved)


def level(replicas: Sequence[Replica]) -> None:
    """Move waiting requests from targets that have no room for them to targets that have.

    A target with an empty queue takes one from the longest queue. A target with a queue of its own takes only
    requests of a higher priority than those that it would admit next.
    """
    queues = [replica.scheduler.waiting for replica in replicas if replica.scheduler.is_overfull]
    if not any(queues):
        return
    for taker in replicas:
        if taker.client.ready and not taker.scheduler.is_full and not taker.scheduler.waiting:
            waiting = max(queues, key=len)
            state = next((state for state in waiting if len(state.group.members) == 1), None)
            if state and _can_take(taker, state):
                waiting.discard(state)
                taker.enqueue(state)
        elif taker.client.ready and taker.scheduler.waiting:
            _take_urgent(taker, replicas)


def _take_urgent(taker: Replica, replicas: Sequence[Replica]) -> None:
    """For each request that `taker` would admit next, take one of a higher priority that is blocked elsewhere."""
    others = [replica.scheduler for replica in replicas if replica is not taker]
    for displaced in reversed(list(itertools.islice(taker.scheduler.waiting, taker.scheduler.free_slots))):
        held_up = {state: other for other in others if (state := other.blocked) and _can_take(taker, state)}
        state = min(held_up, key=lambda state: state.group.rank, default=None)
        if not state or not state.outranks(displaced):
            return
        held_up[state].waiting.discard(state)
        taker.enqueue(state)


def _can_take(taker: Replica, state: DecoderState) -> bool:
    """A request that has forked is never moved, because its sequences have to stay together."""
    return len(state.group.members) == 1 and taker.scheduler.cache.has_room_for(state)
