"""Any load, round by round: the scheduler keeps its order and its limits, and each row reads the right cache."""

import random
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from outrider.cluster.requests.decoder import FinishReason
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.requests.request import BeamSettings
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.cluster.scheduling.scheduler import Limits, Scheduler
from outrider.wire.worker_pb2 import Candidate, Reading, Steps, Verdict
from outrider.workers.sequences import Walk
from tests.support.fake_worker import LAYOUTS, FakeWorker, make_request, random_tree, run_machine

SEEDS = st.integers(0, 2**32)
TREE_NODES = 6


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self, groups, seen):
        super().__init__()
        self.groups, self.seen = groups, seen
        self.requests, self.left, self.scheduler = [], [], None

    @initialize(seed=SEEDS)
    def start(self, seed):
        self.rng = random.Random(seed)
        self.limits = Limits(self.rng.randint(1, 8), self.rng.choice([7, 40, 70]), TREE_NODES)
        self.scheduler = Scheduler(self.limits, self.new_cache(), self.left.append)

    def new_cache(self):
        self.worker = FakeWorker(self.groups)
        self.worker.sequences.reset(1)
        return KVCacheManager(1, self.worker.info, self.limits.reach)

    @rule(count=st.integers(1, 3), rounds=st.integers(0, 12))
    def arrive(self, count, rounds):
        rng = self.rng
        for _ in range(count):
            earlier = rng.choice(self.requests).members[0].tokens if self.requests else []
            prompt = earlier[: rng.randint(0, 100)] + [rng.randrange(2, 5)] * rng.randint(1, 40)
            shape = rng.choice([{}, {}, {"n": rng.randint(2, 5)}, {"beams": BeamSettings((2, rng.randint(1, 4)))}])
            fields = {"priority": rng.choice([-(2**63), -1, 0, 0, 3]), "cache_salt": rng.choice(["", "", "", "a"])}
            self.requests.append(make_request(prompt, rng.randint(1, 30), **shape, **fields))
            self.scheduler.enqueue(self.requests[-1].members[0])
        self.run(rounds)

    @rule(rounds=st.integers(1, 20))
    def run(self, rounds):
        """As the replica does, it plans a round before it commits the last, where the scheduler allows that."""
        in_flight = None
        for _ in range(rounds):
            coming = in_flight and {work.state: tree.size + 1 for work, tree, _ in in_flight if work.decodes}
            if in_flight and self.rng.random() < 0.1:
                self.cancel()
            works = [work for work, _, _ in in_flight or ()]
            if not in_flight or self.rng.random() < 0.2 or not self.scheduler.make_room_ahead(works, coming):
                self.commit(in_flight or ())
                in_flight = coming = None
            self.seen["overlaps"] += coming is not None
            sent = self.verify(self.plan(coming))
            self.commit(in_flight or ())
            in_flight = sent
        self.commit(in_flight or ())

    @precondition(lambda self: self.scheduler.load)
    @rule()
    def cancel(self):
        request = self.rng.choice([request for request in self.requests if not request.finished] or self.requests)
        request.end(FinishReason.CANCELLED)
        self.scheduler.drop(request)
        self.scheduler.retire()

    @precondition(lambda self: len(self.scheduler.running) > 2)
    @rule()
    def lose_the_worker_in_a_call(self):
        self.verify(self.plan())
        lost = self.scheduler.cache
        self.scheduler.restart(self.new_cache())
        lost.audit()

    @invariant()
    def every_unfinished_sequence_is_in_one_place(self):
        if self.scheduler:
            places = Counter([*self.scheduler.running, *self.scheduler.waiting])
            unfinished = [state for request in self.requests for state in request.members if not state.finished]
            assert all(places[state] == 1 or state.parked for state in unfinished)
            assert places.keys() <= set(unfinished)

    def teardown(self):
        """Nothing is left waiting for ever, and nothing has leaked."""
        if self.scheduler:
            while self.scheduler.load:
                self.run(1)
            assert all(request.finished for request in self.requests)
            assert [pool.in_use for pool in self.scheduler.cache.pools] == [0] * len(self.groups)
            self.seen["preemptions"] += self.scheduler.preemptions
            self.seen["hits"] += sum(request.cached_tokens > 0 for request in self.requests)

    def plan(self, coming=None):
        scheduler, before = self.scheduler, list(self.scheduler.running)
        self.left.clear()
        plan = scheduler.plan(coming)
        stayed = [state for state in before if state not in self.left]
        admitted = [state.group.rank for state in scheduler.running if state not in stayed]
        preempted = [state.group.rank for state in self.left if not state.parked]
        assert all(rank <= other.group.rank for rank in admitted for other in scheduler.waiting)
        assert all(state.group.rank <= rank for state in stayed for rank in preempted)
        assert len(scheduler.running) <= self.limits.max_num_seqs
        assert sum(work.end - work.start for work in plan if work.end - work.start > 1) <= self.limits.prefill_chunk
        assert plan or not scheduler.load or coming is not None
        return sorted(plan, key=lambda work: work.is_step)

    def verify(self, plan):
        """Returns each work with its tree and its verdict, which the worker has recorded too."""
        if not plan:
            return []
        cache, steps = self.scheduler.cache, Steps()
        drafts = [random_tree(self.rng, TREE_NODES * (w.may_draft and not w.state.request.beams)) for w in plan]
        sizes = self.scheduler.fit(plan, [tree.size for tree, _ in drafts])
        trees = [tree.first(size) for (tree, _), size in zip(drafts, sizes, strict=True)]
        updates = [None if work.is_step else cache.update(work.state, work.end) for work in plan]
        cache.write_steps([work.state for work in plan if work.is_step], steps, with_rewinds=False)
        call = cache.next_call()
        sequences = self.worker.run(call, list(zip([work.state for work in plan], updates, trees, strict=True)), steps)
        self.seen["forks"] += len(call.forks)
        sent = []
        for work, sequence, tree, (_, path) in zip(plan, sequences, trees, drafts, strict=True):
            verdict = Verdict() if sequence.has_ended or not work.decodes else self.verdict(work.state, tree, path)
            if verdict.tokens:
                sequence.record(Walk(verdict.tokens[:], [0, *verdict.path]), has_failed=False)
                self.seen["moved paths"] += bool(sequence.accepted()[1])
            sent.append((work, tree, verdict))
        return sent

    def verdict(self, state, tree, path):
        if scores := sorted(self.rng.random() for _ in range(state.group.candidates())):
            candidates = [Candidate(token=20 + rank, score=-score) for rank, score in enumerate(scores)]
            return Verdict(candidates=candidates, logprobs=[Reading()])
        path = [node for node in path if node <= tree.size]
        return Verdict(path=path, tokens=[*(tree.columns()[0][node - 1] for node in path), 20 + state.choice])

    def commit(self, sent):
        for work, tree, verdict in sent:
            if not (state := work.state).finished:
                outcome = Outcome.of(verdict, tree)
                self.scheduler.cache.accept(state, len(state.tokens) if work.decodes else work.end, outcome)
                self.scheduler.fork(state.group.commit(state, outcome, work.decodes))
        self.scheduler.retire()


@pytest.mark.parametrize("examples", [12, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_load_is_served_in_order_from_the_right_caches_and_to_its_end(layout, examples):
    seen = Counter()
    run_machine(lambda: SchedulerMachine(LAYOUTS[layout], seen), examples, steps=25)
    assert min(seen[event] for event in ("preemptions", "hits", "forks", "moved paths")) > 0, seen
    assert (seen["overlaps"] > 0) == (LAYOUTS[layout][-1].kind != "recurrent")
