"""Validating a drafter's reply. A proposal that would crash the target, or hold up the coordinator, must fail here."""

from outrider.cluster.speculation.draft_settings import MOST_VERDICTS, DraftSettings
from outrider.cluster.trees import depths
from outrider.shapes import MOST_DRAFT_NODES
from outrider.wire.bands import PRIORS
from outrider.wire.worker_pb2 import Proposal, ProposeTask

_NODE_BYTES = 16  # its token, parent and band, and the same token in the verdict that a branch was made for
_PROPOSAL_BYTES = 64  # besides its nodes
_REPLY_BYTES = 64 << 10  # besides its proposals; this also has to hold the reply to a reset


def largest_reply(sequences: int, tree_rows: int) -> int:
    """In bytes. gRPC refuses a larger reply without parsing it."""
    return _REPLY_BYTES + sequences * (1 + MOST_VERDICTS) * (_PROPOSAL_BYTES + tree_rows * _NODE_BYTES)


def is_sound(proposal: Proposal, task: ProposeTask, settings: DraftSettings, vocab_size: int) -> bool:
    """Every size is checked before any node is read, so that a huge proposal takes no time."""
    if not _has_sound_sizes(proposal, task, settings):
        return False
    proposals = [proposal, *(branch.proposal for branch in proposal.branches)]
    return all(_has_sound_nodes(each, task, settings, vocab_size) for each in proposals)


def _has_sound_sizes(proposal: Proposal, task: ProposeTask, settings: DraftSettings) -> bool:
    return (
        _fits(proposal, MOST_DRAFT_NODES, settings.scratch_nodes)
        and proposal.stored <= task.max_nodes
        and len(proposal.branches) <= task.ahead.verdicts
        and all(
            len(branch.tokens) <= len(task.ahead.tree.tokens) + 1
            and _fits(branch.proposal, task.max_nodes, scratch_nodes=0)
            and not branch.proposal.branches
            for branch in proposal.branches
        )
    )


def _fits(proposal: Proposal, nodes: int, scratch_nodes: int) -> bool:
    tree = proposal.tree
    return (
        tree.scratch <= scratch_nodes
        and proposal.stored <= len(proposal.bands) <= nodes
        and len(proposal.bands) + tree.scratch == len(tree.tokens) == len(tree.parents)
    )


def _has_sound_nodes(proposal: Proposal, task: ProposeTask, settings: DraftSettings, vocab_size: int) -> bool:
    tokens, parents = list(proposal.tree.tokens), list(proposal.tree.parents)
    nodes = len(proposal.bands)  # scratch nodes follow these
    for previous, parent in enumerate(parents):
        if parent > previous or (settings.chains_only and parent != previous):
            return False
    depth_of = depths(proposal.tree)
    return (
        max(depth_of[: nodes + 1]) <= task.max_len
        and max(depth_of) <= task.scratch_depth
        and max(tokens, default=0) < vocab_size
        and max(proposal.bands, default=0) < len(PRIORS)
        and len(set(zip(parents[:nodes], tokens[:nodes], strict=True))) == nodes  # no two siblings are the same
        and not any(0 < parent <= nodes for parent in parents[nodes:])  # no scratch node depends on a guess
    )
