"""Growing trees a step at a time, for every drafter that computes logits."""

import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from outrider.decoding.pipeline import DrawnToken, LogitsPipeline, RowContext
from outrider.wire import bands
from outrider.workers.drafters.interface import Draft, Drafter, Node

# A runner-up is added only if its confidence relative to the favourite's, times its parent's chance, is at least this.
LEAST_ODDS = 0.07
_LEAST_DOUBT = 0.3  # a node is extended only if its present children all miss with at least this chance
_LEAST_SHARE = 0.25  # of the best node's gain, which another needs in order to be extended in the same step


def band_of(pick: DrawnToken, rank: int) -> int:
    return bands.RUNNER_UP(pick.confidence) if rank else bands.FAVOURITE(pick.confidence)


class Step(NamedTuple):
    """What one step computes for one draft."""

    frontier: list[Node]  # the nodes after which logits are wanted
    earlier: list[Node]  # the nodes that earlier steps computed, in order from the root
    fresh: list[Node]  # the frontier and its ancestors that are not yet computed, shallowest first

    def masks(self, draft: Draft, nodes: Sequence[Node]) -> list[int]:
        """The attention mask of each of `nodes`, with a bit for each of `earlier` and `fresh`."""
        bits = {node: 1 << index for index, node in enumerate([*self.earlier, *self.fresh])}
        return [sum(bits[above] for above in draft.lineage(node)) for node in nodes]


class GrowingDrafter(Drafter):
    """A beam search that keeps every node that it meets. Each step extends the likeliest of the deepest nodes.

    It draws through the target's pipeline with the target's noise, so that it tends to draw the same tokens.
    """

    max_depth = 2**31
    columns: Tensor | None = None  # with a reduced vocabulary: each target token's column in the logits, or -1

    def __init__(self, pipeline: LogitsPipeline) -> None:
        self._pipeline = pipeline

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        """Read what is new in each sequence, and return the drafts that can be extended."""
        return drafts

    @abstractmethod
    def logits(self, steps: Mapping[Draft, Step]) -> Tensor:
        """A row for each node of each frontier."""

    def extend(self, drafts: Sequence[Draft]) -> int:
        computed: dict[Draft, list[Node]] = {draft: [] for draft in self.catch_up(drafts)}
        growing = list(computed)
        for count in itertools.count():
            steps: dict[Draft, Step] = {}
            chances: dict[Node, float] = {}
            for draft in growing:
                best = draft.best()
                step = self._plan(draft, self.choose(draft, best, computed[draft], count), computed[draft])
                if step.frontier or (self.model and not count):  # a model has tokens to catch up on in any case
                    steps[draft], computed[draft] = step, [*step.earlier, *step.fresh]
                    chances |= best
            if not steps:
                break
            self._grow([(d, node) for d, step in steps.items() for node in step.frontier], chances, self.logits(steps))
            growing = list(steps)
        return count

    def choose(self, draft: Draft, best: Mapping[Node, float], computed: Sequence[Node], count: int) -> list[Node]:
        """The nodes to extend after `count` steps. One that already has likely children has less to gain."""
        task, deepest = draft.task, min(draft.task.max_len, self.max_depth)
        doubts = {node: 1 - sum(child.rate for child in node.children.values()) for node in best}
        gains = {
            node: chance * doubts[node]
            for node, chance in best.items()
            if count <= len(node.path) < deepest and doubts[node] >= _LEAST_DOUBT and node not in computed
        }
        chosen = sorted(gains, key=lambda node: -gains[node])[: draft.width]
        chosen = [node for node in chosen if gains[node] >= _LEAST_SHARE * gains[chosen[0]]]
        floor = task.floors[count - 1] if 0 < count <= len(task.floors) else 0
        # The best node has to pay for the step. The others then cost only a row each.
        return chosen if chosen and gains[chosen[0]] >= floor else []

    def branches(self, draft: Draft, node: Node, chance: float) -> tuple[Sequence[int], float]:
        """The ranks of the picks that become a node's children, and the least share of the favourite's confidence
        that a runner-up needs."""
        return range(draft.width), LEAST_ODDS / max(chance, 1e-9)

    def _plan(self, draft: Draft, chosen: Sequence[Node], earlier: list[Node]) -> Step:
        """As much of the frontier as there are cache entries for."""
        frontier, nodes = [], dict.fromkeys([*earlier, draft.root])
        for node in chosen:
            if len(with_it := nodes | dict.fromkeys(draft.lineage(node))) <= draft.max_nodes:
                frontier.append(node)
                nodes = with_it
        return Step(frontier, earlier, sorted(list(nodes)[len(earlier) :], key=lambda node: len(node.path)))

    def _grow(self, parents: Sequence[tuple[Draft, Node]], chances: Mapping[Node, float], logits: Tensor) -> None:
        branches = [self.branches(draft, node, chances[node]) for draft, node in parents]
        sites = [RowContext(draft.history, draft.assumed_prefix + node.path) for draft, node in parents]
        count = max((max(ranks) + 1 for ranks, _ in branches), default=1)
        guesses = self._pipeline.guess(logits, sites, count, self.columns)
        for (draft, parent), (ranks, least), picks in zip(parents, branches, guesses, strict=True):
            for rank, pick in enumerate(picks):
                if rank in ranks and (not rank or pick.confidence >= least * picks[0].confidence):
                    child = draft.add(parent, pick.token, band_of(pick, rank))
                    child.ranks = None if parent.ranks is None else (*parent.ranks, rank)
                    draft.add_forced(child)
