"""The coordinator's record of what one worker holds, from which it writes the deltas of each call.

A worker's layers form cache groups, each with a pool of its own. A sequence has a `PageTable` in each group of
attention layers, and a `StateSlot` if there is a group of recurrent layers.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.requests.sequence_group import Fork
from outrider.cluster.scheduling.digests import PageDigests, cache_key
from outrider.cluster.scheduling.held import Held, Rewind
from outrider.cluster.scheduling.page_pool import PagePool
from outrider.cluster.scheduling.page_table import PageTable, cached_prefixes
from outrider.cluster.scheduling.state_slot import StatePool, StateSlot
from outrider.pages import PAGE_SIZE, page_start
from outrider.wire import worker_pb2 as wire
from outrider.wire.cache_groups import read_groups
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import Call, PageCopy, ResetReply, SequenceUpdate, StateUpdate, Steps

NEW_SEQUENCE_BYTES = 256 << 10  # once a call has this many bytes of tokens and settings, it takes no more new sequences
_TOKENS_PER_NEIGHBOUR = 128  # in routing, one more request on a worker weighs as much as this many tokens of prefill
# A chat template may rewrite the end of a prompt in the next turn, such as the `<think>` of its generation prompt.
_REWRITTEN_TOKENS = 8
# Windowed layers also cache the pages near the end of a prompt: this many, but at most this share of a pool.
_QUESTION_PAGES, _QUESTION_SHARE = 32, 1 / 32
_SLOTS_TO_FOLLOW_OUTPUT = 3  # for each running sequence: its state, its prompt's checkpoint and its output's


class KVCacheManager:
    """Serves the target and the drafter alike, for one epoch. A sequence that the worker does not hold, whether it is
    new, was preempted or outlived a crash, is rebuilt from its tokens in the same way."""

    def __init__(self, epoch: int, info: ResetReply, reach: int = 0) -> None:
        """`reach` is the most entries that one call adds to a sequence. A windowed group reserves no further ahead."""
        self.epoch = epoch
        self._kind, self._reach = info.cache, reach
        self.replays = self._kind == wire.CACHE_KIND_CHECKPOINTED  # a rejected draft can cost it committed tokens
        groups = read_groups(info)
        self.pools = [(StatePool if group.kind == "recurrent" else PagePool)(group.size) for group in groups]
        self.pool = self.pools[0]
        self._paged = [(pool, g.window) for pool, g in zip(self.pools, groups, strict=True) if g.kind != "recurrent"]
        self._states = self.pools[-1] if isinstance(self.pools[-1], StatePool) else None
        self._has_windows = any(group.window for group in groups)
        self._held: dict[DecoderState, Held] = {}
        self._digests: WeakKeyDictionary[DecoderState, PageDigests] = WeakKeyDictionary()  # waiting sequences' too
        self._serial = 0
        # For the next call:
        self._forks: list[wire.Fork] = []
        self._released: list[int] = []
        self._copies: dict[tuple[int, int], int] = {}  # the source for each (group, destination)

    def __contains__(self, state: DecoderState) -> bool:
        return state in self._held

    def reserve(self, state: DecoderState, entries: int) -> bool:
        """Make room for this many entries. A new sequence starts from the longest prefix that is cached."""
        held = self._held.get(state)
        if not held:
            return self._admit(state, entries)
        if not self._has_windows:  # then there is only one table
            table = held.tables[0]
            if entries > len(table.pages) * PAGE_SIZE:
                if entries > table.room:
                    return False
                table.grow(entries)
            return True
        position = min(held.rewind(state.tokens).keep, len(state.tokens) - 1)  # a drafter may compute the root again
        # Only a full group shows where prompts diverge. Without one, any window may be the one that is needed.
        resume_points = None if held.tables[0].window else [*held.resume_points, *self._question_starts(state)]
        for table in held.tables:
            table.slide(held.digests, position, resume_points)
        return self._grow(held.tables, entries, self.computed(state))

    def reserve_some(self, state: DecoderState, entries: int) -> int:
        """Make room for as many of these entries as there are pages for, and return how many that is."""
        if not self._has_windows and entries <= len(self._held[state].tables[0].pages) * PAGE_SIZE:
            return entries
        entries = min(entries, self.room(state))
        self.reserve(state, entries)
        return entries

    def cost(self, state: DecoderState, load: int) -> int:
        """The cost of giving a sequence to this worker, which has `load` others, in tokens of prefill."""
        cached, _ = self._look_up(state)
        return len(state.tokens) - cached + load * _TOKENS_PER_NEIGHBOUR

    def has_room_for(self, state: DecoderState) -> bool:
        """Whether a new sequence would fit, even if nothing of it were cached."""
        for group, (pool, window) in enumerate(self._paged):
            if (
                PageTable(pool, window).still_needs(len(state.tokens), self._reach) + self._promised(group)
                > pool.available
            ):
                return False
        return not self._states or self._states.available > 0

    def room(self, state: DecoderState) -> int:
        """How many entries a sequence that is held could have."""
        room = min(table.room for table in self._held[state].tables)
        return min(room, self.computed(state) + self._reach) if self._has_windows else room

    def call_end(self, state: DecoderState, end: int) -> int:
        """Where a chunk of prefill that could go as far as `end` had better stop, for the sake of a checkpoint."""
        held = self._held[state]
        return held.slot.call_end(end, held.resume_points) if held.slot else end

    def fork(self, fork: Fork) -> bool:
        """Share the parent's pages, and copy only what both may write: a last page that is not full, and the state.

        Returns false if there is no room for the copies, and then the child has to be rebuilt.
        """
        parent, entries = self._held.get(fork.parent), len(fork.child.tokens) - 1
        shared = entries if fork.inherits else page_start(entries)
        if not parent or (shared < entries and not all(pool.available for pool, _ in self._paged)):
            return False
        if self._states and not self._states.available and not fork.inherits:
            return False
        tables = [table.fork(shared) for table in parent.tables]
        for group, table in enumerate(tables):
            if shared < entries:
                table.grow(entries)
                self._copies[group, table.pages[-1]] = parent.tables[group].pages[entries // PAGE_SIZE]
        slot = None
        if parent.slot:
            slot = parent.slot.fork(fork.inherits)
            self._copy_state(parent.slot.slot, slot.slot)
        digests = parent.digests.fork(fork.child.tokens, entries)
        child = Held(digests, tables, slot, parent.resume_points, entries, tokens_sent=parent.tokens_sent)
        self._held[fork.child] = child
        self._forks.append(wire.Fork(parent=fork.parent.id, child=fork.child.id, choice=fork.child.choice))
        return True

    def computed(self, state: DecoderState) -> int:
        """How many of a sequence's tokens the worker need not compute again."""
        if not (held := self._held.get(state)):
            return 0
        if held.follows_verdict:
            return len(state.tokens) - 1
        keep, path = held.rewind(state.tokens)
        return keep + len(path)

    def surely_computed(self, state: DecoderState) -> int:
        """A lower bound of `computed`."""
        held = self._held.get(state)
        return 0 if held is None else held.computed if held.fallback is None else held.fallback

    def knows(self, state: DecoderState) -> bool:
        """Whether the worker has had an `update` of this sequence, which must be held."""
        return self._held[state].has_been_updated

    def follows_verdict(self, state: DecoderState) -> bool:
        """Whether a target can work out this sequence's next step from its own last verdict."""
        return self._held[state].follows_verdict

    @property
    def can_plan_ahead(self) -> bool:
        """A replay and a recurrent state's checkpoint both depend on how long the sequence has become."""
        return not self.replays and not self._states

    def must_replay(self, state: DecoderState) -> bool:
        """Whether rejected nodes have cost the worker tokens that it had computed."""
        return state in self._held and self.computed(state) < self._held[state].computed

    def release(self, state: DecoderState) -> None:
        if held := self._held.pop(state, None):
            self._index(held, held.rewind(state.tokens).keep)
            for table in held.tables:
                table.release()
            if held.slot:
                held.slot.release()
            if held.tokens_sent:
                self._released.append(state.id)

    def audit(self) -> None:
        """Call it when no sequence is running."""
        if any(in_use := [pool.in_use for pool in self.pools]):
            raise AssertionError(f"pages or states have leaked, by cache group: {in_use}")

    def next_call(self) -> Call:
        self._serial += 1
        copies = [PageCopy(group=group, destination=to, source=source) for (group, to), source in self._copies.items()]
        call = Call(epoch=self.epoch, serial=self._serial, released=self._released, copies=copies, forks=self._forks)
        self._released, self._copies, self._forks = [], {}, []
        return call

    def update(self, state: DecoderState, end: int) -> SequenceUpdate:
        """What to tell the worker, in the next call, so that it computes up to `end`. `acknowledge` its reply."""
        held = self._held[state]
        is_new, (keep, path), tokens = not held.tokens_sent, *self._send(state, held, end)
        held.has_been_updated = True
        first_page, pages = held.tables[0].take_unsent()
        update = SequenceUpdate(
            id=state.id,
            settings=state.request.settings if is_new else None,
            rewind=wire.Rewind(keep=keep, path=path),
            append=tokens,
            first_page=first_page,
            pages=pages,
            end=end,
            state=self._advance_state(held, end) if held.slot else None,
        )
        if is_new:
            update.settings.choice, update.settings.max_tokens = state.choice, state.request.max_tokens
            update.settings.stop_tokens.extend(state.request.end_tokens)
        for table in held.tables[1:]:
            first_page, pages = table.take_unsent()
            update.more_pages.add(first_page=first_page, pages=pages)
        return update

    def write_steps(self, states: Sequence[DecoderState], steps: Steps, with_rewinds: bool) -> None:
        """The short form of `update`, for sequences that the worker `knows` and is to compute to their ends.

        Without rewinds, each must follow its verdict.
        """
        helds, pages = [self._held[state] for state in states], []
        for index, held in enumerate(helds):
            for group, table in enumerate(held.tables):
                if table.sent < len(table.pages):
                    pages += [number for page in table.take_unsent()[1] for number in (index, group, page)]
        steps.ids.extend([state.id for state in states])
        steps.pages.extend(pages)
        if self._states:
            steps.states.extend([self._advance_state(self._held[state], len(state.tokens)) for state in states])
        if with_rewinds:
            self._write_rewinds(states, helds, steps)

    def acknowledge(self, state: DecoderState, end: int, stored: FlatTree) -> None:
        """The worker now holds the tokens up to `end`, and after them the nodes of `stored`."""
        held = self._held.get(state)
        if held and held.tokens_sent:  # or else it was released while the call was under way
            held.store(end, stored)
            self._settle(held, end)

    def accept(self, state: DecoderState, end: int, outcome: Outcome) -> None:
        """The same for a target, whose verdict says which nodes count. Call it before the commit."""
        held = self._held[state]
        held.accept(end, outcome.path, outcome.trees.sizes[outcome.place])
        held.follows_verdict = bool(outcome.tokens) and not self.replays
        self._settle(held, end)

    def _write_rewinds(self, states: Sequence[DecoderState], helds: Sequence[Held], steps: Steps) -> None:
        sent = [self._send(state, held, len(state.tokens)) for state, held in zip(states, helds, strict=True)]
        steps.keep.extend([keep for (keep, _), _ in sent])
        steps.path_lengths.extend([len(path) for (_, path), _ in sent])
        steps.paths.extend([entry for (_, path), _ in sent for entry in path])
        steps.append_lengths.extend([len(tokens) for _, tokens in sent])
        steps.append.extend([token for _, tokens in sent for token in tokens])

    def _send(self, state: DecoderState, held: Held, end: int) -> tuple[Rewind, Sequence[int]]:
        """The rewind and the new tokens of a call that computes up to `end`."""
        # A drafter that has just proposed computes the root again to draft ahead, since it needs the logits.
        rewind = held.rewind(state.tokens) if held.computed < end else Rewind(end - 1, ())
        tokens, held.tokens_sent = state.tokens[held.tokens_sent :], len(state.tokens)
        held.store(rewind.keep)
        held.fallback = rewind.keep if self.replays else None
        return rewind, tokens

    def _advance_state(self, held: Held, end: int) -> StateUpdate:
        assert held.slot
        # In a crowded pool, the outputs' checkpoints would push out the prompts', which more requests share.
        may_follow = _SLOTS_TO_FOLLOW_OUTPUT * len(self._held) <= held.slot.pool.size
        return held.slot.advance(end, held.digests, held.resume_points, may_follow)

    def _settle(self, held: Held, end: int) -> None:
        if end >= held.next_full:
            self._index(held, end)
            held.next_full = page_start(end) + PAGE_SIZE
        if held.slot:
            held.slot.acknowledge()

    def _admit(self, state: DecoderState, entries: int) -> bool:
        if self._states and not self._states.available:
            return False
        digests, (cached, known) = self._digests_of(state), self._look_up(state)
        tables = [PageTable(pool, window) for pool, window in self._paged]
        for table in tables:
            table.start_from_cache(digests, cached)
        if not self._windows_will_fit(tables, entries) or not self._grow(tables, entries, cached):
            for table in tables:
                table.release()
            return False
        slot = None
        if self._states:
            slot, checkpoint = StateSlot.start(self._states, digests, cached)
            if checkpoint is not None:
                self._copy_state(checkpoint, slot.slot)

        resume_points = {cached, page_start(max(0, len(state.request.prompt) - _REWRITTEN_TOKENS))}
        if known > cached + PAGE_SIZE:  # an earlier request had this prefix too, so a later one may well
            resume_points.add(known)
        self._held[state] = Held(digests, tables, slot, sorted(resume_points), cached, first_entries=entries)
        return True

    def _windows_will_fit(self, tables: list[PageTable], entries: int) -> bool:
        """A windowed table grows a chunk at a time, so the pages that prompts under way will need are set aside."""
        return all(
            table.still_needs(entries, self._reach) + self._promised(group) <= table.pool.available
            for group, table in enumerate(tables)
            if table.window
        )

    def _promised(self, group: int) -> int:
        return sum(held.tables[group].still_needs(held.first_entries, self._reach) for held in self._held.values())

    def _question_starts(self, state: DecoderState) -> range:
        """Where a prompt may stop being a document, about which a later request asks another question."""
        end = len(state.request.prompt) // PAGE_SIZE
        pages = min(_QUESTION_PAGES, int(_QUESTION_SHARE * min(pool.size for pool, _ in self._paged)))
        return range(max(0, end - pages) * PAGE_SIZE, end * PAGE_SIZE, PAGE_SIZE)

    def _look_up(self, state: DecoderState) -> tuple[int, int]:
        """The length of the longest prefix that every group has cached, and of the longest that the first one has."""
        digests, scored = self._digests_of(state), state.group.scored
        reusable = len(state.tokens) - 1 if scored is None else scored  # rows whose logits are needed must be computed
        lengths = cached_prefixes(*self._paged[0], digests.up_to(reusable))
        known = max(lengths)
        for pool, window in self._paged[1:]:
            lengths &= cached_prefixes(pool, window, digests.up_to(known))
        if self._states:
            lengths = {length for length in lengths if not length or digests.of_prefix(length) in self._states}
        return max(lengths), known

    def _grow(self, tables: list[PageTable], entries: int, computed: int) -> bool:
        """Grow all the tables, or none."""
        sizes = [(table, min(entries, computed + self._reach) if table.window else entries) for table in tables]
        if any(size > table.room for table, size in sizes):
            return False
        for table, size in sizes:
            table.grow(size)
        return True

    def _copy_state(self, source: int, destination: int) -> None:
        """A call reads all the sources of its copies first, so a source may be evicted and reused before then."""
        if source != destination:
            self._copies[len(self.pools) - 1, destination] = source

    def _digests_of(self, state: DecoderState) -> PageDigests:
        if state not in self._digests:
            self._digests[state] = PageDigests(cache_key(state.request), state.tokens)
        return self._digests[state]

    def _index(self, held: Held, entries: int) -> None:
        if self._kind == wire.CACHE_KIND_PAGED:  # or else the pages hold nothing that could be shared
            for table in held.tables:
                table.index(held.digests, entries)


class PackedCacheManager(KVCacheManager):
    """For a drafter that computes nothing from past tokens, so that its entries are never rewound or shared."""

    def __init__(self, epoch: int, info: ResetReply) -> None:
        super().__init__(epoch, info)
        self._max_entries = info.max_entries

    def reserve(self, state: DecoderState, entries: int) -> bool:
        return super().reserve(state, min(entries, self._max_entries))

    def computed(self, state: DecoderState) -> int:
        return len(state.tokens) - 1

    def _send(self, state: DecoderState, held: Held, end: int) -> tuple[Rewind, Sequence[int]]:
        held.store(end - 1)
        return super()._send(state, held, end)


def cache_manager_for(epoch: int, info: ResetReply, reach: int) -> KVCacheManager:
    if info.cache == wire.CACHE_KIND_PACKED:
        return PackedCacheManager(epoch, info)
    return KVCacheManager(epoch, info, reach)
