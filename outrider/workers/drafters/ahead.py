"""Guessing the target's verdict on a tree: the node where it will stop, and the token that it will add."""

import heapq
from collections.abc import Mapping, Sequence

from outrider.decoding.pipeline import Pick
from outrider.wire import bands
from outrider.wire.worker_pb2 import ProposeTask
from outrider.workers.drafters.interface import Draft, Node

PICKS = 8
"""The tokens to consider after each node."""

_UNRANKED_RATE = 0.3  # of a node that another drafter gave, and the model would not have


def nodes_of(draft: Draft) -> list[Node]:
    """Those of the tree under verification, in its order."""
    nodes, tree = [draft.root], draft.task.ahead.tree
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        nodes.append(draft.add(nodes[parent], token, band=0))
    return nodes


def branches(draft: Draft, picks: Mapping[Node, Sequence[Pick]]) -> list[Draft]:
    """`picks` has the model's best tokens after each node, parents first."""
    ahead, ends = draft.task.ahead, draft.history.settings.sampling.end_tokens
    reached, verdicts = {draft.root: 1.0}, {}
    for node, best in picks.items():
        rates = {
            pick.token: draft.hit_rates[(bands.RUNNER_UP if rank else bands.FAVOURITE)(pick.confidence)]
            for rank, pick in enumerate(best)
        }
        stops = reached[node]
        for token, child in node.children.items():
            reached[child] = stops * rates.get(token, _UNRANKED_RATE)
            stops -= reached[child]
        # That the target refuses the children says nothing about which of the other tokens it prefers.
        others = max(1e-6, 1 - sum(pick.confidence for pick in best if pick.token in node.children))
        for pick in best if len(node.path) + 1 < ahead.room else ():
            if pick.token not in node.children and pick.token not in ends:
                verdicts[(*node.path, pick.token)] = stops * min(1, pick.confidence / others)
    likeliest = heapq.nlargest(ahead.verdicts, verdicts, key=verdicts.__getitem__)
    return [Draft(draft.sequence, _task_after(prefix, draft.task), draft.hit_rates, prefix) for prefix in likeliest]


def _task_after(prefix: Sequence[int], task: ProposeTask) -> ProposeTask:
    return ProposeTask(
        max_len=min(task.max_len, task.ahead.room - len(prefix)),
        floors=task.floors,
        repeatable=task.repeatable,
        width=task.width,
        max_nodes=task.max_nodes,
    )
