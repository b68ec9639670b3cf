"""How the kernels of a recurrent layer find a row's sequence, its path in the tree, and the tokens before it.

A sequence's *committed steps* in a pass are its accepted nodes and then its plain rows, counted from 0. Negative steps
are the tokens that the slot's state has already seen.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SEQUENCES = tl.constexpr(256)


class StateBatch(NamedTuple):
    """The tensors of a `StateLayout`. A sequence that only pads the batch has the slot -1, and no rows."""

    masks: Tensor
    row_starts: Tensor
    slots: Tensor
    is_new: Tensor
    accepted: Tensor
    accepted_counts: Tensor
    checkpoint_slots: Tensor
    checkpoint_steps: Tensor


@triton.jit
def sequence_of(row: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """For a padding row, it is `sequences`."""
    earlier = 0
    for first in range(0, sequences, _BLOCK_SEQUENCES):
        others = first + tl.arange(0, _BLOCK_SEQUENCES)
        ends = tl.load(row_starts + others + 1, others < sequences, 0)
        earlier += tl.sum(((others < sequences) & (ends <= row)).to(tl.int32))
    return earlier


@triton.jit
def path_of(row: tl.tensor, masks: tl.tensor, words: tl.tensor, BLOCK_NODES: tl.constexpr) -> tl.tensor:
    """For each node of the tree, its index if it is on the row's path, or else -1."""
    nodes = tl.arange(0, BLOCK_NODES)
    word = tl.load(masks + row * words + nodes // 32, (nodes // 32 < words) & (row >= 0), 0)
    return tl.where((word >> nodes % 32) & 1 == 1, nodes, -1)


@triton.jit
def node_before(node: tl.tensor, path: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(path < node, path, -1))


@triton.jit
def rows_of(sequence: tl.tensor, batch: tl.tensor, words: tl.tensor, BLOCK_NODES: tl.constexpr) -> tl.tensor:
    """A sequence's first row, the row of node 0, and the end of its rows.

    Node n has the row `root + n`. If that is before the first row, an earlier pass has stored the node.
    """
    start, end = tl.load(batch.row_starts + sequence), tl.load(batch.row_starts + sequence + 1)
    last_node = tl.max(path_of(tl.where(end > start, end - 1, -1), batch.masks, words, BLOCK_NODES))
    return start, end - 1 - last_node, end


@triton.jit
def load_either(
    in_batch: tl.tensor, from_batch: tl.tensor, in_pool: tl.tensor, from_pool: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    batch_values = tl.load(from_batch, inside & in_batch, 0).to(tl.float32)
    return tl.where(in_batch, batch_values, tl.load(from_pool, inside & in_pool, 0).to(tl.float32))


@triton.jit
def committed_inputs(
    step: tl.tensor,
    sequence: tl.tensor,
    batch: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    inside: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at a committed step. `x` and `history` point at the channels that are wanted."""
    accepted_count = tl.load(batch.accepted_counts + sequence)
    in_batch = step >= accepted_count
    row = tl.load(batch.row_starts + sequence).to(tl.int64) + step - accepted_count
    node = tl.load(batch.accepted + sequence * SHAPE.max_nodes + step, (step >= 0) & (step < accepted_count), 0)
    place = SHAPE.taps - 1 + tl.where(step < 0, step, node)
    in_pool = (step < accepted_count) & ((step >= 0) | (tl.load(batch.is_new + sequence) == 0))
    return load_either(in_batch, x + row * SHAPE.inputs, in_pool, history + place * SHAPE.channels, inside)


@triton.jit
def history_of(slot: tl.tensor, histories: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return histories + slot.to(tl.int64) * (SHAPE.taps - 1 + SHAPE.max_nodes) * SHAPE.channels
