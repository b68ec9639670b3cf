"""What a worker knows of each sequence. All of it is a cache of the coordinator's state."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from outrider.decoding.history import History
from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.layout import Span, StateUse
from outrider.models.interface import Model
from outrider.pages import PAGE_SIZE, Private, slot_of
from outrider.wire.worker_pb2 import Call, PageCopy, SequenceUpdate, StateUpdate


class StaleCallError(Exception):
    """A call is repeated, out of order or from another epoch. Nothing was applied."""


@dataclass(eq=False)
class CachedSequence:
    history: History
    pages: list[int] = field(default_factory=list)  # its page table in the first cache group
    private: Private = field(default_factory=Private)
    start: int = 0  # the current call computes the tokens [start, end)
    end: int = 0
    # The tree mask of each node that a drafter has computed in this call, by its path, in the order of their entries.
    nodes: dict[tuple[int, ...], int] = field(default_factory=dict)
    more_pages: list[list[int]] = field(default_factory=list)  # its tables in the other groups with pages
    state: StateUse = field(default_factory=StateUse)  # how the current call uses its recurrent state
    state_length: int = 0  # how many tokens that state has seen once the call has ended: all before the root

    @property
    def unseen(self) -> list[int]:
        return self.history.tokens[self.start : self.end]

    def fork(self, choice: int) -> "CachedSequence":
        return CachedSequence(
            history=self.history.fork(choice),
            pages=list(self.pages),
            private=copy.deepcopy(self.private),
            more_pages=[list(pages) for pages in self.more_pages],
            state_length=self.state_length,
        )

    def apply(self, update: SequenceUpdate) -> None:
        rewind = update.rewind
        self.history.append(update.append)
        self.pages[update.first_page :] = update.pages
        for pages, table in zip(self.more_pages, update.more_pages, strict=True):
            pages[table.first_page :] = table.pages
        self.start, self.end, self.nodes = rewind.keep + len(rewind.path), update.end, {}
        if not self.start < self.end <= len(self.history.tokens):
            raise ValueError(f"cannot compute [{self.start}, {self.end}) of {len(self.history.tokens)} tokens")
        if update.HasField("state"):
            # The entries after the state are the last call's nodes, in order, and the first of them is its root.
            root = self.state_length
            if rewind.keep < root:
                raise ValueError(f"a recurrent state that has seen {root} tokens cannot go back to {rewind.keep}")
            self.state = state_use(update.state, [entry - root for entry in (*range(root, rewind.keep), *rewind.path)])
            self.state_length = self.end - 1

    def span(self, tree_masks: Sequence[int], stored: int = 0) -> Span:
        """The rows of one pass. A call's first pass has the unseen tokens, the last of which is the root of the tree.
        A later pass adds nodes to the `stored` ones, and leaves the recurrent state as it is."""
        root = self.end - 1
        if stored:
            start, plain, state = root + stored, 0, StateUse(self.state.slot)
        else:
            start, plain, state = self.start, root - self.start, self.state
        return Span(self.pages, start, plain, tree_masks, stored, self.private, self.more_pages, state)


class SequenceTable:
    def __init__(self, model: Model | None, pipeline: LogitsPipeline) -> None:
        self._model = model
        self._pipeline = pipeline
        groups = model.abilities().groups if model else ()
        self._recurrent = {index for index, group in enumerate(groups) if group.kind == "recurrent"}
        self._sequences: dict[int, CachedSequence] = {}
        self._epoch = 0
        self._next_serial: int | None = None  # None after a failed call, until the next reset

    def reset(self, epoch: int) -> None:
        if epoch <= self._epoch:
            raise StaleCallError(f"epoch {epoch} does not follow epoch {self._epoch}")
        self._epoch, self._next_serial = epoch, 1
        self._sequences.clear()

    @contextmanager
    def apply(self, call: Call, updates: Sequence[SequenceUpdate]) -> Iterator[list[CachedSequence]]:
        """Bring the table and the KV cache up to date for one call. If the call fails, it may have been
        applied in part, so no other is taken until a reset."""
        if (call.epoch, call.serial) != (self._epoch, self._next_serial):
            raise StaleCallError(
                f"got call {call.serial} of epoch {call.epoch}, not call {self._next_serial} of epoch {self._epoch}"
            )
        self._next_serial = None
        for fork in call.forks:
            self._sequences[fork.child] = self._sequences[fork.parent].fork(fork.choice)
        for released in call.released:
            self._sequences.pop(released, None)
        for update in updates:
            if update.HasField("settings"):
                self._sequences[update.id] = CachedSequence(
                    history=self._pipeline.history(update.settings),
                    more_pages=[[] for _ in update.more_pages],
                    state_length=update.rewind.keep,
                )
        sequences = [self._sequences[update.id] for update in updates]

        if self._model:
            self._move_paths(self._model, sequences, updates)
            self._copy(self._model, call.copies)
        for sequence, update in zip(sequences, updates, strict=True):
            sequence.apply(update)
        yield sequences
        for sequence in sequences:
            sequence.history.walk_to(())  # a round ends at exactly the committed tokens
        self._next_serial = call.serial + 1

    def _move_paths(self, model: Model, sequences: Sequence[CachedSequence], updates: Sequence[SequenceUpdate]) -> None:
        """Make each accepted path contiguous, in every group with pages. Rejected entries are overwritten later."""
        moves: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for sequence, update in zip(sequences, updates, strict=True):
            for destination, source in enumerate(update.rewind.path, update.rewind.keep):
                for group, pages in enumerate([sequence.pages, *sequence.more_pages]):
                    moves[group].append((slot_of(pages, source), slot_of(pages, destination)))
        _move(model, moves)

    def _copy(self, model: Model, copies: Sequence[PageCopy]) -> None:
        moves: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for each in copies:
            slots = 1 if each.group in self._recurrent else PAGE_SIZE
            moves[each.group] += [(each.source * slots + i, each.destination * slots + i) for i in range(slots)]
        _move(model, moves)


def _move(model: Model, moves: Mapping[int, Sequence[tuple[int, int]]]) -> None:
    """`moves` has each group's (source, destination) pairs of slots."""
    for group, pairs in moves.items():
        model.move([source for source, _ in pairs], [destination for _, destination in pairs], group)


def state_use(update: StateUpdate, accepted: Sequence[int]) -> StateUse:
    checkpoint_slot = update.checkpoint_slot if update.HasField("checkpoint_slot") else None
    return StateUse(update.slot, accepted, checkpoint_slot, update.checkpoint_at)
