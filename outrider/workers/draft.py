"""The draft worker: keeps sequences up to date, and hosts the drafters that guess how they go on."""

from collections.abc import Callable, Mapping, Sequence

from outrider.kernels.transfer import Downloads, stopwatch
from outrider.wire.bands import PRIORS
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import (
    Proposal,
    ProposeReply,
    ProposeRequest,
    ProposeTask,
    ResetReply,
    StateSource,
    TakeStatesReply,
    TakeStatesRequest,
)
from outrider.workers.hidden_states import StateRun, taken_runs
from outrider.workers.proposer import Proposer, tasks_of
from outrider.workers.sequences import CachedSequence, SequenceTable

TakeStates = Callable[[StateSource, TakeStatesRequest], TakeStatesReply]


class DraftWorker:
    take_states: TakeStates
    """How it reaches the targets. Whatever serves the worker sets this."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer, self.pipeline, self.model = proposer, proposer.pipeline, proposer.drafters[-1].model
        self.sequences = SequenceTable(self.model, self.pipeline)

    @property
    def progress(self) -> int:
        return self.model.progress if self.model else 0

    def describe(self) -> ResetReply:
        return self.proposer.describe()

    def reset(self, epoch: int) -> None:
        self.sequences.reset(epoch)

    def propose(self, request: ProposeRequest) -> ProposeReply:
        proposer, hit_rates = self.proposer, request.hit_rates[:] or PRIORS
        with self.sequences.apply(request.call, [task.sequence for task in request.tasks], request.steps) as sequences:
            work = dict(enumerate(zip(sequences, [*request.tasks, *tasks_of(request.budgets)], strict=True)))
            self._receive_states(request, sequences)
            trees, device_steps, seconds = self._on_device(work, hit_rates)
            on_host = {index: each for index, each in work.items() if index not in trees}
            proposals, host_steps = proposer.on_host(list(on_host.values()), hit_rates) if on_host else ([], 0)
            reply = ProposeReply(steps=device_steps + host_steps, device_seconds=0 if host_steps else seconds)
            _write_proposals(reply, len(request.tasks), trees, dict(zip(on_host, proposals, strict=True)))
            return reply

    def _receive_states(self, request: ProposeRequest, sequences: Sequence[CachedSequence]) -> None:
        for task, sequence in zip(request.tasks, sequences, strict=False):
            sequence.states += map(StateRun.read, task.hidden_states)
        for source in request.sources:
            wanting = [sequences[index] for index in source.sequences]
            wanted = TakeStatesRequest(
                ids=[sequence.id for sequence in wanting], ends=[len(each.history.tokens) - 1 for each in wanting]
            )
            for index, run in taken_runs(self.take_states(source, wanted)):
                wanting[index].states.append(run)

    def _on_device(
        self, work: Mapping[int, tuple[CachedSequence, ProposeTask]], hit_rates: Sequence[float]
    ) -> tuple[dict[int, FlatTree], int, float]:
        """The trees of the tasks that can be drafted with one wait, and the passes and seconds that they took."""
        proposer, search = self.proposer, self.proposer.search
        fitting = {
            index: (sequence, task)
            for index, (sequence, task) in work.items()
            if search
            and task.max_len
            and not task.HasField("ahead")
            and proposer.fits_device(sequence)
            and search.drafter.is_ready(sequence)
        }
        if not search or not fitting:
            return {}, 0, 0.0
        downloads = Downloads(self.pipeline.kernels.device)
        sequences, tasks = zip(*fitting.values(), strict=True)
        stop = stopwatch(self.pipeline.kernels.device)
        trees, steps = search.queue(sequences, tasks, hit_rates, downloads)
        seconds = stop()
        downloads.wait()
        merged = map(proposer.with_other_guesses, sequences, tasks, trees().split(), [hit_rates] * len(tasks))
        return dict(zip(fitting, merged, strict=True)), steps, seconds()


def _write_proposals(
    reply: ProposeReply, tasks: int, trees: Mapping[int, FlatTree], proposals: Mapping[int, Proposal]
) -> None:
    """Each sequence is in either `trees` or `proposals`. The first few were `tasks`, and the rest steps."""
    for index in range(tasks):
        if index in trees:
            reply.proposals.add(tree=trees[index].message(), bands=trees[index].columns()[2])
        else:
            reply.proposals.append(proposals[index])
    if steps := range(tasks, len(trees) + len(proposals)):
        flat = {index: FlatTree.proposed(each) for index, each in proposals.items() if index >= tasks}
        Trees.join([trees[index] if index in trees else flat[index] for index in steps]).write(reply.trees)
        reply.stored.extend([proposals[index].stored if index in proposals else 0 for index in steps])
