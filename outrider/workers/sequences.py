"""What a worker knows of each sequence. All of it is a cache of the coordinator's state."""

import copy
import itertools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from outrider.decoding.history import History
from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.layout import Span, StateUse
from outrider.models.interface import Model
from outrider.pages import PAGE_SIZE, Private, slot_of
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import Call, PageCopy, SequenceUpdate, StateUpdate, Steps
from outrider.workers.hidden_states import StateRun

SlotMoves = dict[int, tuple[list[int], list[int]]]
"""By cache group, the sources and the destinations."""

_UNLIMITED = 2**31


class StaleCallError(Exception):
    """A call is repeated, out of order or from another epoch. Nothing was applied."""


class Walk(NamedTuple):
    """A verdict's tokens, and the node at which each was drawn: the root, and then the accepted path."""

    tokens: Sequence[int]
    nodes: Sequence[int]


NO_WALK = Walk((), ())


@dataclass(eq=False)
class CachedSequence:
    history: History
    id: int = 0
    pages: "array[int]" = field(default_factory=partial(array, "i"))  # its page table in the first cache group
    private: Private = field(default_factory=Private)
    start: int = 0  # the current call computes the tokens [start, end)
    end: int = 0
    # The tree mask of each node that a drafter has computed in this call, by its path, in the order of their entries.
    nodes: dict[tuple[int, ...], int] = field(default_factory=dict)
    more_pages: "list[array[int]]" = field(default_factory=list)  # its tables in the other groups with pages
    state: StateUse = field(default_factory=StateUse)  # how the current call uses its recurrent state
    state_length: int = 0  # how many tokens that state has seen once the call has ended: all before the root
    states: list[StateRun] = field(default_factory=list)  # the target's hidden states that a head has yet to read
    # The rest is only for a target.
    walk: Walk = NO_WALK  # of its last verdict
    has_ended: bool = False  # by that verdict
    queued_draft: FlatTree | None = None  # that a resident head has made to follow that verdict

    @property
    def unseen(self) -> list[int]:
        return self.history.tokens[self.start : self.end]

    @property
    def decodes(self) -> bool:
        return self.end == len(self.history.tokens)

    @property
    def capacity(self) -> int:
        """How many entries its pages hold."""
        return PAGE_SIZE * (min(map(len, [self.pages, *self.more_pages])) if self.more_pages else len(self.pages))

    @property
    def tokens_left(self) -> int:
        return self._limits[0] - len(self.history.tokens)

    @cached_property
    def head_view(self) -> "CachedSequence":
        """The same tokens, with the pages and private state of a resident head."""
        return CachedSequence(self.history, self.id)

    @cached_property
    def _limits(self) -> tuple[int, frozenset[int]]:
        settings = self.history.settings
        longest = settings.prompt_len + settings.max_tokens if settings.HasField("max_tokens") else _UNLIMITED
        return longest, frozenset(settings.stop_tokens)

    def fork(self, child: int, choice: int) -> "CachedSequence":
        return CachedSequence(
            history=self.history.fork(choice),
            id=child,
            pages=self.pages[:],
            private=copy.deepcopy(self.private),
            more_pages=[pages[:] for pages in self.more_pages],
            state_length=self.state_length,
        )

    def record(self, walk: Walk, has_failed: bool) -> None:
        longest, stop_tokens = self._limits
        self.walk = walk
        self.has_ended = has_failed or self.end + len(walk.tokens) >= longest or not stop_tokens.isdisjoint(walk.tokens)

    def accepted(self) -> tuple[int, Sequence[int]]:
        """The rewind that keeps the path of its last verdict. `cluster/scheduling/held.py` assumes the same one."""
        nodes = self.walk.nodes
        if not nodes:
            raise ValueError(f"sequence {self.id} has no verdict to go on from")
        if nodes[-1] == len(nodes) - 1:
            return self.end + nodes[-1], ()
        in_place = sum(map(int.__eq__, nodes, itertools.count()))
        return self.end - 1 + in_place, [self.end - 1 + node for node in nodes[in_place:]]

    def advance(
        self, keep: int, path: Sequence[int], tokens: Sequence[int], end: int | None, state: StateUpdate | None
    ) -> None:
        """Rewind, and add the tokens. Without an `end`, the call computes all of them."""
        self.history.append(tokens)
        known = len(self.history.tokens)
        self.start, self.end = keep + len(path), known if end is None else end
        self.nodes, self.walk, self.has_ended = {}, NO_WALK, False
        if not self.start < self.end <= known:
            raise ValueError(f"cannot compute [{self.start}, {self.end}) of {known} tokens")
        if state is not None:
            # The entries after the state are the last call's nodes, in order, and the first of them is its root.
            root = self.state_length
            if keep < root:
                raise ValueError(f"a recurrent state that has seen {root} tokens cannot go back to {keep}")
            self.state = state_use(state, [entry - root for entry in (*range(root, keep), *path)])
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
    def apply(
        self, call: Call, updates: Sequence[SequenceUpdate], steps: Steps, left_to_do: SlotMoves | None = None
    ) -> Iterator[list[CachedSequence]]:
        """Bring the table and the KV cache up to date for one call. If the call fails, it may have been
        applied in part, so no other is taken until a reset.

        A caller that gives `left_to_do` must make the moves that it finds there before its pass reads the cache.
        """
        if (call.epoch, call.serial) != (self._epoch, self._next_serial):
            raise StaleCallError(
                f"got call {call.serial} of epoch {call.epoch}, not call {self._next_serial} of epoch {self._epoch}"
            )
        self._next_serial = None
        for fork in call.forks:
            self._sequences[fork.child] = self._sequences[fork.parent].fork(fork.child, fork.choice)
        for released in call.released:
            self._sequences.pop(released, None)
        moves: SlotMoves = {}
        sequences = [*(self._update(update, moves) for update in updates), *self._step(steps, moves)]
        if left_to_do is not None and not call.copies:
            left_to_do.update(moves)
        else:
            self._move(moves)
            self._move(self._copies(call.copies))
        yield sequences
        for sequence in sequences:
            if sequence.history.guide:
                sequence.history.walk_to(())  # a round ends at exactly the committed tokens
        self._next_serial = call.serial + 1

    def _update(self, update: SequenceUpdate, moves: SlotMoves) -> CachedSequence:
        keep, path = update.rewind.keep, update.rewind.path[:]
        if update.HasField("settings"):
            self._sequences[update.id] = CachedSequence(
                history=self._pipeline.history(update.settings),
                id=update.id,
                more_pages=[array("i") for _ in update.more_pages],
                state_length=keep,
            )
        sequence = self._sequences[update.id]
        _move_up(sequence, keep, path, moves)
        sequence.pages[update.first_page :] = array("i", update.pages[:])
        for pages, table in zip(sequence.more_pages, update.more_pages, strict=True):
            pages[table.first_page :] = array("i", table.pages[:])
        sequence.advance(keep, path, update.append[:], update.end, update.state if update.HasField("state") else None)
        return sequence

    def _step(self, steps: Steps, moves: SlotMoves) -> list[CachedSequence]:
        sequences = [self._sequences[each] for each in steps.ids[:]]
        pages = steps.pages[:]
        for index, group, page in zip(pages[::3], pages[1::3], pages[2::3], strict=True):
            (sequences[index].more_pages[group - 1] if group else sequences[index].pages).append(page)
        states: Sequence[StateUpdate | None] = steps.states or [None] * len(sequences)
        if steps.keep:
            paths, tokens = (
                _split(steps.paths[:], steps.path_lengths[:]),
                _split(steps.append[:], steps.append_lengths[:]),
            )
            for sequence, keep, path, new, state in zip(sequences, steps.keep[:], paths, tokens, states, strict=True):
                _move_up(sequence, keep, path, moves)
                sequence.advance(keep, path, new, None, state)
            return sequences
        for sequence, state in zip(sequences, states, strict=True):
            if not sequence.has_ended:
                keep, accepted = sequence.accepted()
                _move_up(sequence, keep, accepted, moves)
                sequence.advance(keep, accepted, sequence.walk.tokens, None, state)
        return sequences

    def _copies(self, copies: Sequence[PageCopy]) -> SlotMoves:
        moves: SlotMoves = {}
        for each in copies:
            slots = 1 if each.group in self._recurrent else PAGE_SIZE
            sources, destinations = moves.setdefault(each.group, ([], []))
            sources += range(each.source * slots, (each.source + 1) * slots)
            destinations += range(each.destination * slots, (each.destination + 1) * slots)
        return moves

    def _move(self, moves: SlotMoves) -> None:
        if self._model:
            for group, (sources, destinations) in moves.items():
                self._model.move(sources, destinations, group)


def _move_up(sequence: CachedSequence, keep: int, path: Sequence[int], moves: SlotMoves) -> None:
    """Make an accepted path contiguous, in every group with pages. Rejected entries are overwritten later."""
    if path:
        for group, pages in enumerate([sequence.pages, *sequence.more_pages]):
            sources, destinations = moves.setdefault(group, ([], []))
            sources += [slot_of(pages, entry) for entry in path]
            destinations += [slot_of(pages, entry) for entry in range(keep, keep + len(path))]


def _split(values: list[int], lengths: Sequence[int]) -> list[list[int]]:
    return [values[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def state_use(update: StateUpdate, accepted: Sequence[int]) -> StateUse:
    checkpoint_slot = update.checkpoint_slot if update.HasField("checkpoint_slot") else None
    return StateUse(update.slot, accepted, checkpoint_slot, update.checkpoint_at)
