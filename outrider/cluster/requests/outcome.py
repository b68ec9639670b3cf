"""What one verify pass gave one sequence, whichever of the wire's two forms it came in."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import Verdict, VerifyReply

NO_DETAILS = Verdict()


class Outcome(NamedTuple):
    tokens: Sequence[int]  # those of the accepted nodes, and then the target's own next one
    path: Sequence[int]  # the accepted nodes
    details: Verdict  # all the rest
    trees: Trees  # that the pass verified
    place: int  # of the sequence's own among those

    @classmethod
    def of(cls, verdict: Verdict, tree: FlatTree | None = None) -> "Outcome":
        return cls(verdict.tokens[:], verdict.path[:], verdict, Trees.join([tree or FlatTree()]), 0)

    def drafted(self, most_depth: int | None = None) -> tuple[int, int]:
        """How many nodes could have been accepted, and the depth of the deepest, up to `most_depth`."""
        shape, place = self.trees.shape, self.place
        count, depth = shape.guess_counts[place], shape.guess_depths[place]
        if most_depth is None or depth <= most_depth:
            return count, depth
        return int((shape.depths[shape.roots[place] + 1 :][:count] <= most_depth).sum()), most_depth

    def origins(self) -> list[str]:
        """Where each token came from, in the words of the wire's `TokenOrigin`."""
        stopped_at, tree = self.path[-1] if self.path else 0, self.trees[self.place]
        parents = tree.columns()[1][: tree.size - tree.scratch]
        origins = [*["drafted"] * len(self.path), "corrected" if stopped_at in parents else "target"]
        forced = {index for index, is_forced in enumerate(self.details.forced) if is_forced}
        return ["forced" if index in forced else origin for index, origin in enumerate(origins)]


def outcomes_of(reply: VerifyReply, trees: Trees) -> list[Outcome]:
    """One for each sequence of the call."""
    found = [Outcome(each.tokens[:], each.path[:], each, trees, place) for place, each in enumerate(reply.verdicts)]
    steps, first = reply.steps, len(found)
    tokens, nodes, start = steps.tokens[:], steps.nodes[:], 0
    for place, end in enumerate(itertools.accumulate(steps.lengths[:]), first):
        found.append(Outcome(tokens[start:end], nodes[start + 1 : end], NO_DETAILS, trees, place))
        start = end
    for index, details in steps.details.items():
        found[first + index] = found[first + index]._replace(details=details)
    return found
