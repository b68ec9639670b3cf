"""Reading a drafter's reply. A proposal that would crash the target, or hold up the coordinator, must fail here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outrider.cluster.speculation.draft_settings import MOST_VERDICTS, DraftSettings
from outrider.cluster.speculation.draft_tasks import DraftTask
from outrider.shapes import MOST_DRAFT_NODES
from outrider.wire.bands import PRIORS
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import Ahead, Proposal, ProposeReply

_NODE_BYTES = 20  # its token, parent and band, and the same token in the verdict that a branch was made for
_PROPOSAL_BYTES = 64  # besides its nodes
_REPLY_BYTES = 64 << 10  # besides its proposals; this also has to hold the reply to a reset

Branches = Mapping[tuple[int, ...], FlatTree]
"""The proposals that were made ahead, by the tokens of the verdict that each follows."""


class Proposals(NamedTuple):
    trees: Sequence[FlatTree]  # one for each sequence of the call
    stored: Sequence[int]  # likewise, how many of its first nodes the drafter holds
    branches: Sequence[Branches]  # for each task of the call


def largest_reply(sequences: int, tree_rows: int) -> int:
    """In bytes. gRPC refuses a larger reply without parsing it."""
    return _REPLY_BYTES + sequences * (1 + MOST_VERDICTS) * (_PROPOSAL_BYTES + tree_rows * _NODE_BYTES)


def read_proposals(
    reply: ProposeReply,
    tasks: Sequence[DraftTask],
    aheads: Sequence[Ahead | None],
    settings: DraftSettings,
    vocab_size: int,
) -> Proposals:
    """`tasks` has one for each sequence of the call, and `aheads` one for each of those that were not steps.

    Raises ValueError if the reply is malformed. Every size is checked before any node is read.
    """
    steps = Trees.read(reply.trees)
    stored = [*(proposal.stored for proposal in reply.proposals), *reply.stored[:]]
    _require(len(reply.proposals) == len(aheads) and len(aheads) + len(steps) == len(tasks) == len(stored))
    _require(max(steps.sizes, default=0) <= MOST_DRAFT_NODES + settings.scratch_nodes)
    for proposal, task, ahead in zip(reply.proposals, tasks, aheads, strict=False):
        _check_sizes(proposal, task, ahead or Ahead(), settings)

    trees = Trees.join([*map(FlatTree.proposed, reply.proposals), *steps.split()]) if aheads else steps
    _check_nodes(trees, tasks, settings, vocab_size)
    guesses = trees.shape.guess_counts
    _require(all(count <= min(most, task.max_nodes) for count, most, task in zip(stored, guesses, tasks, strict=True)))
    branches = [
        {tuple(each.tokens): FlatTree.proposed(each.proposal) for each in one.branches} for one in reply.proposals
    ]
    if branch_tasks := [task for task, by_verdict in zip(tasks, branches, strict=False) for _ in by_verdict]:
        made_ahead = Trees.join([tree for by_verdict in branches for tree in by_verdict.values()])
        _check_nodes(made_ahead, branch_tasks, settings, vocab_size)
    return Proposals(trees.split(), stored, branches)


def _check_sizes(proposal: Proposal, task: DraftTask, ahead: Ahead, settings: DraftSettings) -> None:
    _require(_fits(proposal, MOST_DRAFT_NODES, settings.scratch_nodes) and len(proposal.branches) <= ahead.verdicts)
    for branch in proposal.branches:
        _require(len(branch.tokens) <= len(ahead.tree.tokens) + 1 and not branch.proposal.branches)
        _require(_fits(branch.proposal, task.max_nodes, scratch_nodes=0))


def _fits(proposal: Proposal, nodes: int, scratch_nodes: int) -> bool:
    tree, guesses = proposal.tree, len(proposal.bands)
    return tree.scratch <= scratch_nodes and guesses <= nodes and guesses + tree.scratch == len(tree.tokens)


def _check_nodes(trees: Trees, tasks: Sequence[DraftTask], settings: DraftSettings, vocab_size: int) -> None:
    shape = trees.shape
    _require(all(depth <= task.max_len for depth, task in zip(shape.guess_depths, tasks, strict=True)))
    if trees.data:
        highest_token, _, highest_band = trees.nodes.max(0).tolist()
        _require(highest_token < vocab_size and highest_band < len(PRIORS))
    if shape.has_branches:
        _require(not settings.chains_only)
        guesses = shape.links >= 0
        siblings = shape.above[guesses] * vocab_size + trees.tokens[guesses]
        _require(len(np.unique(siblings)) == len(siblings))  # no two are the same
    if any(trees.scratch):
        _require(max(trees.scratch) <= settings.scratch_nodes)
        _require(not (shape.is_scratch & (shape.links[shape.above] >= 0)).any())  # none depends on a guess
        _require(bool((shape.depths <= np.array([task.scratch_depth for task in tasks])[shape.tree_of]).all()))


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("a malformed proposal")
