"""Linear attention by the gated delta rule, on trees, in four launches.

1. `_prepare_rows` convolves each row with the rows before it on its path, and works out its step size and decay.
2. `_recur` takes a part of one head's state through a sequence's tokens, one at a time, holding it in registers.
3. `_norm_and_gate` turns what each row read from the state into its output.
4. `_remember` stores the convolution's latest inputs, and the new tree's nodes.

Only the last writes anything that several programs read, so the old nodes have been used before they are overwritten.
Every token, be it a plain row, a node or an accepted node, is prepared by the same code and goes through the same loop
body. So a node has the bits that plain decoding would give it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gpu.state_batch import (
    StateBatch,
    committed_inputs,
    history_of,
    load_either,
    node_before,
    path_of,
    rows_of,
    sequence_of,
)
from outrider.kernels.layout import StateLayout
from outrider.kernels.operations import DeltaNetSpec

_BLOCK_HEADS = 8
_BLOCK_VALUES = 16  # one warp holds this many columns of a state, so that the recurrence waits at no barrier
_BLOCK_CHANNELS = 1024


class _Shape(NamedTuple):
    """A prepared row has its query, key and value, and then each value head's step size and decay."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    max_nodes: int
    inputs: int
    channels: int
    key_width: int
    prepared_width: int
    kept_width: int  # of a prepared row without its query


@triton.jit(do_not_specialize=["sequences", "words"])
def _prepare_rows(
    x: tl.tensor,
    batch: tl.tensor,
    histories: tl.tensor,
    convolution: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    prepared: tl.tensor,
    sequences: tl.tensor,
    words: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Some heads of one row, where the heads of queries, keys and values are numbered in that order."""
    row = tl.program_id(0).to(tl.int64)
    sequence = sequence_of(row, batch.row_starts, sequences)
    if sequence == sequences:
        return

    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    value_heads = heads - 2 * SHAPE.key_heads
    is_value = (value_heads >= 0) & (value_heads < SHAPE.value_heads)
    channels = tl.where(is_value, 2 * SHAPE.key_width + value_heads * SHAPE.value_dim, heads * SHAPE.key_dim) + dims
    inside = (is_value & (dims < SHAPE.value_dim)) | ((value_heads < 0) & (dims < SHAPE.key_dim))

    # The taps go back along the row's path, and from its root through the committed steps.
    start, root, _ = rows_of(sequence, batch, words, BLOCK_NODES)
    history = history_of(tl.load(batch.slots + sequence), histories, SHAPE) + channels
    path = path_of(row, batch.masks, words, BLOCK_NODES)
    node = tl.max(path)
    step = tl.load(batch.accepted_counts + sequence) + tl.minimum(tl.program_id(0) + 1, tl.maximum(root, start)) - start
    sums = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for age in range(SHAPE.taps):
        if node >= 0:
            from_batch = x + (root + node).to(tl.int64) * SHAPE.inputs + channels
            from_pool = history + (SHAPE.taps - 1 + node) * SHAPE.channels
            values = load_either(root + node >= start, from_batch, root + node < start, from_pool, inside)
            node = node_before(node, path)
        else:
            step -= 1
            values = committed_inputs(step, sequence, batch, x + channels, history, inside, SHAPE)
        sums = tl.fma(values, tl.load(convolution + age * SHAPE.channels + channels, inside, 0), sums)

    activated = sums * tl.sigmoid(sums)
    scales = tl.where(is_value, 1, tl.rsqrt(tl.sum(activated * activated, 1, keep_dims=True) + 1e-6))
    scales *= tl.where(heads < SHAPE.key_heads, SHAPE.key_dim**-0.5, 1)
    prepared += row * SHAPE.prepared_width
    tl.store(prepared + channels, activated * scales, inside)

    gates = x + (row + 1) * SHAPE.inputs - 2 * SHAPE.value_heads + value_heads
    b = tl.load(gates, is_value, 0).to(tl.float32)
    a = tl.load(gates + SHAPE.value_heads, is_value, 0).to(tl.float32) + tl.load(decay_bias + value_heads, is_value, 0)
    softplus = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
    decay = tl.exp(-tl.load(decay_rates + value_heads, is_value, 0) * softplus)
    tl.store(prepared + SHAPE.channels + value_heads, tl.sigmoid(b), is_value)
    tl.store(prepared + SHAPE.channels + SHAPE.value_heads + value_heads, decay, is_value)


@triton.jit(do_not_specialize=["words"])
def _recur(
    prepared: tl.tensor,
    batch: tl.tensor,
    states: tl.tensor,
    kept: tl.tensor,
    reads: tl.tensor,
    words: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """Some columns of one head's state for one sequence. The columns of a state never affect each other.

    The first walk is over the committed steps, and its result is stored. Then there is a walk to each new node: a
    single step if its parent was the last one, as in a chain, or else its whole path from the stored state.
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(batch.slots + sequence).to(tl.int64)
    if slot < 0:
        return

    key_dims, value_dims = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_key, is_value = key_dims < SHAPE.key_dim, value_dims < SHAPE.value_dim
    key_columns = head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_dim + key_dims
    value_columns = head * SHAPE.value_dim + value_dims
    STATE_SIZE: tl.constexpr = SHAPE.value_heads * SHAPE.key_dim * SHAPE.value_dim
    VALUE_WIDTH: tl.constexpr = SHAPE.value_heads * SHAPE.value_dim
    cells = (head * SHAPE.key_dim + key_dims[:, None]) * SHAPE.value_dim + value_dims[None, :]
    inside = is_key[:, None] & is_value[None, :]
    stored = states + slot * STATE_SIZE
    checkpoint = states + tl.load(batch.checkpoint_slots + sequence).to(tl.int64) * STATE_SIZE
    checkpoint_step = tl.load(batch.checkpoint_steps + sequence)
    accepted_count = tl.load(batch.accepted_counts + sequence)
    start, root, end = rows_of(sequence, batch, words, BLOCK_NODES)
    first_node_row = tl.maximum(root, start)

    state = tl.load(stored + cells, inside & (tl.load(batch.is_new + sequence) == 0), 0)
    node = -1  # the last one that `state` has seen
    for target in range(first_node_row - 1, end):
        is_commit = target < first_node_row
        path = path_of(tl.where(is_commit, -1, target), batch.masks, words, BLOCK_NODES)
        if node_before(target - root, path) != node:
            tl.debug_barrier()  # another thread may have stored these cells
            state = tl.load(stored + cells, inside, 0)
            node = -1
        steps = tl.where(is_commit, accepted_count + first_node_row - start, tl.sum((path > node).to(tl.int32)))
        for step in range(steps):
            if is_commit:
                source = tl.load(batch.accepted + sequence * SHAPE.max_nodes + step, step < accepted_count, 0)
                row = start + step - accepted_count
            else:
                node = tl.min(tl.where(path > node, path, BLOCK_NODES))
                source = node
                row = root + node
            query = prepared + row.to(tl.int64) * SHAPE.prepared_width
            key = query + SHAPE.key_width
            if row < start:
                key = kept + (slot * SHAPE.max_nodes + source) * SHAPE.kept_width
            q = tl.load(query + key_columns, is_key & (row >= start), 0)[:, None]
            k = tl.load(key + key_columns, is_key, 0)[:, None]
            v = tl.load(key + SHAPE.key_width + value_columns, is_value, 0)
            step_size = tl.load(key + SHAPE.key_width + VALUE_WIDTH + head)
            decay = tl.load(key + SHAPE.key_width + VALUE_WIDTH + SHAPE.value_heads + head)

            state *= decay
            update = (v - tl.sum(state * k, 0)) * step_size
            state = tl.fma(k, update[None, :], state)
            if row >= start:
                tl.store(reads + row.to(tl.int64) * VALUE_WIDTH + value_columns, tl.sum(state * q, 0), is_value)
            if is_commit & (step + 1 == checkpoint_step):
                tl.store(checkpoint + cells, state, inside)
        if is_commit:
            tl.store(stored + cells, state, inside)


@triton.jit(do_not_specialize=["sequences"])
def _norm_and_gate(
    reads: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    row_starts: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Some heads of one row. A padding row gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    columns, inside = heads * SHAPE.value_dim + dims, (heads < SHAPE.value_heads) & (dims < SHAPE.value_dim)
    places = row * SHAPE.value_heads * SHAPE.value_dim + columns
    is_real = inside & (row < tl.load(row_starts + sequences))
    read = tl.load(reads + places, is_real, 0)
    z = tl.load(x + row * SHAPE.inputs + SHAPE.channels + columns, is_real, 0).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / SHAPE.value_dim + eps)
    tl.store(out + places, normed * tl.load(weight + dims, dims < SHAPE.value_dim, 0) * z * tl.sigmoid(z), inside)


@triton.jit(do_not_specialize=["words"])
def _remember(
    x: tl.tensor,
    prepared: tl.tensor,
    batch: tl.tensor,
    histories: tl.tensor,
    kept: tl.tensor,
    words: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some columns of one sequence's history and kept nodes. No other program touches them."""
    sequence = tl.program_id(0)
    slot = tl.load(batch.slots + sequence).to(tl.int64)
    if slot < 0:
        return

    RECENT: tl.constexpr = SHAPE.taps - 1
    columns, places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK_TAPS)[:, None]
    is_channel, is_kept = columns < SHAPE.channels, columns < SHAPE.kept_width
    inside = is_channel & (places < RECENT)
    start, root, end = rows_of(sequence, batch, words, BLOCK_NODES)
    first_node_row = tl.maximum(root, start)
    history = history_of(slot, histories, SHAPE) + columns

    checkpoint_step = tl.load(batch.checkpoint_steps + sequence)
    if checkpoint_step > 0:
        then = committed_inputs(checkpoint_step - RECENT + places, sequence, batch, x + columns, history, inside, SHAPE)
        checkpoint = history_of(tl.load(batch.checkpoint_slots + sequence), histories, SHAPE) + columns
        tl.store(checkpoint + places * SHAPE.channels, then, inside)
    steps = tl.load(batch.accepted_counts + sequence) + first_node_row - start
    recent = committed_inputs(steps - RECENT + places, sequence, batch, x + columns, history, inside, SHAPE)
    tl.debug_barrier()  # every thread has read the old history before any overwrites it
    tl.store(history + places * SHAPE.channels, recent, inside)

    for row in range(first_node_row.to(tl.int64), end):
        node = row - root
        inputs = tl.load(x + row * SHAPE.inputs + columns, is_channel)
        tl.store(history + (RECENT + node) * SHAPE.channels, inputs, is_channel)
        values = tl.load(prepared + row * SHAPE.prepared_width + SHAPE.key_width + columns, is_kept)
        tl.store(kept + (slot * SHAPE.max_nodes + node) * SHAPE.kept_width + columns, values, is_kept)


class TritonDeltaNet:
    def __init__(self, spec: DeltaNetSpec, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the rows. They are stored in it, which loses nothing."""
        taps, key_width = spec.convolution.shape[1], spec.key_heads * spec.key_dim
        prepared_width = spec.channels + 2 * spec.value_heads
        self._shape = _Shape(
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            taps=taps,
            max_nodes=spec.max_nodes,
            inputs=spec.inputs,
            channels=spec.channels,
            key_width=key_width,
            prepared_width=prepared_width,
            kept_width=prepared_width - key_width,
        )
        self._block_nodes = triton.next_power_of_2(spec.max_nodes)
        self._eps = float(spec.norm.eps)
        # The convolution becomes [taps, channels], with the newest input's tap first.
        self._convolution, self._decay_rates, self._decay_bias, self._norm_weight = (
            tensor.to(device, torch.float32, copy=True).contiguous()
            for tensor in (spec.convolution.flip(1).T, spec.decay_rates, spec.decay_bias, spec.norm.weight)
        )
        self._states = torch.empty((spec.slots, spec.value_heads, spec.key_dim, spec.value_dim), device=device)
        # The convolution's inputs: those of the latest committed tokens, the oldest first, and then those of the nodes.
        self._histories = torch.empty(
            (spec.slots, taps - 1 + spec.max_nodes, spec.channels), dtype=dtype, device=device
        )
        self._kept = torch.empty((spec.slots, spec.max_nodes, self._shape.kept_width), device=device)  # prepared nodes
        self.pools: Sequence[Tensor] = [self._states, self._histories, self._kept]

    def __call__(self, x: Tensor, layout: StateLayout) -> Tensor:
        if self._histories.dtype not in (x.dtype, torch.float32):
            raise ValueError(f"a layer that stores its inputs as {self._histories.dtype} was given {x.dtype}")
        x, batch = x.contiguous(), StateBatch(*(getattr(layout, name) for name in StateBatch._fields))
        prepared = self._prepare(x, batch)
        out = self._output(x, self._read_states(prepared, batch), batch)
        self._remember(x, prepared, batch)
        return out

    def _prepare(self, x: Tensor, batch: StateBatch) -> Tensor:
        shape = self._shape
        prepared = x.new_empty((len(x), shape.prepared_width), dtype=torch.float32)
        _prepare_rows[len(x), triton.cdiv(2 * shape.key_heads + shape.value_heads, _BLOCK_HEADS)](
            x=x,
            batch=batch,
            histories=self._histories,
            convolution=self._convolution,
            decay_rates=self._decay_rates,
            decay_bias=self._decay_bias,
            prepared=prepared,
            sequences=len(batch.slots),
            words=batch.masks.shape[1],
            SHAPE=shape,
            BLOCK_NODES=self._block_nodes,
            BLOCK_HEADS=_BLOCK_HEADS,
            BLOCK_DIM=triton.next_power_of_2(max(shape.key_dim, shape.value_dim)),
        )
        return prepared

    def _read_states(self, prepared: Tensor, batch: StateBatch) -> Tensor:
        shape = self._shape
        reads = prepared.new_empty((len(prepared), shape.value_heads * shape.value_dim))
        _recur[len(batch.slots), shape.value_heads, triton.cdiv(shape.value_dim, _BLOCK_VALUES)](
            prepared=prepared,
            batch=batch,
            states=self._states,
            kept=self._kept,
            reads=reads,
            words=batch.masks.shape[1],
            SHAPE=shape,
            BLOCK_NODES=self._block_nodes,
            BLOCK_KEYS=triton.next_power_of_2(shape.key_dim),
            BLOCK_VALUES=_BLOCK_VALUES,
            num_warps=1,
            maxnreg=255,  # without this, ptxas spills in order to use fewer registers
        )
        return reads

    def _output(self, x: Tensor, reads: Tensor, batch: StateBatch) -> Tensor:
        out = torch.empty_like(reads, dtype=x.dtype)
        _norm_and_gate[len(x), triton.cdiv(self._shape.value_heads, _BLOCK_HEADS)](
            reads=reads,
            x=x,
            weight=self._norm_weight,
            row_starts=batch.row_starts,
            out=out,
            sequences=len(batch.slots),
            eps=self._eps,
            SHAPE=self._shape,
            BLOCK_HEADS=_BLOCK_HEADS,
            BLOCK_DIM=triton.next_power_of_2(self._shape.value_dim),
        )
        return out

    def _remember(self, x: Tensor, prepared: Tensor, batch: StateBatch) -> None:
        columns = max(self._shape.channels, self._shape.kept_width)
        _remember[len(batch.slots), triton.cdiv(columns, _BLOCK_CHANNELS)](
            x=x,
            prepared=prepared,
            batch=batch,
            histories=self._histories,
            kept=self._kept,
            words=batch.masks.shape[1],
            SHAPE=self._shape,
            BLOCK_NODES=self._block_nodes,
            BLOCK_TAPS=triton.next_power_of_2(self._shape.taps),
            BLOCK=_BLOCK_CHANNELS,
        )
