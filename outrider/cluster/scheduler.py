"""Who runs in a round: continuous batching with chunked prefill, admission and preemption.

One rule covers prefill, decoding and recovery: a request's computed tokens catch up with its known ones.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from outrider.cluster.decoder import DecoderState
from outrider.cluster.family import Family, Fork
from outrider.cluster.mirror import NEW_SEQUENCE_BYTES, CacheMirror
from outrider.cluster.trees import subtree
from outrider.wire.worker_pb2 import Tree

CRASHES_UNTIL_ALONE = 2


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    prefill_chunk: int  # prompt tokens in one round, over all requests


@dataclass(frozen=True, eq=False)
class Work:
    """Compute a request's tokens [start, end)."""

    state: DecoderState
    start: int
    end: int
    decodes: bool  # it reaches the last token
    may_draft: bool  # and that is not the prompt's: the first token never waits for a drafter, nor does a replay


Plan = Sequence[Work]


class Scheduler:
    def __init__(self, limits: Limits, cache: CacheMirror, on_leave: Callable[[DecoderState], None]) -> None:
        """`on_leave` is told of each request that stops running, for good or not."""
        self.cache = cache
        self.waiting: OrderedDict[DecoderState, None] = OrderedDict()
        self.running: list[DecoderState] = []  # oldest first
        self.preemptions = 0
        self._lacking_pages: DecoderState | None = None
        self._limits = limits
        self._on_leave = on_leave

    @property
    def max_num_seqs(self) -> int:
        return self._limits.max_num_seqs

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def vacancies(self) -> int:
        """How many more sequences could run at once. Negative when some have to wait."""
        return self._limits.max_num_seqs - self.load

    @property
    def crowd(self) -> int:
        """How large the batch is going to be, once those that wait for their prefill have had it."""
        return (
            len(self.running) if self.is_overfull and self._lacking_pages else min(self.load, self._limits.max_num_seqs)
        )

    @property
    def is_full(self) -> bool:
        return self.vacancies == 0 or self.is_overfull

    @property
    def is_overfull(self) -> bool:
        """Some request has to wait, for a vacancy or for pages."""
        return self.vacancies < 0 or self._lacking_pages in self.waiting

    def enqueue(self, state: DecoderState, first: bool = False) -> None:
        if state is self._lacking_pages:  # it has been elsewhere since
            self._lacking_pages = None
        self.waiting[state] = None
        self.waiting.move_to_end(state, last=not first)

    def plan(self) -> Plan:
        self._grow_or_preempt()
        self._make_way_for_beams()
        suspects = [state for state in self.running if len(state.crashes) >= CRASHES_UNTIL_ALONE]
        plan: list[Work] = []
        budget, admissions = self._limits.prefill_chunk, self._admissions()
        candidates = iter(suspects[:1] or [state for state in self.running if not state.parked])
        while state := next(candidates, None) or (next(admissions, None) if budget and not suspects else None):
            if len(state.crashes) >= CRASHES_UNTIL_ALONE and not suspects:
                return self.plan()  # just admitted; it runs alone, so that another crash is surely its own
            start, known = self.cache.computed(state), len(state.tokens)
            is_prefill = known - start > 1 and not state.replay
            end = min(known, start + budget) if is_prefill else known
            if end > start:
                may_draft = end == known and state.output_len > 0 and not state.replay
                plan.append(Work(state, start, end, end == known, may_draft))
                budget -= end - start if is_prefill else 0
        return plan

    def fit(self, work: Work, tree: Tree) -> Tree:
        """As much of a tree as there are pages for. No request is preempted for it."""
        room = self.cache.room(work.state) - work.end
        if room < len(tree.tokens):
            tree = subtree(tree, range(1, room + 1))
        self.cache.reserve(work.state, work.end + len(tree.tokens))
        return tree

    def fork(self, forks: Sequence[Fork]) -> None:
        """A child runs beside its parent if there is room. If not, it is as if it had been preempted."""
        vacancies = self._limits.max_num_seqs - sum(not state.finished for state in self.running) if forks else 0
        for fork in forks:
            if fork.child.finished:
                continue
            if vacancies > 0 and self.cache.fork(fork):
                self.running.insert(self.running.index(fork.parent), fork.child)
                vacancies -= 1
            else:
                self.enqueue(fork.child, first=True)

    def drop(self, family: Family) -> None:
        """Forget a finished request's waiting sequences. Those that are running go at the next `retire`."""
        for state in family.members:
            self.waiting.pop(state, None)

    def retire(self) -> None:
        for state in [state for state in self.running if state.finished]:
            self._leave(state)
        if not self.running and self.cache.pool.available != self.cache.pool.size:
            raise AssertionError(f"{self.cache.pool.size - self.cache.pool.available} pages have leaked")

    def restart(self, cache: CacheMirror) -> None:
        """The target has lost its cache, which is the same as preempting everything."""
        while self.running:
            self._preempt_youngest()
        self.cache = cache

    def _grow_or_preempt(self) -> None:
        """Give each running request a slot for its newest token, at the expense of the youngest."""
        index = 0
        while index < len(self.running):
            state = self.running[index]
            if self.cache.reserve(state, len(state.tokens)):
                index += 1
            else:
                self._preempt_youngest()
                self.preemptions += 1

    def _make_way_for_beams(self) -> None:
        """A parked beam must not hold the pages or the vacancy that the beam it waits for needs."""
        for state in [state for state in self.running if state.parked]:
            if any(beam in self.waiting for beam in state.family.members):
                self._leave(state)

    def _admissions(self) -> Iterator[DecoderState]:
        """A sequence costs both sides time by its size, even if the prefix cache leaves it no prefill to do."""
        admitted_bytes = 0
        while admitted_bytes < NEW_SEQUENCE_BYTES and (state := self._admit()):
            admitted_bytes += state.size
            yield state

    def _admit(self) -> DecoderState | None:
        """In order of arrival, and only with pages for the whole prompt, so that no prefill is wasted."""
        if not self.waiting or len(self.running) >= self._limits.max_num_seqs:
            return None
        state = next(iter(self.waiting))
        self._lacking_pages = None if self.cache.reserve(state, len(state.tokens)) else state
        if self._lacking_pages:
            return None
        del self.waiting[state]
        self.running.append(state)
        state.family.admit(self.cache.computed(state))
        return state

    def _preempt_youngest(self) -> None:
        state = self.running[-1]
        self._leave(state)
        if not state.finished and not state.parked:
            self.enqueue(state, first=True)

    def _leave(self, state: DecoderState) -> None:
        self.running.remove(state)
        state.replay = False  # catching up from nothing is no replay
        self.cache.release(state)
        self._on_leave(state)
