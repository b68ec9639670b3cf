"""The scheduler picks the sequences of each round: continuous batching with chunked prefill and preemption.

One rule covers prefill, decoding and recovery: a sequence's computed tokens catch up with its known ones.
Sequences are admitted and get the prefill budget in the order of `SequenceGroup.rank`, and are preempted in reverse.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.sequence_group import Fork, SequenceGroup
from outrider.cluster.scheduling.kv_cache_manager import NEW_SEQUENCE_BYTES, KVCacheManager
from outrider.cluster.scheduling.waiting import WaitingQueue
from outrider.wire.trees import FlatTree

CRASHES_UNTIL_ALONE = 2  # a sequence that was in this many failed calls runs alone, to see whether it is the cause


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    prefill_chunk: int  # prompt tokens in one round, over all requests
    tree_nodes: int = 0  # in one sequence's tree, not counting its root

    @property
    def reach(self) -> int:
        """The most entries that a round adds to one sequence."""
        return self.prefill_chunk + self.tree_nodes


class Work(NamedTuple):
    """One sequence's part of a round: compute its tokens [start, end).

    If the round is planned while the sequence's last verdict is still to come, those are the furthest they can be.
    """

    state: DecoderState
    start: int
    end: int
    decodes: bool  # it reaches the sequence's last token, so the target samples
    may_draft: bool  # false for the first output token and for a replay, neither of which waits for a drafter
    is_step: bool = False  # the target goes on from its own last verdict


Plan = Sequence[Work]


class Scheduler:
    def __init__(self, limits: Limits, cache: KVCacheManager, on_leave: Callable[[DecoderState], None]) -> None:
        """`on_leave` is called for each sequence that stops running, whether it has finished or is preempted."""
        self.cache = cache
        self.waiting = WaitingQueue()
        self.running: list[DecoderState] = []  # by rank
        self.preemptions = 0
        self._lacking_pages: DecoderState | None = None  # the sequence whose admission last failed for lack of pages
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
    def expected_batch_size(self) -> int:
        """How large the batch will be once the waiting sequences that fit have been prefilled."""
        if self.is_overfull and self._lacking_pages:
            return len(self.running)
        return min(self.load, self._limits.max_num_seqs)

    @property
    def is_full(self) -> bool:
        return self.vacancies == 0 or self.is_overfull

    @property
    def is_overfull(self) -> bool:
        """Whether some sequence has to wait, for a place in the batch or for pages."""
        return self.vacancies < 0 or (self._lacking_pages is not None and self._lacking_pages in self.waiting)

    @property
    def free_slots(self) -> int:
        """How many more sequences the batch has room for, whether or not any are waiting."""
        return self._limits.max_num_seqs - sum(not state.finished for state in self.running)

    @property
    def blocked(self) -> DecoderState | None:
        """The first waiting sequence, if it cannot be admitted now."""
        first = self.waiting.first
        return first if first is self._lacking_pages or len(self.running) >= self._limits.max_num_seqs else None

    def enqueue(self, state: DecoderState) -> None:
        if state is self._lacking_pages:  # it has been in another target's queue since
            self._lacking_pages = None
        self.waiting.add(state)

    def make_room_ahead(self, in_flight: Plan, most_new_tokens: Mapping[DecoderState, int]) -> bool:
        """Prepare to plan a round before the last one's verdicts are known. False if the plan would depend on them."""
        cache = self.cache
        if not cache.can_plan_ahead or any(state.crashes for state in self.running):
            return False
        for state, _, end, _, _, is_step in in_flight:
            if not is_step and state in cache:
                if state.group.will_fork or state.group.scored is not None:
                    return False
                cache.acknowledge(state, end, FlatTree())  # if that call fails, so does every later one
        for state in self.running:
            needed = len(state.tokens) + most_new_tokens.get(state, 0)
            if cache.reserve_some(state, needed) < needed and (
                state in most_new_tokens or not cache.reserve(state, needed)
            ):
                return False
        return True

    def plan(self, most_new_tokens: Mapping[DecoderState, int] | None = None) -> Plan:
        """While a round is in flight, `most_new_tokens` has the sequences that it decodes. Call `make_room_ahead`."""
        if most_new_tokens is None:
            self._grow_or_preempt()
        self._make_way_for_beams()
        suspects = [state for state in self.running if len(state.crashes) >= CRASHES_UNTIL_ALONE]
        if suspects and most_new_tokens is not None:
            return []  # it is alone only once the round in flight has ended
        plan: list[Work] = []
        budget = self._limits.prefill_chunk
        candidates = suspects[:1] or self._candidates(has_budget=lambda: budget > 0)
        for state in candidates:
            if len(state.crashes) >= CRASHES_UNTIL_ALONE and not suspects:
                return self.plan(most_new_tokens)  # a suspect was just admitted, so plan again with it alone
            known, coming = len(state.tokens), most_new_tokens.get(state, 0) if most_new_tokens else 0
            if coming or self.cache.follows_verdict(state):
                if not coming or known + 1 < state.request.longest:  # or else that round is surely its last
                    plan.append(Work(state, known + coming - 1, known + coming, True, True, is_step=True))
                continue
            start = self.cache.computed(state)
            is_prefill = known - start > 1 and not state.replay
            end = self.cache.call_end(state, min(known, start + budget)) if is_prefill else known
            if end > start:
                may_draft = end == known and state.output_len > 0 and not state.replay
                plan.append(Work(state, start, end, decodes=end == known, may_draft=may_draft))
                if is_prefill:
                    budget -= end - start
        return plan

    def fit(self, works: Plan, nodes: Sequence[int]) -> list[int]:
        """Reserve pages for as many of each tree's nodes as they allow. A draft never causes a preemption."""
        return [
            count and max(0, self.cache.reserve_some(work.state, work.end + count) - work.end)
            for work, count in zip(works, nodes, strict=True)
        ]

    def fork(self, forks: Sequence[Fork]) -> None:
        """A child joins the batch if there is room that no request of higher priority is waiting for. Otherwise it
        waits in the queue, as if it had been preempted."""
        if not forks:
            return
        group, parents = forks[0].parent.group, {fork.parent for fork in forks}
        for state in [state for state in self.running if state.group is group and state.finished]:
            if state not in parents:  # a beam that has died out, whose pages and state the children may need
                self._leave(state)
        vacancies = self.free_slots
        vacancies -= sum(state.outranks(forks[0].parent) for state in itertools.islice(self.waiting, vacancies))
        for fork in forks:
            if fork.child.finished:
                continue
            if vacancies > 0 and self.cache.fork(fork):
                self.running.insert(self.running.index(fork.parent), fork.child)
                vacancies -= 1
            else:
                self.enqueue(fork.child)

    def drop(self, group: SequenceGroup) -> None:
        """Forget a finished request's waiting sequences. Those that are running go at the next `retire`."""
        for state in group.members:
            self.waiting.discard(state)

    def retire(self) -> bool:
        """Remove the finished sequences from the batch, and return whether there were any."""
        finished = [state for state in self.running if state.finish_reason]
        for state in finished:
            self._leave(state)
        if not self.running:
            self.cache.audit()
        return bool(finished)

    def restart(self, cache: KVCacheManager) -> None:
        """The target has lost its cache, which is the same as preempting everything."""
        while self.running:
            self._preempt_last()
        self.cache = cache

    def _grow_or_preempt(self) -> None:
        """Reserve room for each running sequence's tokens, preempting from the end of the batch where needed."""
        index, running, reserve = 0, self.running, self.cache.reserve
        while index < len(running):
            if reserve(state := running[index], len(state.tokens)):
                index += 1
            else:
                self._preempt_last()
                self.preemptions += 1

    def _make_way_for_beams(self) -> None:
        """A parked beam waits for the other beams of its step. If one of those is queued, it gives up its place."""
        for state in [state for state in self.running if state.parked]:
            if any(beam in self.waiting for beam in state.group.members):
                self._leave(state)

    def _candidates(self, has_budget: Callable[[], bool]) -> Iterator[DecoderState]:
        """The running sequences. It admits waiting ones while there is prefill budget: after the running
        ones, or ahead of those that have a lower priority."""
        if not self.waiting:
            return iter([state for state in self.running if not state.parked])
        return self._with_admitted(has_budget)

    def _with_admitted(self, has_budget: Callable[[], bool]) -> Iterator[DecoderState]:
        admitted_bytes, has_room = 0, True
        for running in [*(state for state in self.running if not state.parked), None]:
            while has_room and has_budget() and (first := self.waiting.first):
                if running and not first.outranks(running):
                    break
                # Sending a new sequence takes time in proportion to its size, even if all of its prompt is cached.
                has_room = admitted_bytes < NEW_SEQUENCE_BYTES and self._admit(first)
                if has_room:
                    admitted_bytes += first.size
                    yield first
            if running:
                yield running

    def _admit(self, state: DecoderState) -> bool:
        """A sequence is admitted only if there are pages for its whole prompt, so that no prefill is wasted."""
        if len(self.running) >= self._limits.max_num_seqs:
            return False
        if not self.cache.reserve(state, len(state.tokens)):
            self._lacking_pages = state
            return False
        self._lacking_pages = None
        self.waiting.discard(state)
        bisect.insort(self.running, state, key=lambda each: each.group.rank)
        state.group.admit(self.cache.computed(state))
        return True

    def _preempt_last(self) -> None:
        """Preempt the youngest of the sequences with the lowest priority."""
        state = self.running[-1]
        self._leave(state)
        if not state.finished and not state.parked:
            self.enqueue(state)

    def _leave(self, state: DecoderState) -> None:
        self.running.remove(state)
        state.replay = False  # it will be prefilled afresh, which does not count as a replay
        self.cache.release(state)
        self._on_leave(state)
