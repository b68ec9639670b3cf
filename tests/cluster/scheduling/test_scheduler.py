"""The order of admission and preemption, against a target that computes nothing."""

import itertools
import random
from types import SimpleNamespace

import pytest

from outrider.cluster import routing
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.requests.request import BeamSettings
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.cluster.scheduling.scheduler import Limits, Scheduler
from outrider.cluster.scheduling.waiting import WaitingQueue
from outrider.pages import CacheGroup
from outrider.wire.worker_pb2 import CACHE_KIND_PAGED, Candidate, Reading, ResetReply, Verdict
from tests.support.fake_worker import FakeWorker, make_request


def blank_cache(pages):
    return KVCacheManager(1, ResetReply(pages=pages, cache=CACHE_KIND_PAGED))


def run(scheduler, plan):
    scheduler.cache.next_call()
    for work in plan:
        scheduler.cache.update(work.state, work.end)
    for work in plan:
        candidates = [Candidate(token=20 + rank, score=-rank) for rank in range(work.state.group.candidates())]
        verdict = Verdict(candidates=candidates, logprobs=[Reading()]) if candidates else Verdict(tokens=[20])
        scheduler.cache.accept(work.state, work.end, Outcome.of(verdict if work.decodes else Verdict()))
        scheduler.fork(work.state.group.commit(work.state, Outcome.of(verdict), work.decodes))
    scheduler.retire()


def test_an_urgent_prompt_is_read_before_the_rest_of_a_long_one():
    scheduler = Scheduler(Limits(4, 10), blank_cache(20), lambda _: None)
    long, equal, urgent = (
        make_request([token] * 50, priority=priority) for token, priority in [(2, 0), (3, 0), (4, -1)]
    )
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
    scheduler.enqueue(make_request(max_tokens=9, n=8).members[0])
    plan = scheduler.plan()
    scheduler.enqueue(make_request(priority=priority).members[0])
    run(scheduler, plan)
    assert [work.state.request.n for work in scheduler.plan()].count(8) == samples


def test_beams_that_have_died_out_give_their_states_to_the_next_step():
    info = FakeWorker([CacheGroup("full", 40), CacheGroup("recurrent", 4)]).info
    scheduler = Scheduler(Limits(4, 10), KVCacheManager(1, info), lambda _: None)
    scheduler.enqueue(make_request(max_tokens=9, beams=BeamSettings((4,))).members[0])
    for _ in range(5):
        run(scheduler, scheduler.plan())
        assert (len(scheduler.running), len(scheduler.waiting)) == (4, 0)


def test_a_request_moves_only_to_a_target_with_room_in_every_cache_group():
    info = FakeWorker([CacheGroup("full", 40), CacheGroup("recurrent", 1)]).info
    schedulers = [Scheduler(Limits(4, 10), KVCacheManager(1, info), lambda _: None) for _ in range(3)]
    replicas = [SimpleNamespace(client=SimpleNamespace(ready=True), scheduler=s, enqueue=s.enqueue) for s in schedulers]
    for scheduler in (schedulers[0], *schedulers[:2]):
        scheduler.enqueue(make_request(max_tokens=9).members[0])
        run(scheduler, scheduler.plan())
    routing.level(replicas)
    assert [scheduler.load for scheduler in schedulers] == [1, 1, 1]


@pytest.mark.parametrize("seed", range(10))
def test_the_queue_is_a_sorted_set(seed):
    rng, queue, expected = random.Random(seed), WaitingQueue(), set()
    states = [make_request(priority=rng.randint(-2, 2)).members[0] for _ in range(30)]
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

    states = [make_request(priority=Priority(rng.randrange(10**6))).members[0] for _ in range(4000)]
    for state in states:
        queue.add(state)
    for state in rng.sample(states, len(states)):
        queue.discard(state)
        list(itertools.islice(queue, 2))
    assert len(states) < next(comparisons) < 60 * len(states)
