"""A tensor-parallel group as one worker: rank 0 serves, and broadcasts each call on its model to the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from outrider.kernels.layout import Span
from outrider.models.interface import Abilities, Model, Output
from outrider.models.parallel.ranks import Ranks
from outrider.wire.worker_pb2 import RankCommand


class Leader:
    def __init__(self, shard: Model, ranks: Ranks) -> None:
        self.kernels = shard.kernels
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
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], taps: Sequence[int] = ()
    ) -> Output:
        command = RankCommand(tokens=tokens, logit_rows=logit_rows, taps=taps)
        for span in spans:
            masks = [mask.to_bytes((mask.bit_length() + 7) // 8) for mask in span.tree_masks]
            command.spans.add(
                pages=span.pages, start=span.start, plain=span.plain, tree_masks=masks, stored=span.stored
            )
        with self._together(command):
            return self._shard.forward(tokens, spans, logit_rows, taps)

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        if sources:
            with self._together(RankCommand(sources=sources, destinations=destinations)):
                self._shard.move(sources, destinations)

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
        shard.move(list(command.sources), list(command.destinations))
        if command.spans:
            spans = [
                Span(list(span.pages), span.start, span.plain, [*map(int.from_bytes, span.tree_masks)], span.stored)
                for span in command.spans
            ]
            shard.forward(list(command.tokens), spans, list(command.logit_rows), list(command.taps))
