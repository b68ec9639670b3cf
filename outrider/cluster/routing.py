"""Which target serves a request. Moving one costs nothing but its cache."""

import itertools
from collections.abc import Sequence

from outrider.cluster.replica import Replica
from outrider.cluster.requests.decoder import DecoderState
from outrider.pages import pages_for


def route(state: DecoderState, replicas: Sequence[Replica]) -> Replica:
    """A ready target, with room if there is one, and then by its load and what it has cached."""

    def cost(replica: Replica) -> tuple[bool, bool, int]:
        scheduler = replica.scheduler
        return not replica.client.ready, scheduler.is_full, scheduler.cache.cost(state, scheduler.load)

    return min(replicas, key=cost) if len(replicas) > 1 else replicas[0]


def fail_over(replicas: Sequence[Replica]) -> int:
    """Move the requests of failed targets, once their rounds have ended, and say how many. A group stays together."""
    moved: dict[object, Replica] = {}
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
    """Each target that has room takes requests for which another has none: any one if it has no queue, or else
    those that outrank its own."""
    queues = [replica.scheduler.waiting for replica in replicas if replica.scheduler.is_overfull]
    for taker in replicas if any(queues) else ():
        if taker.client.ready and not taker.scheduler.is_full and not taker.scheduler.waiting:
            waiting = max(queues, key=len)
            state = next((state for state in waiting if len(state.group.members) == 1), None)
            if state and _can_take(taker, state):
                waiting.discard(state)
                taker.enqueue(state)
        elif taker.client.ready and taker.scheduler.waiting:
            _take_urgent(taker, replicas)


def _take_urgent(taker: Replica, replicas: Sequence[Replica]) -> None:
    """In place of those that it would admit next, take the more urgent requests that are held up elsewhere."""
    others = [replica.scheduler for replica in replicas if replica is not taker]
    for displaced in reversed(list(itertools.islice(taker.scheduler.waiting, taker.scheduler.free_slots))):
        held_up = {state: other for other in others if (state := other.blocked) and _can_take(taker, state)}
        state = min(held_up, key=lambda state: state.group.rank, default=None)
        if not state or not state.outranks(displaced):
            return
        held_up[state].waiting.discard(state)
        taker.enqueue(state)


def _can_take(taker: Replica, state: DecoderState) -> bool:
    """A group stays together."""
    return len(state.group.members) == 1 and pages_for(len(state.tokens)) <= taker.scheduler.cache.pool.available
