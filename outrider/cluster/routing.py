"""Which target serves a request. Moving one costs nothing but its cache."""

from collections.abc import Sequence

from outrider.cluster.decoder import DecoderState
from outrider.cluster.replica import Replica


def route(state: DecoderState, replicas: Sequence[Replica]) -> Replica:
    """A ready target, with a free seat if there is one, and then by its load and what it has cached."""

    def cost(replica: Replica) -> tuple[bool, bool, int]:
        scheduler = replica.scheduler
        return not replica.link.ready, scheduler.seats <= 0, scheduler.cache.cost(state, scheduler.load)

    return min(replicas, key=cost) if len(replicas) > 1 else replicas[0]


def fail_over(replicas: Sequence[Replica]) -> int:
    """Move the requests of failed targets, once their rounds have ended, and say how many. A family stays together."""
    moved: dict[object, Replica] = {}
    if any(replica.link.ready for replica in replicas):
        for failed in (replica for replica in replicas if not replica.link.ready and not replica.scheduler.running):
            while failed.scheduler.waiting:
                state, _ = failed.scheduler.waiting.popitem(last=False)
                if state.family not in moved:
                    moved[state.family] = route(state, replicas)
                moved[state.family].enqueue(state, first=bool(state.output_len))
    return len(moved)


def level(replicas: Sequence[Replica]) -> None:
    """A target with free seats takes over requests for which another has none."""
    for taker in (replica for replica in replicas if replica.link.ready):
        while taker.scheduler.seats > 0 and (giver := min(replicas, key=_seats)).scheduler.seats < 0:
            waiting = giver.scheduler.waiting
            if not (state := next((state for state in waiting if len(state.family.members) == 1), None)):
                return
            del waiting[state]
            taker.enqueue(state)


def _seats(replica: Replica) -> int:
    return replica.scheduler.seats
