"""Guessing the target's verdict on a tree: the node where it will stop, and the token that it will add."""

import heapq
from collections.abc import Mapping, Sequence

from outrider.decoding.pipeline import DrawnToken
from outrider.wire.worker_pb2 import ProposeTask
from outrider.workers.drafters.growth import band_of
from outrider.workers.drafters.interface import Draft, Node

PICKS = 8
"""How many of the draft model's best tokens are considered after each node."""

_UNRANKED_RATE = 0.3  # assumed for a node that another drafter guessed, and that is not among the model's picks


def nodes_of(draft: Draft) -> list[Node]:
    """Add the tree that is being verified to `draft`, and return its nodes in order."""
    nodes, tree = [draft.root], draft.task.ahead.tree
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        nodes.append(draft.add(nodes[parent], token, band=0))
    return nodes


def branches(draft: Draft, picks: Mapping[Node, Sequence[DrawnToken]]) -> list[Draft]:
    """An empty draft after each of the likeliest verdicts.

    `picks` has the draft model's best tokens after each node, with parents before their children.
    """
    ahead, ends = draft.task.ahead, draft.history.settings.sampling.end_tokens
    reached = {draft.root: 1.0}  # the chance that each node is accepted
    verdicts: dict[tuple[int, ...], float] = {}  # the chance of each, by the tokens that it commits
    for node, best in picks.items():
        rates = {pick.token: draft.hit_rates[band_of(pick, rank)] for rank, pick in enumerate(best)}
        stops = reached[node]  # becomes the chance that this is the last node to be accepted
        for token, child in node.children.items():
            reached[child] = stops * rates.get(token, _UNRANKED_RATE)
            stops -= reached[child]
        if len(node.path) + 1 >= ahead.room:  # no draft could follow this verdict
            continue
        # If the target rejects every child, its token is one of the others, in proportion to the model's confidence.
        others = max(1e-6, 1 - sum(pick.confidence for pick in best if pick.token in node.children))
        for pick in best:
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
