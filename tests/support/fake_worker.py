"""A worker whose caches hold token prefixes in place of keys, values and states, so that any wrong read shows.

It is the real `SequenceTable` over a model that checks all that each row would read.
"""

import itertools
from types import SimpleNamespace

from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.beams import BeamSearch
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.decoding.history import History
from outrider.models.interface import Abilities
from outrider.pages import CacheGroup, Window, slot_of
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import SequenceSettings, Steps, Tree
from outrider.workers.description import describe
from outrider.workers.sequences import SequenceTable
from tests.support.vocabulary import VOCABULARY

_METRICS = Metrics("m")
_IDS = itertools.count(1)

# Pools that hold a few sequences at most.
LAYOUTS = {
    "dense": [CacheGroup("full", 14)],
    "windowed": [CacheGroup("windowed", 12, Window(28, 4))],
    "full and windowed": [CacheGroup("full", 24), CacheGroup("windowed", 11, Window(17, 0))],
    "hybrid": [CacheGroup("full", 15), CacheGroup("recurrent", 4)],
    "all kinds": [CacheGroup("full", 30), CacheGroup("windowed", 20, Window(40, 17)), CacheGroup("recurrent", 9)],
}


class PrefixModel:
    """An entry holds (owner, token, ...): the cache key and all the tokens up to its own. So does a state."""

    def __init__(self, groups):
        self.groups = groups
        self.slots = [{} for _ in groups]

    def abilities(self):
        return Abilities(self.groups[0].size, 10**6, groups=self.groups)

    def move(self, sources, destinations, group=0):
        assert len(set(destinations)) == len(destinations)
        self.slots[group].update(zip(destinations, [self.slots[group].get(slot) for slot in sources], strict=True))

    def forward(self, spans):
        """Each span comes with what precedes it, and with the prefix that each of its rows ends."""
        for index, (group, slots) in enumerate(zip(self.groups, self.slots, strict=True)):
            if group.kind == "recurrent":
                used = [slot for span, *_ in spans for slot in (span.state.slot, span.state.checkpoint_slot)]
                used = [slot for slot in used if slot is not None]
                assert len(set(used)) == len(used)
                assert max(used) < group.size
                for span, before, rows in spans:
                    _recur(slots, span, before, rows)
                continue
            written = {}
            for span, _, rows in spans:
                table = span.page_table(index)
                assert max(table) < group.size
                for entry, prefix in enumerate(rows, span.start):
                    assert written.setdefault(slot_of(table, entry), prefix) == prefix
            slots.update(written)
            for span, before, rows in spans:
                _attend(slots, span.page_table(index), group.window, span.start, before, rows)


def _attend(slots, table, window, start, before, rows):
    for entry in range(start):
        if not window or entry < window.sinks or entry > start - window.recent:
            assert slots.get(slot_of(table, entry)) == before[: entry + 2], f"entry {entry} is wrong"
    assert [slots[slot_of(table, entry)] for entry in range(start, start + len(rows))] == rows


def _recur(slots, span, before, rows):
    """A slot holds (state, the last tree's nodes)."""
    use = span.state
    state, nodes = slots[use.slot] if span.start else (before, ())
    passed = [*(nodes[node] for node in use.accepted), *rows[: span.plain]]
    for prefix in passed:
        assert prefix[:-1] == state, "the state is not the one before this token"
        state = prefix
    assert state == rows[span.plain][:-1], "the state is not the one before the root"
    slots[use.slot] = state, rows[span.plain :]
    if use.checkpoint_slot is not None:
        [checkpoint] = [prefix for prefix in passed if len(prefix) - 1 == use.checkpoint_at]
        slots[use.checkpoint_slot] = checkpoint, ()


class FakeWorker:
    def __init__(self, groups):
        self.model = PrefixModel(groups)
        self.info = describe(self.model)
        pipeline = SimpleNamespace(history=lambda settings: History(settings, None, 0, None))
        self.sequences = SequenceTable(self.model, pipeline)

    def run(self, call, tasks, steps=None):
        """Each task is (a `DecoderState`, its update, the tree after its last token). The steps' have no update.

        Returns the sequences.
        """
        with self.sequences.apply(call, [update for _, update, _ in tasks if update], steps or Steps()) as sequences:
            spans = []
            for (state, _, tree), sequence in zip(tasks, sequences, strict=True):
                if sequence.has_ended:
                    continue
                shared = min(len(state.tokens), len(sequence.history.tokens))  # either may be ahead
                assert sequence.history.tokens[:shared] == state.tokens[:shared]
                known = (state.request.cache_salt, *sequence.history.tokens[: sequence.end])
                rows = [known[: entry + 2] for entry in range(sequence.start, sequence.end - 1)]
                rows += [known + path for path in tree.paths()]
                spans.append((sequence.span(Trees.join([tree]).shape.masks[0]), known[: sequence.start + 1], rows))
            if spans:
                self.model.forward(spans)
        return sequences


def make_request(prompt=(9,), max_tokens=1, **fields):
    """A `SequenceGroup` that has arrived after all earlier ones."""
    request = Request(
        prompt=tuple(prompt), max_tokens=max_tokens, settings=SequenceSettings(prompt_len=len(prompt)), **fields
    )
    made = (BeamSearch if request.beams else SequenceGroup)(request, VOCABULARY, _IDS, _METRICS)
    made.arrival = next(_IDS)
    return made


def random_tree(rng, nodes):
    """A tree of up to so many nodes, and a path from its root."""
    count = rng.randint(0, nodes)
    parents = [rng.randint(max(0, node - 2), node) for node in range(count)]
    path = [rng.randint(0, count)]
    while path[0]:
        path.insert(0, parents[path[0] - 1])
    return FlatTree.of(Tree(tokens=range(30, 30 + count), parents=parents)), path[1:]


def run_machine(machine, examples, steps):
    """The same examples each time, and no files left behind."""
    options = settings(
        max_examples=examples,
        stateful_step_count=steps,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # the rules draw seeds, which do not shrink
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)
