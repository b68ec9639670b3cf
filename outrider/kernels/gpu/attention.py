"""Paged attention over trees.

Keys are taken in blocks of logical positions, never of cache entries, so a sibling cannot shift an ancestor into
another lane. The rows of a tile share the blocks in which the two coincide, as they do all along a chain. A row on
another branch visits its last block or two alone, through a table of its ancestors. A block that a row does not see
changes none of its bits.

A long context is dealt out among several programs, a block to each in turn. With the tile shape and the number of
those parts fixed, attention is row-invariant.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import AttentionSpec
from outrider.kernels.reference.attention import ReferenceAttention
from outrider.pages import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)
_FAR = tl.constexpr(2**30)  # beyond any position
_MOST_PARTS = 16
_INVARIANT_PARTS = 8
_FEW_ROWS = 512


class _Tile(NamedTuple):
    queries: int  # pairs of a row and a head
    num_warps: int


_NARROW, _WIDE = _Tile(16, num_warps=4), _Tile(128, num_warps=8)


@triton.jit
def _rotated(
    heads: tl.tensor,
    norm: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Load, norm and rotate the heads at a column of addresses. Lanes beyond DIM repeat the first ones."""
    lanes = tl.arange(0, BLOCK_DIM)[None, :]
    dims, across = lanes % DIM, (lanes + DIM // 2) % DIM
    x, partner = tl.load(heads + dims).to(tl.float32), tl.load(heads + across).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(tl.where(lanes < DIM, x * x, 0), 1, keep_dims=True) / DIM + eps)
        x, partner = x * scale * tl.load(norm + dims), partner * scale * tl.load(norm + across)
    if rotary is not None:
        angles = rotary + position.to(tl.int64) * DIM + dims % (DIM // 2)
        x = x * tl.load(angles) + tl.where(dims < DIM // 2, -partner, partner) * tl.load(angles + DIM // 2)
    return x


@triton.jit
def _list_ancestors(
    mask: tl.tensor, words: tl.tensor, context: tl.tensor, ancestors: tl.tensor, straight: tl.tensor
) -> None:
    """A row's entries from `context` on, by position; and up to where its entries are its positions."""
    bits = tl.arange(0, 32)
    found = 0
    in_place = 0
    for word in range(words):
        sees = tl.load(mask + word) >> bits & 1
        ranks = found + tl.cumsum(sees, 0) - 1
        tl.store(ancestors + ranks, context + 32 * word + bits, sees == 1)
        in_place += tl.sum(sees * (ranks == 32 * word + bits))
        found += tl.sum(sees)
    tl.store(straight, context + in_place)


@triton.jit(do_not_specialize=["words"])
def _rotate_and_store(
    qkv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    contexts: tl.tensor,
    masks: tl.tensor,
    queries: tl.tensor,
    sink_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ancestors: tl.tensor,
    straights: tl.tensor,
    words: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One KV head of one row, with its queries. A row that only pads the batch has the slot -1."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, dims = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    qkv += row * (HEADS + 2 * KV_HEADS) * DIM

    heads = kv_head * GROUP + members % GROUP
    places, inside = (row * HEADS + heads) * DIM + dims, (members < GROUP) & (dims < DIM)
    tl.store(queries + places, _rotated(qkv + heads * DIM, q_norm, rotary, position, eps, DIM, BLOCK_DIM), inside)
    if sink_queries is not None:  # as if the row stood at the end of the first window
        near = tl.minimum(position, WINDOW - 1)
        tl.store(sink_queries + places, _rotated(qkv + heads * DIM, q_norm, rotary, near, eps, DIM, BLOCK_DIM), inside)
    if slot >= 0:
        key, stored = qkv + (HEADS + kv_head) * DIM, (slot * KV_HEADS + kv_head) * DIM + dims
        k = _rotated(key, k_norm, rotary, position, eps, DIM, BLOCK_DIM)
        v = tl.load(key + KV_HEADS * DIM + dims, dims < DIM, 0).to(tl.float32)
        tl.store(keys + stored, tl.clamp(k, -LARGEST, LARGEST), dims < DIM)
        tl.store(values + stored, tl.clamp(v, -LARGEST, LARGEST), dims < DIM)
    if kv_head == 0:
        context = tl.load(contexts + row)
        _list_ancestors(masks + row * words, words, context, ancestors + row * 32 * words, straights + row)


@triton.jit
def _sweep(
    state: tl.tensor,
    q: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    tile: tl.tensor,
    cache: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Fold each query's positions [low, high) into its running softmax: the shared blocks, then each row's own."""
    peak, total, sums = state
    rows, first_row, row_count, forks, part, parts = tile
    keys, values, table, contexts, ancestors, words = cache
    dims = tl.arange(0, q.shape[1])
    has_branches = tl.max((forks < highs).to(tl.int32))
    for visit in range(1 + row_count * has_branches):
        owner = first_row + tl.maximum(visit - 1, 0)
        starts = tl.where(visit == 0, lows, tl.maximum(lows, forks))
        ends = tl.where(visit == 0, tl.minimum(highs, forks), tl.where(rows == owner, highs, 0))
        begin, end = tl.min(tl.where(starts < ends, starts, _FAR)), tl.max(tl.where(starts < ends, ends, 0))
        context = tl.where(visit == 0, _FAR, tl.load(contexts + owner))
        first_block = begin // BLOCK_KEYS + (part + parts - begin // BLOCK_KEYS % parts) % parts
        for block in range(first_block, tl.cdiv(end, BLOCK_KEYS), parts):
            places = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            present = (places >= begin) & (places < end)  # any other may be unwritten, or its page evicted
            moved = tl.load(ancestors + owner * 32 * words + places - context, present & (places >= context), 0)
            entries = tl.where(places >= context, moved, places)
            slots = tl.load(table + entries // _PAGE, present, 0).to(tl.int64) * _PAGE + entries % _PAGE
            offsets, inside = slots[:, None] * SLOT_STRIDE + dims[None, :], present[:, None] & (dims < DIM)[None, :]
            k = tl.load(keys + offsets, inside, 0).to(q.dtype)
            visible = (places[None, :] >= starts[:, None]) & (places[None, :] < ends[:, None])
            scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE, -math.inf)
            higher = tl.maximum(peak, tl.max(scores, 1))
            level = tl.where(higher == -math.inf, 0, higher)
            weights, fade = tl.exp2(scores - level[:, None]), tl.exp2(peak - level)
            v = tl.load(values + offsets, inside, 0).to(q.dtype)
            sums = tl.dot(weights.to(q.dtype), v, sums * fade[:, None], input_precision="ieee")
            peak, total = higher, total * fade + tl.sum(weights, 1)
    return peak, total, sums


@triton.jit
def _sequence_of(tile: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """Sequence s has the tiles from row_starts[s] // TILE_ROWS + s on, which is always enough."""
    low = 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_past = tl.load(row_starts + middle) // TILE_ROWS + middle > tile
        low, high = tl.where(is_past, low, middle), tl.where(is_past, middle, high)
    return low


@triton.jit(do_not_specialize=["sequences", "words", "table_stride", "parts"])
def _attend(
    queries: tl.tensor,
    sink_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    contexts: tl.tensor,
    ancestors: tl.tensor,
    straights: tl.tensor,
    row_starts: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    sequences: tl.tensor,
    words: tl.tensor,
    table_stride: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One part of one KV head, for a tile of rows of one sequence. `levels` gets the logs of the softmax's sums."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILE_ROWS: tl.constexpr = BLOCK_QUERIES // GROUP
    kv_head, part = tl.program_id(1), tl.program_id(2)
    sequence = _sequence_of(tl.program_id(0), row_starts, sequences, TILE_ROWS)
    start = tl.load(row_starts + sequence)
    first_row = start + (tl.program_id(0) - start // TILE_ROWS - sequence) * TILE_ROWS
    row_count = tl.minimum(tl.load(row_starts + sequence + 1) - first_row, TILE_ROWS)
    if row_count <= 0:
        return

    lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
    rows, is_query = first_row + lanes // GROUP, lanes < row_count * GROUP
    heads = rows.to(tl.int64) * HEADS + kv_head * GROUP + lanes % GROUP
    inside = is_query[:, None] & (dims < DIM)[None, :]
    highs, straight = tl.load(positions + rows, is_query, -1) + 1, tl.load(straights + rows, is_query, 0)
    forks = tl.where(straight < highs, straight // BLOCK_KEYS * BLOCK_KEYS, _FAR)
    tile = rows, first_row, row_count, forks, part, parts
    table = page_tables + sequence.to(tl.int64) * table_stride
    cache = keys + kv_head * DIM, values + kv_head * DIM, table, contexts, ancestors, words

    nothing = tl.zeros([BLOCK_QUERIES], tl.float32)
    state = nothing - math.inf, nothing, tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    if SINKS > 0:
        q = tl.load(sink_queries + heads[:, None] * DIM + dims[None, :], inside, 0)
        state = _sweep(
            state, q, highs * 0, tl.minimum(highs, SINKS), tile, cache, KV_HEADS * DIM, DIM, SCALE, BLOCK_KEYS
        )
    q = tl.load(queries + heads[:, None] * DIM + dims[None, :], inside, 0)
    lows = tl.maximum(highs - WINDOW, 0) + SINKS
    peak, total, sums = _sweep(state, q, lows, highs, tile, cache, KV_HEADS * DIM, DIM, SCALE, BLOCK_KEYS)

    total = tl.where(total == 0, 1, total)  # a part with nothing to see, whose level stays at -inf
    tl.store(out + (heads * parts + part)[:, None] * DIM + dims[None, :], sums / total[:, None], inside)
    if levels is not None:
        tl.store(levels + heads * parts + part, peak + tl.log2(total), is_query)


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    partial: tl.tensor,
    levels: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    lanes, dims = tl.arange(0, BLOCK_PARTS), tl.arange(0, BLOCK_DIM)
    is_part = lanes < tl.where(tl.load(slots + tl.program_id(0)) < 0, 0, parts)  # padding has none
    level = tl.load(levels + head * parts + lanes, is_part, -1e30)
    weights = tl.exp2(level - tl.max(level))
    results = tl.load(
        partial + (head * parts + lanes)[:, None] * DIM + dims[None, :], is_part[:, None] & (dims < DIM)[None, :], 0
    )
    tl.store(out + head * DIM + dims, tl.sum(results * weights[:, None], 0) / tl.sum(weights), dims < DIM)


class TritonAttention(ReferenceAttention):
    """Reads nothing of a layout but its tensors and their shapes, so that a CUDA graph can replay it."""

    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        super().__init__(spec, device, dtype)
        self._deterministic = deterministic
        self._norms = [norm and norm.weight.float() for norm in (self._q_norm, self._k_norm)]
        is_gpu = device.type == "cuda"
        self._enough_programs = 4 * (torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1)
        self._block_dim = max(16, triton.next_power_of_2(spec.head_dim))
        self._shape = (spec.heads, spec.kv_heads, spec.head_dim, spec.window or _FAR.value)

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        spec, (rows, words) = self._spec, layout.masks.shape
        group, sequences = spec.heads // spec.kv_heads, len(layout.page_tables)
        queries = qkv.new_empty((rows, spec.heads * spec.head_dim))
        sink_queries = torch.empty_like(queries) if spec.sinks else None
        ancestors, straights = layout.slots.new_empty(rows * 32 * max(words, 1)), torch.empty_like(layout.slots)
        _rotate_and_store[rows, spec.kv_heads](
            *(qkv.contiguous(), *self._norms, spec.rotary),
            *(layout.positions, layout.slots, layout.contexts, layout.masks),
            *(queries, sink_queries, self.keys, self.values, ancestors, straights),
            *(words, spec.q_norm.eps if spec.q_norm else 0.0),
            *(*self._shape, torch.finfo(self.keys.dtype).max, triton.next_power_of_2(group), self._block_dim),
            num_warps=1,
        )

        is_roomy = self._block_dim * qkv.itemsize <= 256  # or else large tiles would not fit in shared memory
        tile = _WIDE if rows > _FEW_ROWS and is_roomy and not self._deterministic else _NARROW
        block_queries = max(tile.queries, triton.next_power_of_2(group))
        tiles = rows // (block_queries // group) + sequences
        parts = 1 if tile is _WIDE else min(triton.cdiv(self._enough_programs, tiles * spec.kv_heads), _MOST_PARTS)
        parts = _INVARIANT_PARTS if self._deterministic else parts
        out = torch.empty_like(queries)
        levels = None if tile is _WIDE else qkv.new_empty((rows, spec.heads, parts), dtype=torch.float32)
        partial = out if levels is None else levels.new_empty((*levels.shape, spec.head_dim))
        _attend[tiles, spec.kv_heads, parts](
            *(queries, sink_queries, self.keys, self.values, layout.positions, layout.contexts, ancestors, straights),
            *(layout.row_starts, layout.page_tables, partial, levels),
            *(sequences, words, layout.page_tables.stride(0), parts),
            *(*self._shape, spec.sinks, math.log2(math.e) / math.sqrt(spec.head_dim)),
            *(block_queries, 64 if is_roomy else 32, self._block_dim),
            num_warps=tile.num_warps,
            num_stages=2,
            maxnreg=255,  # left to itself, ptxas would rather spill
        )
        if levels is not None:
            _join_parts[rows, spec.heads](
                partial, levels, layout.slots, out, parts, spec.head_dim, _MOST_PARTS, self._block_dim
            )
        return out
