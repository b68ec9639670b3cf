"""One sequence's state in a cache group of recurrent layers, and the checkpoints that it leaves in the prefix cache.

The group's pool has both kinds of slot. Those in use belong to running sequences. The cached ones are checkpoints: each
has the state after a prefix of full pages, is indexed by the digest of the last of them, and is only ever copied from.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from outrider.cluster.scheduling.digests import PageDigests
from outrider.cluster.scheduling.page_pool import PagePool
from outrider.pages import PAGE_SIZE, page_start
from outrider.wire.worker_pb2 import StateUpdate

_SHARED = 2  # once so many requests have gone on from a checkpoint, it is no longer taken for a turn of one chat


class StatePool(PagePool):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.continuations = [0] * size  # for each checkpoint, how many requests are known to have gone on from it

    def supersede(self, digests: Iterable[bytes]) -> None:
        """A chat has gone past these prefixes, so their checkpoints are evicted first, unless others share them."""
        for slot in map(self._page_of.get, digests):
            if slot is not None and slot in self._cached and self.continuations[slot] < _SHARED:
                self._cached.move_to_end(slot, last=False)


@dataclass
class StateSlot:
    pool: StatePool
    slot: int
    length: int  # how many tokens the state has seen, once the call in flight has ended
    _latest: bytes | None = None  # the digest of the checkpoint that its next one in the output replaces
    _writing: tuple[int, bytes] | None = None  # the slot and digest of a checkpoint in flight

    @classmethod
    def start(cls, pool: StatePool, digests: PageDigests, length: int) -> tuple["StateSlot", int | None]:
        """A slot for a sequence that goes on after `length` tokens, and the checkpoint to copy into it, if any.

        The pool must have a slot available. If that is the checkpoint's own, the sequence takes it over.
        """
        checkpoint = pool.acquire(digests.of_prefix(length)) if length else None
        if checkpoint is not None:
            pool.release([checkpoint])  # it is now the most recently used
            pool.continuations[checkpoint] += 1
        return cls(pool, pool.allocate(), length), checkpoint

    def fork(self, inherits: bool) -> "StateSlot":
        """A child that inherits has the same slot. Any other gets a new one, into which this one must be copied."""
        if inherits:
            self.pool.share([self.slot])
            return replace(self)
        return replace(self, slot=self.pool.allocate())

    def call_end(self, end: int, resume_points: Sequence[int]) -> int:
        """A call takes at most one checkpoint, so one that would pass two resume points ends after the first."""
        passed = [point for point in resume_points if self.length < point < end]
        return passed[0] + 1 if len(passed) > 1 else end

    def advance(self, end: int, digests: PageDigests, resume_points: Sequence[int], may_follow: bool) -> StateUpdate:
        """Plan a call that computes up to `end`, and so takes the state up to the token before that.

        It takes a checkpoint at a resume point. Past the last of those, and if it `may_follow` the output, it takes one
        at the latest page boundary, in place of the one before.
        """
        update, before, self.length = StateUpdate(slot=self.slot), self.length, end - 1
        if before // PAGE_SIZE == self.length // PAGE_SIZE:
            return update
        positions = [point for point in resume_points if before < point <= self.length]
        last_point = max(resume_points)
        follows = not positions and may_follow and page_start(self.length) > last_point
        position = page_start(self.length) if follows else min(positions, default=0)
        if not position or (digest := digests.of_prefix(position)) in self.pool:
            return update
        if follows:
            if self._latest:
                self.pool.evict(self._latest)
            self._latest = digest
        elif position == last_point:
            self.pool.supersede(digests.up_to(position))
        if self.pool.available:
            update.checkpoint_slot, update.checkpoint_at = self.pool.allocate(), position
            self._writing = update.checkpoint_slot, digest
            # A resume point before the last is where this prompt parts from an earlier one.
            self.pool.continuations[update.checkpoint_slot] = _SHARED if position < last_point else 0
        return update

    def acknowledge(self) -> None:
        """The call has succeeded, so other sequences may now start from its checkpoint."""
        if self._writing:
            (slot, digest), self._writing = self._writing, None
            self.pool.index(slot, digest)
            self.pool.release([slot])

    def release(self) -> None:
        """A checkpoint whose call has not been acknowledged is dropped."""
        self.pool.release([self.slot, self._writing[0]] if self._writing else [self.slot])
