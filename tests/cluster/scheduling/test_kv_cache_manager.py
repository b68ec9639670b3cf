"""The KV cache manager on its own: any order of its operations, and what its prefix cache finds."""

import random
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from outrider.cluster.requests.sequence_group import Fork
from outrider.cluster.scheduling.kv_cache_manager import KVCacheManager
from outrider.pages import CacheGroup, Window
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import Steps
from tests.support.fake_worker import LAYOUTS, FakeWorker, make_request, random_tree, run_machine

CHUNK, TREE_NODES = 40, 6
REACH = CHUNK + TREE_NODES


class CacheMachine(RuleBasedStateMachine):
    """It is freer than any scheduler. As on a drafter, sequences come, go and grow while a call is in flight."""

    def __init__(self, groups, seen):
        super().__init__()
        self.groups, self.seen = groups, seen
        self.worker = FakeWorker(groups)
        self.worker.sequences.reset(1)
        self.cache = KVCacheManager(1, self.worker.info, REACH)
        self.states, self.in_flight = [], []
        self.still_held = set()  # the sequences of the call in flight that have not been released since

    @initialize(seed=st.integers(0, 2**32))
    def start(self, seed):
        self.rng = random.Random(seed)

    @rule(moves=st.lists(st.sampled_from(["add", "readmit", "release", "call", "call", "call"]), min_size=6))
    def act(self, moves):
        for move in moves:
            getattr(self, move)()

    @rule()
    def reply(self):
        """Then some sequences are forked, some go on, and some are asked for the same token again."""
        for state, end, tree, path in self.in_flight:
            self.cache.acknowledge(state, end, tree)
            if end < len(state.tokens) or self.rng.random() < 0.1:
                continue
            if not tree.size and state in self.still_held and self.rng.random() < 0.3:
                self.fork(state)
            else:
                state.tokens += [*(tree.columns()[0][node - 1] for node in path), self.rng.randrange(2, 4)]
        self.in_flight = []

    @rule()
    def add(self):
        rng = self.rng
        earlier = rng.choice(self.states[-6:]).tokens if self.states else []
        prompt = earlier[: rng.randint(0, 130)] + [rng.randrange(2, 4)] * rng.randint(1, 40)
        self.states.append(make_request(prompt, cache_salt=rng.choice(["", "", "", "a"])).members[0])
        self.admit(self.states[-1])

    @rule()
    def readmit(self):
        if others := [state for state in self.states[-6:] if state not in self.cache]:
            self.admit(self.rng.choice(others))

    @rule()
    def release(self):
        if held := self.held():
            state = self.rng.choice(held)
            self.cache.release(state)
            self.still_held.discard(state)

    @rule()
    def call(self):
        self.reply()
        cache, rng, tasks, short = self.cache, self.rng, [], []
        for state in self.held():
            start = min(cache.computed(state), len(state.tokens) - 1)
            end = min(len(state.tokens), start + rng.choice([1, 17, CHUNK, CHUNK]))
            tree, path = random_tree(rng, rng.choice([0, TREE_NODES])) if end == len(state.tokens) else (FlatTree(), [])
            if rng.random() < 0.85 and cache.reserve(state, end + tree.size):
                assert cache.room(state) >= end + tree.size
                if end == len(state.tokens) and cache.knows(state) and rng.random() < 0.7:
                    short.append((state, None, tree))
                else:
                    tasks.append((state, cache.update(state, end), tree))
                self.in_flight.append((state, end, tree, path))
        call, steps = cache.next_call(), Steps()
        cache.write_steps([state for state, _, _ in short], steps, with_rewinds=True)
        self.seen["moved paths"] += sum(len(update.rewind.path) > 0 for _, update, _ in tasks)
        self.seen["moved paths of steps"] += sum(map(bool, steps.path_lengths))
        tasks += short
        self.worker.run(call, tasks, steps)
        self.still_held = {state for state, _, _ in tasks}
        self.seen.update(f"copies in group {each.group}" for each in call.copies)

    def held(self):
        return [state for state in self.states if state in self.cache]

    def admit(self, state):
        has_room, cost = self.cache.has_room_for(state), self.cache.cost(state, load=0)
        if self.cache.reserve(state, len(state.tokens)):
            assert self.cache.computed(state) == len(state.tokens) - cost
            self.seen["hits"] += self.cache.computed(state) > 0
        else:
            assert not has_room
            assert state not in self.cache

    def fork(self, parent):
        """As samples do before their first token, or as beams do, the last of which inherits from its parent."""
        children, is_beam = [parent.fork() for _ in range(self.rng.randint(1, 2))], self.rng.random() < 0.5
        for token, child in enumerate(children, 5):
            if is_beam:
                child.tokens.append(token)
            self.cache.fork(Fork(parent, child, inherits=is_beam and child is children[-1]))
        self.states += children
        if is_beam:
            self.cache.release(parent)
        else:
            parent.tokens.append(2)

    @invariant()
    def a_windowed_group_keeps_a_window_for_each_sequence(self):
        for group, pool in zip(self.groups, self.cache.pools, strict=True):
            if group.window:
                assert pool.in_use <= len(self.held()) * group.window.most_pages(REACH + TREE_NODES)

    def teardown(self):
        for state in self.held():
            self.cache.release(state)
        assert [pool.available for pool in self.cache.pools] == [group.size for group in self.groups]


@pytest.mark.parametrize("examples", [20, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_row_reads_what_it_should_and_nothing_leaks(layout, examples):
    groups, seen = LAYOUTS[layout], Counter()
    run_machine(lambda: CacheMachine(groups, seen), examples, steps=50)
    events = [
        "hits",
        "moved paths",
        "moved paths of steps",
        *(f"copies in group {index}" for index in range(len(groups))),
    ]
    assert min(seen[event] for event in events) > 0, seen


GEMMA = [CacheGroup("full", 400), CacheGroup("windowed", 24, Window(32, 0))]
QWEN = [CacheGroup("full", 400), CacheGroup("recurrent", 6)]


class Chats:
    """Serves one request at a time."""

    def __init__(self, groups):
        self.worker = FakeWorker(groups)
        self.worker.sequences.reset(1)
        self.cache = KVCacheManager(1, self.worker.info, REACH)
        self.most_in_use = 0  # of the last group

    def serve(self, prompt, answer=()):
        """Returns how many tokens were cached."""
        cache, state, answer = self.cache, make_request(prompt).members[0], [*answer, 0]
        assert cache.reserve(state, len(prompt))
        cached = cache.computed(state)
        while answer:
            assert cache.reserve(state, len(state.tokens))
            end = cache.call_end(state, min(len(state.tokens), cache.computed(state) + CHUNK))
            update = cache.update(state, end)
            self.most_in_use = max(self.most_in_use, cache.pools[-1].in_use)
            self.worker.run(cache.next_call(), [(state, update, FlatTree())])
            cache.acknowledge(state, end, FlatTree())
            if end == len(state.tokens):
                state.tokens.append(answer.pop(0))
        cache.release(state)
        cache.audit()
        return cached


@pytest.mark.parametrize("groups", [GEMMA, QWEN], ids=["windowed", "recurrent"])
@pytest.mark.parametrize("length", range(600, 616, 3))
def test_the_next_turn_of_a_long_chat_hits_even_if_the_template_rewrites_the_last(groups, length):
    chats, prompt, answer = Chats(groups), [2] * length, [3] * 100
    chats.serve(prompt, answer)
    chats.serve([4] * 500, answer)  # more pages than the windowed pool has, and more boundaries than there are states
    assert chats.serve([*prompt[:-5], 5, *answer]) == (length - 8) // 16 * 16
    assert chats.serve([*prompt, *answer, 6]) == (length + 100) // 16 * 16
    assert chats.most_in_use <= (7 if groups is GEMMA else 2)


@pytest.mark.parametrize("groups", [GEMMA, QWEN], ids=["windowed", "recurrent"])
def test_a_long_system_prompt_hits_once_two_requests_have_shared_it(groups):
    chats, system = Chats(groups), [2] * 500
    for token in range(10, 16):  # so that the pools are full of other prefixes
        chats.serve([token] * 100)
    found = [chats.serve(system + [token] * 90, [3] * 20) for token in range(3, 10)]
    assert found == [0, 0, 496, 496, 496, 496, 496]


def test_the_checkpoints_of_earlier_turns_make_way_for_those_of_other_chats():
    chats, answer = Chats([CacheGroup("full", 400), CacheGroup("recurrent", 2 * 6 + 2)]), [3] * 32
    prompts = [[token] * 100 for token in range(10, 16)]
    for turn in range(4):
        found = [chats.serve(prompt, answer) for prompt in prompts]
        assert found == [(len(prompts[0]) - 31) // 16 * 16 if turn else 0] * 6
        prompts = [prompt + answer + [5] * 30 for prompt in prompts]


def test_a_second_question_about_a_document_hits_although_the_windowed_pool_is_full():
    chats = Chats([CacheGroup("full", 400), CacheGroup("windowed", 128, Window(32, 0))])
    for token in range(10, 34):
        chats.serve([token] * 100)
    assert [chats.serve([2] * 496 + [token] * 60, [3] * 20) for token in (4, 5)] == [0, 496]


def test_the_windowed_pages_that_a_prompt_will_need_are_set_aside():
    groups = [CacheGroup("full", 400), CacheGroup("windowed", 24, Window(256, 0))]
    cache = KVCacheManager(1, FakeWorker(groups).info, REACH)
    first, second, short = (make_request([token] * length).members[0] for token, length in [(2, 500), (3, 500), (4, 9)])
    assert cache.reserve(first, 500)
    assert cache.pools[1].in_use == 3  # of the 20 that it will hold
    assert not cache.has_room_for(second)
    assert not cache.reserve(second, 500)
    assert cache.has_room_for(short)
    assert cache.reserve(short, 9)


def test_a_prompt_that_passes_two_resume_points_in_one_chunk_leaves_both():
    chats, system = Chats(QWEN), [2] * 80
    chats.serve(system + [3] * 30)
    chats.serve(system + [4] * 30)
    assert [chats.serve(system + [4] * 25 + [5]), chats.serve([*system, 6])] == [96, 80]


def test_a_single_state_serves_without_checkpoints():
    chats = Chats([CacheGroup("full", 20), CacheGroup("recurrent", 1)])
    assert [chats.serve([2] * 60, [3] * 20) for _ in range(2)] == [0, 0]
