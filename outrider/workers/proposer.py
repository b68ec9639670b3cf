"""The drafters of one worker, which add their guesses to the same trees."""

from collections.abc import Sequence

from outrider.decoding.pipeline import LogitsPipeline
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import CACHE_KIND_PACKED, Budgets, Proposal, ProposeTask, ResetReply
from outrider.workers.drafters.device_search import DeviceSearch
from outrider.workers.drafters.interface import Draft, Drafter
from outrider.workers.sequences import CachedSequence


def tasks_of(budgets: Budgets) -> list[ProposeTask]:
    return list(map(list(budgets.kinds).__getitem__, budgets.kind_of[:]))


class Proposer:
    def __init__(
        self, drafters: Sequence[Drafter], pipeline: LogitsPipeline, max_len: int, search: DeviceSearch | None = None
    ) -> None:
        """The drafters add to a tree in order. Only the last may use KV pages or hidden states.

        With a `search`, the last one's drafts are grown on its device, except where the host has to see each step.
        """
        self.drafters, self.pipeline, self.search = drafters, pipeline, search
        self._max_len = max_len

    def describe(self) -> ResetReply:
        reply = ResetReply(max_len=self._max_len, cache=CACHE_KIND_PACKED)
        self.drafters[-1].describe(reply)
        if self.search:
            self.search.describe(reply)
        return reply

    def fits_device(self, sequence: CachedSequence) -> bool:
        return bool(self.search and not sequence.history.guide and self.search.has_room(sequence))

    def on_host(
        self, work: Sequence[tuple[CachedSequence, ProposeTask]], hit_rates: Sequence[float]
    ) -> tuple[list[Proposal], int]:
        """A proposal for each task, and how many passes of a model they took."""
        drafts = [Draft(sequence, task, hit_rates) for sequence, task in work]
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
        return list(proposals.values()), steps

    def with_other_guesses(
        self, sequence: CachedSequence, task: ProposeTask, tree: FlatTree, hit_rates: Sequence[float]
    ) -> FlatTree:
        """A tree from the device, merged with the guesses of the drafters that have no weights."""
        others = [drafter for drafter in self.drafters[:-1] if drafter.has_guesses(sequence.history)]
        if not others:
            return tree
        draft = Draft(sequence, task, hit_rates)
        for drafter in others:
            drafter.extend([draft])
        nodes = [draft.root]
        for token, parent, band in zip(*tree.columns(), strict=True):
            nodes.append(draft.add(nodes[parent], token, band))
        return FlatTree.proposed(draft.proposal())
