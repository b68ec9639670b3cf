"""The order of admission and preemption, against a target that computes nothing."""

import itertools
import random

import pytest

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.beams import BeamSearch
from outrider.cluster.requests.decoder import FinishReason
from outrider.cluster.requests.request import BeamSettings, Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.cluster.scheduling.scheduler import Limits, Scheduler
from outrider.cluster.scheduling.waiting import WaitingQueue
from outrider.wire.worker_pb2 import CACHE_KIND_PAGED, Candidate, Reading, ResetReply, SequenceSettings, Tree, Verdict
from tests.support.vocabulary import VOCABULARY

METRICS = Metrics("m")
IDS = itertools.count(1)


def group(prompt=(9,), max_tokens=1, **fields):
    request = Request(prompt=tuple(prompt), max_tokens=max_tokens, settings=SequenceSettings(), **fields)
    made = (BeamSearch if request.beams else SequenceGroup)(request, VOCABULARY, IDS, METRICS)
    made.arrival = next(IDS)
    return made


def blank_cache(pages):
    return KVCacheManager(1, ResetReply(pages=pages, cache=CACHE_KIND_PAGED))


def run(scheduler, plan):
    scheduler.cache.next_call()
    for work in plan:
        scheduler.cache.update(work.state, work.end)
    for work in plan:
        candidates = [Candidate(token=20 + rank, score=-rank) for rank in range(work.state.group.candidates())]
        verdict = Verdict(candidates=candidates, logprobs=[Reading()]) if candidates else Verdict(tokens=[20])
        scheduler.cache.acknowledge(work.state, work.end, Tree())
        scheduler.fork(work.state.group.commit(work.state, Tree(), verdict, work.decodes))
    scheduler.retire()


def random_group(rng):
    prompt = [rng.randrange(2, 5)] * rng.randint(1, 50)
    shape = rng.choice([{}, {}, {"n": rng.randint(2, 6)}, {"beams": BeamSettings((2, rng.randint(1, 6)))}])
    return group(prompt, rng.randint(1, 40), priority=rng.choice([-(2**63), -1, 0, 0, 3]), **shape)


@pytest.mark.parametrize("seed", range(40))
def test_any_load_is_served_in_order_and_to_its_end(seed):
    rng, left = random.Random(seed), []
    pages, limits = rng.randint(6, 14), Limits(rng.randint(1, 8), rng.choice([7, 40, 500]))
    scheduler = Scheduler(limits, blank_cache(pages), left.append)
    coming, arrived = 20, []
    for _ in range(20_000):
        if coming and rng.random() < 0.2:
            coming -= 1
            arrived.append(random_group(rng))
            scheduler.enqueue(arrived[-1].members[0])
        if arrived and rng.random() < 0.01:
            (cancelled := rng.choice(arrived)).end(FinishReason.CANCELLED)
            scheduler.drop(cancelled)
            scheduler.retire()
        if rng.random() < 0.01:
            scheduler.restart(blank_cache(pages))

        before = list(scheduler.running)
        left.clear()
        plan = scheduler.plan()
        stayed = [state for state in before if state not in left]
        admitted = [state.group.rank for state in scheduler.running if state not in stayed]
        preempted = [state.group.rank for state in left if not state.parked]
        waiting = [state.group.rank for state in scheduler.waiting]
        assert all(rank <= other for rank in admitted for other in waiting)
        assert all(state.group.rank <= rank for state in stayed for rank in preempted)
        assert len(scheduler.running) <= limits.max_num_seqs
        assert plan or not scheduler.load
        run(scheduler, plan)
        if not coming and not scheduler.load:
            break
    assert [each.finished for each in arrived] == [True] * 20
    assert scheduler.cache.pool.available == pages


def test_an_urgent_prompt_is_read_before_the_rest_of_a_long_one():
    scheduler = Scheduler(Limits(4, 10), blank_cache(20), lambda _: None)
    long, equal, urgent = (group([token] * 50, priority=priority) for token, priority in [(2, 0), (3, 0), (4, -1)])
    served = []
    for arriving in (long, equal, urgent):
        scheduler.enqueue(arriving.members[0])
        plan = scheduler.plan()
        served += [work.state.group for work in plan]
        run(scheduler, plan)
    assert served == [long, long, urgent]


@pytest.mark.parametrize(("priority", "samples"), [(0, 4), (-1, 3)])
def test_samples_leave_room_for_a_more_urgent_request(priority, samples):
    scheduler = Scheduler(Limits(4, 10), blank_cache(20), lambda _: None)
    scheduler.enqueue(group(max_tokens=9, n=8).members[0])
    plan = scheduler.plan()
    scheduler.enqueue(group(priority=priority).members[0])
    run(scheduler, plan)
    assert [work.state.request.n for work in scheduler.plan()].count(8) == samples


@pytest.mark.parametrize("seed", range(10))
def test_the_queue_is_a_sorted_set(seed):
    rng, queue, expected = random.Random(seed), WaitingQueue(), set()
    states = [group(priority=rng.randint(-2, 2)).members[0] for _ in range(30)]
    for _ in range(500):
        state = rng.choice(states)
        assert (state in queue) == (state in expected)
        (queue.discard if state in expected else queue.add)(state)
        expected ^= {state}
        in_order = sorted(expected, key=lambda each: (each.request.priority, states.index(each)))
        assert (list(queue), len(queue), queue.first) == (in_order, len(expected), next(iter(in_order), None))


def test_a_long_queue_costs_few_comparisons_for_each_request():
    comparisons, rng, queue = itertools.count(), random.Random(0), WaitingQueue()

    class Priority(int):
        def __lt__(self, other):
            next(comparisons)
            return int(self) < int(other)

    states = [group(priority=Priority(rng.randrange(10**6))).members[0] for _ in range(4000)]
    for state in states:
        queue.add(state)
    for state in rng.sample(states, len(states)):
        queue.discard(state)
        list(itertools.islice(queue, 2))
    assert len(states) < next(comparisons) < 60 * len(states)
