"""Paged attention over trees.

Keys are taken in blocks of positions, not of cache entries, so a node's ancestors are summed in the same order whatever
siblings lie between them. The rows of a tile share the blocks in which positions and entries coincide, as they do all
along a chain. A row on another branch visits its last block or two alone, through a table of its ancestors. A block
that a row does not see changes none of its bits.

A long context is split among several programs, which take its blocks in turn. With the tile shape and the number of
those parts fixed, attention is row-invariant.

A pass of many rows may hold a prefill, hundreds of decoding requests, or both, and its shapes do not say which. So it
is launched once for each tile shape, and a program returns at once if its sequence belongs to the other launch.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gpu.attention_inputs import rotate_and_store
from outrider.kernels.gpu.float8 import for_reading, for_writing, load_from_cache
from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import Attention, AttentionSpec
from outrider.kernels.reference.attention import ReferenceAttention
from outrider.pages import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)
_FAR = tl.constexpr(2**30)  # beyond any position
_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_PARTS = 16
_INVARIANT_PARTS = 8
_FEW_ROWS = 512  # a pass with more has programs enough without splitting the context
_DECODE_ROWS = 64  # in such a pass, a sequence with more gets the wide tile
_SCRATCH_BYTES = 128 << 20  # for the results of the parts


class _Tile(NamedTuple):
    queries: int  # pairs of a row and a head
    keys: int
    num_warps: int
    num_stages: int = 2


_NARROW = _Tile(16, 64, num_warps=4)
_WIDE = _Tile(128, 64, num_warps=8)  # for prefill
_LARGE_HEADS = _Tile(16, 32, num_warps=4)
_HUGE_HEADS = _Tile(16, 16, num_warps=8)


class _Launch(NamedTuple):
    """A tile shape, and the sequences that get it, by their number of rows."""

    tile: _Tile
    fewest_rows: int = 1
    most_rows: int = _FAR.value


class _Rows(NamedTuple):
    """The arguments of `_attend` that have an entry for each row."""

    queries: Tensor
    sink_queries: Tensor | None
    positions: Tensor
    contexts: Tensor
    ancestors: Tensor
    branch_starts: Tensor

    def part(self, rows: slice) -> "_Rows":
        return self._replace(**{name: each[rows] for name, each in self._asdict().items() if each is not None})


class _Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    inputs: int
    pairs: int
    pair_distance: int
    window: int
    sinks: int
    log2_scale: float  # of the scores, for a softmax in base 2


@triton.jit
def _sweep(
    state: tl.tensor,
    q: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    tile: tl.tensor,
    cache: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Fold each query's positions [low, high) into its running softmax.

    Visit 0 takes the blocks that the tile's rows share. If any row is on a branch, each row then has a visit of its
    own, from its `forks` entry on: the start of the block in which its positions and entries first differ.
    """
    DIM: tl.constexpr = SHAPE.head_dim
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
            present = (places >= begin) & (places < end)  # other entries may be unwritten, or on a freed page
            moved = tl.load(ancestors + owner * 32 * words + places - context, present & (places >= context), 0)
            entries = tl.where(places >= context, moved, places)
            slots = tl.load(table + entries // _PAGE, present, 0).to(tl.int64) * _PAGE + entries % _PAGE
            offsets = slots[:, None] * SHAPE.kv_heads * DIM + dims[None, :]
            inside = present[:, None] & (dims < DIM)[None, :]
            k = load_from_cache(keys + offsets, inside, q.dtype)
            visible = (places[None, :] >= starts[:, None]) & (places[None, :] < ends[:, None])
            scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * SHAPE.log2_scale, -math.inf)
            higher = tl.maximum(peak, tl.max(scores, 1))
            level = tl.where(higher == -math.inf, 0, higher)
            weights, fade = tl.exp2(scores - level[:, None]), tl.exp2(peak - level)
            v = load_from_cache(values + offsets, inside, q.dtype)
            sums = tl.dot(weights.to(q.dtype), v, sums * fade[:, None], input_precision="ieee")
            peak, total = higher, total * fade + tl.sum(weights, 1)
    return peak, total, sums


@triton.jit
def _sequence_of(tile: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """By binary search. Sequence s has the tiles from row_starts[s] // TILE_ROWS + s on, which covers its rows."""
    low = 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_past = tl.load(row_starts + middle) // TILE_ROWS + middle > tile
        low, high = tl.where(is_past, low, middle), tl.where(is_past, middle, high)
    return low


@triton.jit(do_not_specialize=["sequences", "words", "table_stride", "parts", "fewest_rows", "most_rows"])
def _attend(
    queries: tl.tensor,
    sink_queries: tl.tensor,
    sink_logits: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    contexts: tl.tensor,
    ancestors: tl.tensor,
    branch_starts: tl.tensor,
    row_starts: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    sequences: tl.tensor,
    words: tl.tensor,
    table_stride: tl.tensor,
    parts: tl.tensor,
    fewest_rows: tl.tensor,
    most_rows: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One part of one KV head, for a tile of rows of one sequence. `levels` gets the logs of the softmax's sums."""
    DIM: tl.constexpr = SHAPE.head_dim
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    TILE_ROWS: tl.constexpr = BLOCK_QUERIES // GROUP
    kv_head, part = tl.program_id(1), tl.program_id(2)
    sequence = _sequence_of(tl.program_id(0), row_starts, sequences, TILE_ROWS)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    first_row = start + (tl.program_id(0) - start // TILE_ROWS - sequence) * TILE_ROWS
    row_count = tl.minimum(end - first_row, TILE_ROWS)
    if (row_count <= 0) | (end - start < fewest_rows) | (end - start > most_rows):
        return

    lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
    rows, is_query = first_row + lanes // GROUP, lanes < row_count * GROUP
    heads = rows.to(tl.int64) * SHAPE.heads + kv_head * GROUP + lanes % GROUP
    inside = is_query[:, None] & (dims < DIM)[None, :]
    highs, branch_start = tl.load(positions + rows, is_query, -1) + 1, tl.load(branch_starts + rows, is_query, 0)
    forks = tl.where(branch_start < highs, branch_start // BLOCK_KEYS * BLOCK_KEYS, _FAR)
    tile = rows, first_row, row_count, forks, part, parts
    table = page_tables + sequence.to(tl.int64) * table_stride
    cache = keys + kv_head * DIM, values + kv_head * DIM, table, contexts, ancestors, words

    peak, total = tl.full([BLOCK_QUERIES], -math.inf, tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
    if sink_logits is not None:  # the first part starts with that score already counted
        peak = tl.load(sink_logits + kv_head * GROUP + lanes % GROUP, part == 0, -math.inf) * _LOG2_E
        total = tl.where(part == 0, 1.0, total)
    state = peak, total, tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    if SHAPE.sinks > 0:
        q = tl.load(sink_queries + heads[:, None] * DIM + dims[None, :], inside, 0)
        state = _sweep(state, q, highs * 0, tl.minimum(highs, SHAPE.sinks), tile, cache, SHAPE, BLOCK_KEYS)
    q = tl.load(queries + heads[:, None] * DIM + dims[None, :], inside, 0)
    lows = tl.maximum(highs - SHAPE.window, 0) + SHAPE.sinks
    peak, total, sums = _sweep(state, q, lows, highs, tile, cache, SHAPE, BLOCK_KEYS)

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
    def __init__(
        self,
        spec: AttentionSpec,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool,
        shared: Attention | None,
    ) -> None:
        super().__init__(spec, device, dtype, shared)
        self._deterministic = deterministic
        self._written = for_writing(self.keys), for_writing(self.values)
        self._read = for_reading(self.keys), for_reading(self.values)
        norms = [self._q_norm, self._k_norm, self._v_norm]
        self._q_weight, self._k_weight, self._v_weight = (norm.weight.float() if norm else None for norm in norms)
        self._eps = next((float(norm.eps) for norm in norms if norm), 0.0)
        is_gpu = device.type == "cuda"
        self._enough_programs = 4 * (torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1)
        self._block_dim = max(16, triton.next_power_of_2(spec.head_dim))
        self._block_group = triton.next_power_of_2(spec.heads // spec.kv_heads)
        self._shape = _Shape(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            inputs=spec.inputs,
            pairs=0 if spec.rotary is None else spec.rotary.shape[-1],
            pair_distance=spec.pair_distance,
            window=spec.window or _FAR.value,
            sinks=spec.sinks,
            log2_scale=_LOG2_E.value * spec.score_scale,
        )

    def __call__(self, qkv: Tensor, layout: RowLayout) -> Tensor:
        spec, (rows, words) = self._spec, layout.masks.shape
        queries = qkv.new_empty((rows, spec.heads * spec.head_dim))
        sink_queries = torch.empty_like(queries) if spec.sinks else None
        ancestors, branch_starts = layout.slots.new_empty((rows, 32 * max(words, 1))), torch.empty_like(layout.slots)
        keys, values = self._written if spec.kv_layer is None else (None, None)
        rotate_and_store[rows, spec.kv_heads](
            qkv=qkv.contiguous(),
            q_norm=self._q_weight,
            k_norm=self._k_weight,
            v_norm=self._v_weight,
            rotary=spec.rotary,
            positions=layout.positions,
            slots=layout.slots,
            contexts=layout.contexts,
            masks=layout.masks,
            queries=queries,
            sink_queries=sink_queries,
            keys=keys,
            values=values,
            ancestors=ancestors,
            branch_starts=branch_starts,
            words=words,
            eps=self._eps,
            SHAPE=self._shape,
            LARGEST=torch.finfo(self.keys.dtype).max,
            BLOCK_GROUP=self._block_group,
            BLOCK_DIM=self._block_dim,
            num_warps=max(1, min(8, self._block_group * self._block_dim // 1024)),
        )

        given = _Rows(queries, sink_queries, layout.positions, layout.contexts, ancestors, branch_starts)
        launches = self._launches_for(rows, qkv.itemsize)
        if rows <= _FEW_ROWS or self._deterministic:
            return self._attend_in_parts(launches[0], given, layout)
        out = torch.zeros_like(queries)  # no program writes a padding row
        for launch in launches:
            self._launch(launch, given, layout, layout.row_starts, out)
        return out

    def _attend_in_parts(self, launch: _Launch, given: _Rows, layout: RowLayout) -> Tensor:
        """If the parts of all rows would not fit in the scratch memory, it takes the rows in slices."""
        spec, rows, out = self._spec, len(given.queries), torch.empty_like(given.queries)
        parts = self._parts_for(self._tile_count(launch.tile, rows, layout) * spec.kv_heads)
        # Triton would compile again for a slice that does not start at a multiple of 16 bytes.
        step = max(1, _SCRATCH_BYTES // (4 * spec.heads * parts * spec.head_dim) // 16) * 16
        levels = out.new_empty((min(rows, step), spec.heads, parts), dtype=torch.float32)
        partial = levels.new_empty((*levels.shape, spec.head_dim))
        for first in range(0, rows, step):
            some, row_starts, slots, joined = given, layout.row_starts, layout.slots, out
            if rows > step:
                some = given.part(slice(first, first + step))
                row_starts = (row_starts - first).clamp_(0, step)
                slots, joined = slots[first : first + step], out[first : first + step]
            self._launch(launch, some, layout, row_starts, partial, levels)
            _join_parts[len(slots), spec.heads](
                partial, levels, slots, joined, parts, spec.head_dim, _MOST_PARTS, self._block_dim
            )
        return out

    def _launch(
        self,
        launch: _Launch,
        rows: _Rows,
        layout: RowLayout,
        row_starts: Tensor,
        out: Tensor,
        levels: Tensor | None = None,
    ) -> None:
        tile, parts = launch.tile, 1 if levels is None else levels.shape[2]
        tiles = self._tile_count(tile, len(rows.queries), layout)
        _attend[tiles, self._spec.kv_heads, parts](
            **rows._asdict(),
            sink_logits=self._sink_logits,
            keys=self._read[0],
            values=self._read[1],
            row_starts=row_starts,
            page_tables=layout.page_tables,
            out=out,
            levels=levels,
            sequences=len(layout.page_tables),
            words=layout.masks.shape[1],
            table_stride=layout.page_tables.stride(0),
            parts=parts,
            fewest_rows=launch.fewest_rows,
            most_rows=launch.most_rows,
            SHAPE=self._shape,
            BLOCK_QUERIES=max(tile.queries, self._block_group),
            BLOCK_KEYS=tile.keys,
            BLOCK_DIM=self._block_dim,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=255,  # without this, ptxas spills in order to use fewer registers
        )

    def _launches_for(self, rows: int, itemsize: int) -> list[_Launch]:
        """The larger a head is, the fewer keys and queries fit in shared memory."""
        head_bytes = self._block_dim * itemsize
        if head_bytes > 256:
            return [_Launch(_HUGE_HEADS if head_bytes > 512 else _LARGE_HEADS)]
        if rows <= _FEW_ROWS or self._deterministic:
            return [_Launch(_NARROW)]
        return [_Launch(_NARROW, most_rows=_DECODE_ROWS), _Launch(_WIDE, fewest_rows=_DECODE_ROWS + 1)]

    def _tile_count(self, tile: _Tile, rows: int, layout: RowLayout) -> int:
        tile_rows = max(tile.queries, self._block_group) // (self._spec.heads // self._spec.kv_heads)
        return rows // tile_rows + len(layout.page_tables)

    def _parts_for(self, programs: int) -> int:
        if self._deterministic:
            return _INVARIANT_PARTS
        return min(triton.cdiv(self._enough_programs, programs), _MOST_PARTS)
