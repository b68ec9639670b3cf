"""Which target serves a request. Moving one costs nothing but its cache."""

from collections.abc import Sequence

from outrider.cluster.decoder import DecoderState
from outrider.cluster.replica import Replica
from outrider.pages import pages_for


def route(state: DecoderState, replicas: Sequence[Replica]) -> Replica:
    """A ready target, with room if there is one, and then by its load and what it has cached."""

    def cost(replica: Replica) -> tuple[bool, bool, int]:
        scheduler = replica.scheduler
        return not replica.link.ready, scheduler.is_full, scheduler.cache.cost(state, scheduler.load)

    return min(replicas, key=cost) if len(replicas) > 1 else replicas[0]


def fail_over(replicas: Sequence[Replica]) -> int:
    """Move the requests of failed targets, once their rounds have ended, and say how many. A family stays together."""
    moved: dict[object, Replica] = {}
    if any(replica.link.ready for replica in replicas):
        for failed in (replica for replica in replicas if not replica.link.ready and not replica.scheduler.running):
            waiting = list(failed.scheduler.waiting)
            failed.scheduler.waiting.clear()
            # Those that have begun go to the front of their new queues, the oldest foremost.
            for state in [*(s for s in reversed(waiting) if s.output_len), *(s for s in waiting if not s.output_len)]:
                if state.family not in moved:
                    moved[state.family] = route(state, replicas)
                moved[state.family].enqueue(state, first=bool(state.output_len))
    return len(moved)


def level(replicas: Sequence[Replica]) -> None:
    """Each target that has room, and no queue, takes one request for which another has none."""
    queues = [replica.scheduler.waiting for replica in replicas if replica.scheduler.is_overfull]
    for taker in replicas if any(queues) else ():
        if taker.link.ready and not taker.scheduler.is_full and not taker.scheduler.waiting:
            waiting = max(queues, key=len)
            state = next((state for state in waiting if len(state.family.members) == 1), None)
            if state and pages_for(len(state.tokens)) <= taker.scheduler.cache.pool.available:
                del waiting[state]
                taker.enqueue(state)
