"""The draft worker: keeps sequences up to date, and hosts a drafter that guesses how they go on."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from outrider.decoding.pipeline import LogitsPipeline
from outrider.models.transformer import Transformer
from outrider.wire.worker_pb2 import ProposeReply, ProposeRequest, ProposeTask
from outrider.workers.sequences import CachedSequence, SequenceTable


class DraftJob(NamedTuple):
    sequence: CachedSequence
    task: ProposeTask


class Drafter(Protocol):
    """A drafter cannot change the output, only how soon it comes."""

    model: Transformer
    pipeline: LogitsPipeline

    def propose(self, jobs: Sequence[DraftJob], hit_rates: Sequence[float]) -> ProposeReply:
        """Catch up on each sequence, and guess a tree no deeper than its task's `max_len`."""


class DraftWorker:
    def __init__(self, drafter: Drafter) -> None:
        self.model, self.pipeline = drafter.model, drafter.pipeline
        self.sequences = SequenceTable(drafter.model, drafter.pipeline)
        self._drafter = drafter

    def propose(self, request: ProposeRequest) -> ProposeReply:
        with self.sequences.apply(request.call, [task.sequence for task in request.tasks]) as sequences:
            jobs = list(map(DraftJob, sequences, request.tasks))
            return self._drafter.propose(jobs, request.hit_rates or [1.0, 1.0])
