"""The draft worker: keeps sequences up to date, and hosts the drafters that guess how they go on."""

from collections.abc import Sequence

from outrider.decoding.pipeline import LogitsPipeline
from outrider.wire.bands import PRIORS
from outrider.wire.worker_pb2 import CACHE_KIND_PACKED, Proposal, ProposeReply, ProposeRequest, ResetReply
from outrider.workers.drafters.interface import Draft, Drafter
from outrider.workers.sequences import SequenceTable


class DraftWorker:
    def __init__(self, drafters: Sequence[Drafter], pipeline: LogitsPipeline, max_len: int) -> None:
        """The drafters add to the same trees, in order. Only the last may use KV pages or hidden states."""
        self.drafters, self.pipeline = drafters, pipeline
        self.model = drafters[-1].model
        self.sequences = SequenceTable(self.model, pipeline)
        self._max_len = max_len

    @property
    def progress(self) -> int:
        return self.model.progress if self.model else 0

    def describe(self) -> ResetReply:
        reply = ResetReply(max_len=self._max_len, cache=CACHE_KIND_PACKED)
        self.drafters[-1].describe(reply)
        return reply

    def propose(self, request: ProposeRequest) -> ProposeReply:
        with self.sequences.apply(request.call, [task.sequence for task in request.tasks]) as sequences:
            drafts = [
                Draft(sequence, task, request.hit_rates or PRIORS)
                for sequence, task in zip(sequences, request.tasks, strict=True)
            ]
            in_turn = [draft for draft in drafts if not draft.task.HasField("ahead")]
            ahead = [draft for draft in drafts if draft.task.HasField("ahead")]
            # A task that asks for drafts ahead is answered by several, one for each likely verdict.
            branches = self.drafters[-1].foresee(ahead) if ahead else []
            growing = [*in_turn, *branches]
            for draft in growing:
                draft.add_forced(draft.root)
            steps = sum(drafter.extend(growing) for drafter in self.drafters)
            if ahead:
                steps += 1  # the pass that guessed the verdicts

            proposals = {d.sequence: Proposal() if d.task.HasField("ahead") else d.proposal() for d in drafts}
            for branch in branches:
                proposals[branch.sequence].branches.add(tokens=branch.assumed_prefix, proposal=branch.proposal())
            return ProposeReply(proposals=proposals.values(), steps=steps)
