"""The target worker: one forward pass verifies every tree and prefills every chunk of a batch.

Sampling, acceptance, log probabilities and a resident head's next drafts are queued on the device behind the pass, so
the host waits only once.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from outrider.decoding.forced import forced
from outrider.decoding.pipeline import LogitsPipeline
from outrider.models.interface import Model, Moves
from outrider.text.vocabulary import Vocabulary
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import ExpertCounts, ResetReply, Verdict, VerifyReply, VerifyRequest
from outrider.workers.description import describe
from outrider.workers.hidden_states import KeptStates
from outrider.workers.resident import ResidentHead
from outrider.workers.sequences import NO_WALK, CachedSequence, SequenceTable, SlotMoves, Walk
from outrider.workers.verdict_details import VerdictDetails, queue_states
from outrider.workers.verify_pass import VerifyPass


class TargetWorker:
    head: ResidentHead | None = None

    def __init__(self, model: Model, vocabulary: Vocabulary, most_sequences: int = 0) -> None:
        self.model = model
        self._vocabulary = vocabulary
        self.pipeline = LogitsPipeline(model.kernels, vocabulary, most_sequences)
        self.sequences = SequenceTable(model, self.pipeline)
        self.kept_states = KeptStates()
        self.on_queued: Callable[[], None] = lambda: None
        """Called once a call's pass is queued, from when the device has work for a while."""

    @property
    def progress(self) -> int:
        return self.model.progress

    def describe(self) -> ResetReply:
        reply = describe(self.model)
        if experts := self.model.abilities().experts:
            reply.experts.CopyFrom(ExpertCounts(**experts._asdict()))
        if self.head:
            reply.resident_head.CopyFrom(self.head.describe())
        return reply

    def reset(self, epoch: int) -> None:
        self.sequences.reset(epoch)
        self.kept_states.forget()

    def verify(self, request: VerifyRequest) -> VerifyReply:
        started, reply = time.perf_counter(), VerifyReply()
        updates = [task.sequence for task in request.tasks]
        moves: SlotMoves = {}
        with self.sequences.apply(request.call, updates, request.steps, moves) as sequences:
            self.kept_states.forget(request.call.released)
            # A step that was sent before its sequence's last verdict is known may find that the sequence has ended.
            live = {index: sequence for index, sequence in enumerate(sequences) if not sequence.has_ended}
            trees = self._trees(request, sequences, reply)
            if len(live) < len(sequences):
                trees = Trees.join([trees[index] for index in live])
            walks, details = self._run(request, live, trees, moves, reply) if live else ({}, {})
            _write_verdicts(reply, len(updates), [walks.get(i, NO_WALK) for i in range(len(sequences))], details)
        reply.seconds = time.perf_counter() - started
        return reply

    def _trees(self, request: VerifyRequest, sequences: Sequence[CachedSequence], reply: VerifyReply) -> Trees:
        if self.head and request.HasField("drafts"):
            return self.head.trees(request, sequences, reply.drafts)
        if request.HasField("trees"):
            return Trees.read(request.trees)
        return Trees.join([*(FlatTree.of(task.tree) for task in request.tasks), *[FlatTree()] * len(request.steps.ids)])

    def _run(
        self, request: VerifyRequest, live: Mapping[int, CachedSequence], trees: Trees, moves: Moves, reply: VerifyReply
    ) -> tuple[dict[int, Walk], dict[int, Verdict]]:
        """Both results are by a sequence's index in the call. Inside the pass, only the `live` ones are counted."""
        indices, sequences, tasks = list(live), list(live.values()), request.tasks
        not_drawing = {index for index, task in enumerate(tasks) if task.candidates or not sequences[index].decodes}
        verify = VerifyPass(self.pipeline, sequences, trees, not_drawing)
        details = VerdictDetails(self.pipeline, verify, tasks)
        wanted = set(request.keep_states.sequences[:])
        keeping = [place for place, index in enumerate(indices) if index in wanted]
        taps = [layer for task in tasks for layer in task.features.layers]
        taps += request.keep_states.features.layers[:] if keeping else []

        verify.queue(self.model, moves, taps)
        self.on_queued()
        drafts = self.head.plan(request, verify, indices, keeping) if self.head and keeping else None
        verify.queue_draws(drafts.path_length if drafts else 0)
        details.queue()
        if drafts:
            drafts.queue()
        keep_states = None if self.head else self._queue_kept_states(request, verify, keeping)
        verify.downloads.wait()

        walks, verdicts = self._collect(verify, details)
        if drafts:
            drafts.collect(walks, reply.drafts)
        if keep_states:
            keep_states(walks)
        reply.experts_read = verify.experts_read
        return dict(zip(indices, walks, strict=True)), {indices[place]: each for place, each in verdicts.items()}

    def _collect(self, verify: VerifyPass, details: VerdictDetails) -> tuple[list[Walk], dict[int, Verdict]]:
        """A walk for each sequence, and a verdict for those that have more to report."""
        walks, verdicts = [NO_WALK] * len(verify.sequences), defaultdict[int, Verdict](Verdict)
        drawn, failures = verify.walks()
        for tree, (index, walk) in enumerate(zip(verify.drawing, drawn, strict=True)):
            sequence, walks[index] = verify.sequences[index], walk
            sequence.record(walk, has_failed=tree in failures)
            if tree in failures:
                verdicts[index].error, verdicts[index].error_code = failures[tree]
            if sequence.history.guide:
                verdicts[index].forced.extend(forced(sequence.history, walk.tokens, self._vocabulary))
            if verify.trees.scratch[tree]:
                verdicts[index].scratch_draws.extend(verify.scratch_draws(tree))
        for index, complete in details.completions:
            complete(verdicts[index], walks[index])
        return walks, verdicts

    def _queue_kept_states(
        self, request: VerifyRequest, verify: VerifyPass, keeping: Sequence[int]
    ) -> Callable[[Sequence[Walk]], None] | None:
        """For a head in another process. Returns a function that keeps them, once they have arrived."""
        ids, order = [sequence.id for sequence in verify.sequences], request.keep_states
        self.kept_states.forget(set(ids) - {ids[index] for index in keeping})
        if not keeping:
            return None
        packed = queue_states(verify, keeping, order.features)

        def keep(walks: Sequence[Walk]) -> None:
            for index in keeping:
                if (run := packed(index, walks[index])).positions:
                    self.kept_states.keep(ids[index], run, order.most_positions)

        return keep


def _write_verdicts(reply: VerifyReply, tasks: int, walks: Sequence[Walk], details: Mapping[int, Verdict]) -> None:
    for index, walk in enumerate(walks[:tasks]):
        reply.verdicts.add(tokens=walk.tokens, path=walk.nodes[1:]).MergeFrom(details.get(index, Verdict()))
    if walks[tasks:]:
        tokens, nodes = zip(*walks[tasks:], strict=True)
        reply.steps.lengths.extend(list(map(len, tokens)))
        reply.steps.tokens.extend(list(itertools.chain.from_iterable(tokens)))
        reply.steps.nodes.extend(list(itertools.chain.from_iterable(nodes)))
        for index, verdict in details.items():
            if index >= tasks:
                reply.steps.details[index - tasks].CopyFrom(verdict)
