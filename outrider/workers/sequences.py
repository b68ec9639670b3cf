"""What a worker knows of each sequence. All of it is a cache of the coordinator's state."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from outrider.decoding.history import History
from outrider.decoding.pipeline import LogitsPipeline
from outrider.models.interface import Model
from outrider.pages import PAGE_SIZE, Private, slot_of
from outrider.wire.worker_pb2 import Call, SequenceUpdate


class StaleCallError(Exception):
    """A call is repeated, out of order or from another epoch. Nothing was applied."""


@dataclass(eq=False)
class CachedSequence:
    history: History
    pages: list[int] = field(default_factory=list)
    private: Private = field(default_factory=Private)
    start: int = 0  # the current call computes the tokens [start, end)
    end: int = 0
    # The tree mask of each node that a drafter has computed in this call, by its path, in the order of their entries.
    nodes: dict[tuple[int, ...], int] = field(default_factory=dict)

    @property
    def unseen(self) -> list[int]:
        return self.history.tokens[self.start : self.end]


class SequenceTable:
    def __init__(self, model: Model | None, pipeline: LogitsPipeline) -> None:
        self._model = model
        self._pipeline = pipeline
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
            parent = self._sequences[fork.parent]
            history, private = parent.history.fork(fork.choice), copy.deepcopy(parent.private)
            self._sequences[fork.child] = CachedSequence(history, list(parent.pages), private)
        for released in call.released:
            self._sequences.pop(released, None)
        for update in updates:
            if update.HasField("settings"):
                self._sequences[update.id] = CachedSequence(self._pipeline.history(update.settings))
        sequences = [self._sequences[update.id] for update in updates]

        if self._model:
            self._model.move(*_moves(sequences, updates))
            self._model.move(
                [page.source * PAGE_SIZE + i for page in call.copies for i in range(PAGE_SIZE)],
                [page.destination * PAGE_SIZE + i for page in call.copies for i in range(PAGE_SIZE)],
            )
        for sequence, update in zip(sequences, updates, strict=True):
            sequence.history.append(update.append)
            sequence.pages[update.first_page :] = update.pages
            sequence.start, sequence.end = update.rewind.keep + len(update.rewind.path), update.end
            sequence.nodes = {}
            known = len(sequence.history.tokens)
            if not sequence.start < sequence.end <= known:
                raise ValueError(f"cannot compute [{sequence.start}, {sequence.end}) of {known} tokens")
        yield sequences
        for sequence in sequences:
            sequence.history.walk_to(())  # a round ends at exactly the committed tokens
        self._next_serial = call.serial + 1


def _moves(sequences: Sequence[CachedSequence], updates: Sequence[SequenceUpdate]) -> tuple[list[int], list[int]]:
    """The slots to copy, so that each accepted path is contiguous. Rejected entries are simply overwritten later."""
    sources, destinations = [], []
    for sequence, update in zip(sequences, updates, strict=True):
        for destination, source in enumerate(update.rewind.path, update.rewind.keep):
            sources.append(slot_of(sequence.pages, source))
            destinations.append(slot_of(sequence.pages, destination))
    return sources, destinations
