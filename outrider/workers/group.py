"""A tensor-parallel group as one worker: rank 0 serves, and broadcasts each call on its model to the others."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.kernels.layout import Span
from outrider.models.interface import Abilities, Indices, Model, Moves, Output
from outrider.models.parallel.ranks import Ranks
from outrider.wire.worker_pb2 import PageTableUpdate, RankCommand, RowSpan, StateUpdate
from outrider.workers.sequences import state_use


class Leader:
    def __init__(self, shard: Model, ranks: Ranks) -> None:
        self.kernels, self.vocab_size = shard.kernels, shard.vocab_size
        self._shard, self._ranks = shard, ranks
        self._in_step = True

    @property
    def progress(self) -> int:
        return self._shard.progress

    def abilities(self) -> Abilities:
        """Each reset calls this. If a rank has failed it raises, and the coordinator then replaces the whole group."""
        self._check()
        return self._shard.abilities()

    def forward(
        self,
        tokens: Indices,
        spans: Sequence[Span],
        logit_rows: Indices,
        taps: Sequence[int] = (),
        moves: Moves | None = None,
        extras: Sequence[NDArray[Any]] = (),
    ) -> Output:
        for group, (sources, destinations) in (moves or {}).items():
            self.move(sources, destinations, group)
        command = RankCommand(
            tokens=np.asarray(tokens).tolist(),
            spans=map(_pack_span, spans),
            logit_rows=np.asarray(logit_rows).tolist(),
            taps=taps,
        )
        with self._together(command):
            return self._shard.forward(tokens, spans, logit_rows, taps, extras=extras)

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        if sources:
            with self._together(RankCommand(sources=sources, destinations=destinations, group=group)):
                self._shard.move(sources, destinations, group)

    @contextmanager
    def _together(self, command: RankCommand) -> Iterator[None]:
        self._check()
        self._in_step = False  # it stays false if the broadcast or the command raises
        self._ranks.broadcast(command.SerializeToString())
        yield
        self._in_step = True

    def _check(self) -> None:
        if not self._in_step:
            raise RuntimeError("a rank of the tensor-parallel group has failed")


def follow(shard: Model, ranks: Ranks) -> None:
    """Run the commands of rank 0, until one raises."""
    while True:
        command = RankCommand.FromString(ranks.broadcast())
        shard.move(list(command.sources), list(command.destinations), command.group)
        if command.spans:
            spans = [_unpack_span(span) for span in command.spans]
            shard.forward(list(command.tokens), spans, list(command.logit_rows), list(command.taps))


def _pack_span(span: Span) -> RowSpan:
    use = span.state
    return RowSpan(
        pages=span.pages,
        start=span.start,
        plain=span.plain,
        tree_masks=map(int.to_bytes, span.tree_masks, itertools.repeat((span.stored + len(span.tree_masks) + 7) // 8)),
        stored=span.stored,
        more_pages=[PageTableUpdate(pages=pages) for pages in span.more_pages],
        state=StateUpdate(slot=use.slot, checkpoint_slot=use.checkpoint_slot, checkpoint_at=use.checkpoint_at),
        accepted=use.accepted,
    )


def _unpack_span(span: RowSpan) -> Span:
    return Span(
        pages=list(span.pages),
        start=span.start,
        plain=span.plain,
        tree_masks=list(map(int.from_bytes, span.tree_masks)),
        stored=span.stored,
        more_pages=[list(table.pages) for table in span.more_pages],
        state=state_use(span.state, list(span.accepted)),
    )
