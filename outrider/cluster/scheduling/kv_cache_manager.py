"""The coordinator's record of what one worker holds, from which it writes the deltas of each call."""

from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.sequence_group import Fork
from outrider.cluster.scheduling.page_pool import PagePool, page_digest, salt_digest
from outrider.cluster.trees import follow
from outrider.pages import PAGE_SIZE, Window, pages_for
from outrider.wire import worker_pb2 as wire
from outrider.wire.worker_pb2 import Call, PageCopy, ResetReply, Rewind, SequenceUpdate, Tree

NEW_SEQUENCE_BYTES = 256 << 10  # of tokens and settings, after which a call brings a worker no more new sequences
_TOKENS_PER_NEIGHBOUR = (
    128  # a worker must have this many more of a prompt cached, to be chosen despite one more request
)


class Eviction(NamedTuple):
    """With an attention window a sequence has pages only for its sinks, its window, and a little way ahead."""

    window: Window
    reach: int  # the most entries that one call adds

    @property
    def pages(self) -> int:
        """The most that a sequence has at once."""
        return pages_for(self.window.sinks) + pages_for(self.window.recent + self.reach) + 1


@dataclass
class _Held:
    salt: bytes  # its digest, from which those of the pages follow
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of the leading pages, which are full and final
    computed: int = 0  # entries that hold committed tokens, in their places
    tree: Tree = field(default_factory=Tree)  # the nodes in the entries after those
    tokens_sent: int = 0
    pages_sent: int = 0
    evicted: range = range(0)  # indices of pages that have left the window; their numbers are stale
    checkpoint: int | None = None  # the only length to which a cache that cannot be cut back can return
    _rewound: tuple[int, Rewind] | None = None  # a round asks several times, for the same number of tokens

    def store(self, computed: int, tree: Tree) -> None:
        self.computed, self.tree, self._rewound = computed, tree, None

    def owned(self) -> list[int]:
        return self.pages[: self.evicted.start] + self.pages[self.evicted.stop :]

    def next_digest(self, tokens: list[int]) -> bytes:
        start = len(self.digests) * PAGE_SIZE
        return page_digest(self.digests[-1] if self.digests else self.salt, tokens[start : start + PAGE_SIZE])

    def rewind(self, tokens: list[int]) -> Rewind:
        if not self._rewound or self._rewound[0] != len(tokens):
            self._rewound = len(tokens), self._rewind(tokens)
        return self._rewound[1]

    def _rewind(self, tokens: list[int]) -> Rewind:
        """Keep the nodes that have since been committed, but for the last token: it is the next root."""
        since = tokens[self.computed : min(len(tokens) - 1, self.computed + len(self.tree.tokens))]
        entries = [self.computed + node - 1 for node in follow(self.tree, since)]
        if self.checkpoint is not None and len(entries) < len(self.tree.tokens):
            return Rewind(keep=self.checkpoint)
        in_place = sum(entry == place for place, entry in enumerate(entries, self.computed))
        return Rewind(keep=self.computed + in_place, path=entries[in_place:])


class KVCacheManager:
    """Serves the target and the drafter alike, for one epoch. A request that the worker does not hold,
    whether it is new, was preempted or outlived a crash, is rebuilt from its tokens in the same way."""

    def __init__(self, epoch: int, info: ResetReply, eviction: Eviction | None = None) -> None:
        self.epoch = epoch
        self._kind = info.cache
        self._eviction = eviction
        self._forks: list[wire.Fork] = []
        self._copies: dict[int, int] = {}  # by destination
        self.pool = PagePool(info.pages)
        self._held: dict[DecoderState, _Held] = {}
        self._released: list[int] = []
        self._serial = 0

    def __contains__(self, state: DecoderState) -> bool:
        return state in self._held

    def reserve(self, state: DecoderState, entries: int) -> bool:
        """Make room for this many entries. A new request starts from whatever prefix is cached."""
        held = self._held.get(state) or self._cached_prefix(state)
        if self._eviction:
            entries = min(entries, self._evict(held, state.tokens, self._eviction))
        missing = pages_for(entries) - len(held.pages)
        if missing > self.pool.available:
            if state not in self._held:
                self.pool.release(held.owned())
            return False
        held.pages += [self.pool.allocate() for _ in range(missing)]
        self._held[state] = held
        return True

    def cost(self, state: DecoderState, load: int) -> int:
        """Of giving a request to this worker, which has `load` others: in tokens of prefill."""
        cached, digest = 0, salt_digest(state.request.cache_salt)
        while (digest := page_digest(digest, state.tokens[cached : cached + PAGE_SIZE])) in self.pool:
            cached += PAGE_SIZE
        return len(state.tokens) - cached + load * _TOKENS_PER_NEIGHBOUR

    def room(self, state: DecoderState) -> int:
        """How many entries a request that is held could have."""
        room = (len(self._held[state].pages) + self.pool.available) * PAGE_SIZE
        return min(room, self.computed(state) + self._eviction.reach) if self._eviction else room

    def fork(self, fork: Fork) -> bool:
        """Share the parent's pages, copying only one that both may write. False if the child must be rebuilt."""
        entries = len(fork.child.tokens) - 1
        full, shared = entries // PAGE_SIZE, pages_for(entries) if fork.inherits else entries // PAGE_SIZE
        parent = self._held.get(fork.parent)
        if not parent or (shared < pages_for(entries) and not self.pool.available):
            return False
        child = _Held(parent.salt, parent.pages[:shared], parent.digests[:full], computed=entries)
        child.tokens_sent, child.pages_sent, child.evicted = parent.tokens_sent, shared, parent.evicted
        self.pool.share(child.owned())
        if shared < pages_for(entries):
            child.pages.append(self.pool.allocate())
            self._copies[child.pages[-1]] = parent.pages[full]
        self._held[fork.child] = child
        self._forks.append(wire.Fork(parent=fork.parent.id, child=fork.child.id, choice=fork.child.choice))
        return True

    def computed(self, state: DecoderState) -> int:
        """How many of a request's tokens the worker need not compute again."""
        if state not in self._held:
            return 0
        rewind = self._held[state].rewind(state.tokens)
        return rewind.keep + len(rewind.path)

    def must_replay(self, state: DecoderState) -> bool:
        """Whether rejected nodes have cost the worker tokens that it had computed."""
        return state in self._held and self.computed(state) < self._held[state].computed

    def release(self, state: DecoderState) -> None:
        if held := self._held.pop(state, None):
            self._index(held, state.tokens, held.rewind(state.tokens).keep)
            self.pool.release(held.owned())
            if held.tokens_sent:
                self._released.append(state.id)

    def next_call(self) -> Call:
        self._serial += 1
        copies = [PageCopy(source=source, destination=destination) for destination, source in self._copies.items()]
        call = Call(epoch=self.epoch, serial=self._serial, released=self._released, copies=copies, forks=self._forks)
        self._released, self._copies, self._forks = [], {}, []
        return call

    def update(self, state: DecoderState, end: int) -> SequenceUpdate:
        """What to tell the worker so that it computes up to `end`. `acknowledge` its reply."""
        held = self._held[state]
        update = SequenceUpdate(
            id=state.id,
            settings=None if held.tokens_sent else state.request.settings,
            # A drafter that has just proposed computes the root again to draft ahead, since it needs the logits.
            rewind=held.rewind(state.tokens) if held.computed < end else Rewind(keep=end - 1),
            append=state.tokens[held.tokens_sent :],
            first_page=held.pages_sent,
            pages=held.pages[held.pages_sent :],
            end=end,
        )
        if not held.tokens_sent:
            update.settings.choice = state.choice
        held.store(update.rewind.keep, Tree())
        held.checkpoint = update.rewind.keep if self._kind == wire.CACHE_KIND_CHECKPOINTED else None
        held.tokens_sent, held.pages_sent = len(state.tokens), len(held.pages)
        return update

    def acknowledge(self, state: DecoderState, end: int, stored: Tree) -> None:
        """The worker now holds the tokens up to `end`, and after them the nodes of `stored`."""
        held = self._held.get(state)
        if held and held.tokens_sent:  # or else it was released while the call was under way
            held.store(end, stored)
            self._index(held, state.tokens, end)

    def _evict(self, held: _Held, tokens: list[int], eviction: Eviction) -> int:
        """Give up the pages that no later row sees, and say how far ahead there may be pages."""
        rewind = held.rewind(tokens)
        unseen = eviction.window.unseen_pages(rewind.keep)
        if len(unseen) > len(held.evicted):
            self._index(held, tokens, rewind.keep)
            self.pool.release(held.pages[unseen.start + len(held.evicted) : unseen.stop])
            held.evicted = unseen
        return rewind.keep + len(rewind.path) + eviction.reach

    def _cached_prefix(self, state: DecoderState) -> _Held:
        held, tokens, scored = _Held(salt_digest(state.request.cache_salt)), state.tokens, state.group.scored
        reusable = len(tokens) - 1 if scored is None else scored  # rows whose logits are needed must be computed
        while held.computed + PAGE_SIZE <= reusable:
            digest = held.next_digest(tokens)
            if (page := self.pool.acquire(digest)) is None:
                break
            held.pages.append(page)
            held.digests.append(digest)
            held.computed += PAGE_SIZE
        return held

    def _index(self, held: _Held, tokens: list[int], computed: int) -> None:
        if self._kind != wire.CACHE_KIND_PAGED:  # then a page's content cannot be found again
            return
        for page in held.pages[len(held.digests) : computed // PAGE_SIZE]:
            held.digests.append(held.next_digest(tokens))
            self.pool.index(page, held.digests[-1])


class PackedCacheManager(KVCacheManager):
    """For a drafter that computes nothing from past tokens, so that its entries are never rewound or shared."""

    def __init__(self, epoch: int, info: ResetReply) -> None:
        super().__init__(epoch, info)
        self._max_entries = info.max_entries

    def reserve(self, state: DecoderState, entries: int) -> bool:
        return super().reserve(state, min(entries, self._max_entries))

    def computed(self, state: DecoderState) -> int:
        return len(state.tokens) - 1

    def update(self, state: DecoderState, end: int) -> SequenceUpdate:
        self._held[state].store(end - 1, Tree())
        return super().update(state, end)


def cache_manager_for(epoch: int, info: ResetReply, eviction: Eviction | None) -> KVCacheManager:
    return (
        PackedCacheManager(epoch, info)
        if info.cache == wire.CACHE_KIND_PACKED
        else KVCacheManager(epoch, info, eviction)
    )
