"""A mixture of experts, routed and grouped on the device.

A *pair* is a row with one of its experts, and has the index row * top_k + rank. Each expert's pairs are cut into
tiles, and one launch multiplies the tiles of all experts, so an expert that no row chose is never read. The launch has
as many programs as any routing could need, and those that are left over return at once.

A pair's result does not depend on the other pairs of its tile, and a row adds up its pairs from the best expert to the
worst. With one tile shape, it is therefore row-invariant.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gpu.linear import Matrices, multiply_tile, tile_for
from outrider.kernels.gpu.rowwise import apply_gate, contiguous, float32_norm, normalize
from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import ExpertsSpec

_BLOCK = 1024


@triton.jit
def _route(
    scores: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """One row's experts, the best first, and their shares of its result. A padding row gets the expert -1.

    A NaN ranks first, as it does in torch. Whatever its scores are, a row gets TOP_K different experts that exist.
    """
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_EXPERTS)
    exists = experts < EXPERTS
    given = tl.load(scores + row * EXPERTS + experts, exists, -math.inf).to(tl.float32)
    keys = tl.where(given == given, given, math.inf)
    ranks = tl.full([BLOCK_EXPERTS], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_free = exists & (ranks == TOP_K)
        best = tl.max(tl.where(is_free, keys, -math.inf))
        winner = tl.min(tl.where(is_free & (keys == best), experts, EXPERTS))
        ranks = tl.where(experts == winner, rank, ranks)

    is_chosen = ranks < TOP_K
    weights = tl.exp(given - tl.max(keys))
    total = tl.sum(tl.where(is_chosen if RENORMALIZE else exists, weights, 0))
    pairs = row * TOP_K + ranks
    tl.store(choices + pairs, tl.where(tl.load(slots + row) < 0, -1, experts), is_chosen)
    tl.store(shares + pairs, weights / total * tl.load(scales + experts, exists, 0), is_chosen)


@triton.jit(do_not_specialize=["row_count"])
def _group_pairs(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    counter: tl.tensor,
    row_count: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List the pairs of one expert in its row of `members`, which is [experts, rows]."""
    expert = tl.program_id(0)
    members += expert.to(tl.int64) * row_count
    count = 0
    for start in range(0, row_count * TOP_K, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_member = tl.load(choices + pairs, pairs < row_count * TOP_K, -1) == expert
        tl.store(members + count + tl.cumsum(is_member.to(tl.int32), 0) - 1, pairs, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + expert, count)
    if count > 0:
        tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def _multiply_by_expert(
    x: tl.tensor,
    along: tl.tensor,
    matrices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Some outputs for one tile of pairs. Tiles are numbered through the experts in order."""
    tile, experts = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    tile_counts = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert >= EXPERTS:
        return

    places = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_pair = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * row_count + places, is_pair, 0).to(tl.int64)
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)
    sums = multiply_tile(x, along, pairs // PAIRS_PER_INPUT, is_pair, matrices, expert, outputs, INPUTS, OUTPUTS)
    tl.store(out + pairs[:, None] * OUTPUTS + outputs[None, :], sums, is_pair[:, None] & (outputs < OUTPUTS)[None, :])


@triton.jit
def _mix(
    results: tl.tensor,
    shares: tl.tensor,
    slots: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sums = tl.zeros([BLOCK], tl.float32)
    if tl.load(slots + row) >= 0:  # nothing has written the results of a padding row
        for rank in range(TOP_K):
            pair = row * TOP_K + rank
            sums += tl.load(results + pair * WIDTH + columns, inside, 0).to(tl.float32) * tl.load(shares + pair)
    if residual is not None:
        sums += tl.load(residual + row * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, sums, inside)


class TritonExperts:
    def __init__(self, spec: ExpertsSpec, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        first = spec.gate_up[0]
        self._norm, self._gating = float32_norm(first.norm, device), first.gating
        self._inner_scale = first.scale
        self._gate_up, self._down = Matrices.of(spec.gate_up, device, dtype), Matrices.of(spec.down, device, dtype)
        self._scales = spec.scales.to(device, torch.float32, copy=True)
        self._top_k, self._renormalize, self._counter = spec.top_k, spec.renormalize, spec.counter
        self._experts, self._deterministic = len(spec.down), deterministic

    def __call__(self, x: Tensor, scores: Tensor, layout: RowLayout, residual: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        choices, shares = self._route(scores, layout.slots)
        members, counts = choices.new_empty((self._experts, rows)), choices.new_empty(self._experts)
        _group_pairs[(self._experts,)](choices, members, counts, self._counter, rows, self._top_k, _BLOCK)

        x, along = normalize(x, self._norm, directions=self._gate_up.directions)
        inner = self._product(x, along, self._gate_up, members, counts)
        if self._gating:
            gate, up = inner.chunk(2, dim=1)
            inner = apply_gate(up, gate, self._gating, self._inner_scale)
        else:
            inner *= self._inner_scale
        inner, along = normalize(inner, None, directions=self._down.directions, choices=choices)
        results = self._product(inner, along, self._down, members, counts)

        out = torch.empty_like(x)
        _mix[rows, triton.cdiv(width, _BLOCK)](
            results, shares, layout.slots, contiguous(residual), out, self._top_k, width, _BLOCK
        )
        return out

    def _route(self, scores: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The expert and the share of each pair."""
        choices = scores.new_empty(len(scores) * self._top_k, dtype=torch.int32)
        shares = torch.empty_like(choices, dtype=torch.float32)
        _route[(len(scores),)](
            scores=scores.contiguous(),
            slots=slots,
            scales=self._scales,
            choices=choices,
            shares=shares,
            EXPERTS=self._experts,
            TOP_K=self._top_k,
            RENORMALIZE=self._renormalize,
            BLOCK_EXPERTS=triton.next_power_of_2(self._experts),
            num_warps=1,
        )
        return choices, shares

    def _product(self, x: Tensor, along: Tensor | None, matrices: Matrices, members: Tensor, counts: Tensor) -> Tensor:
        """[pairs, outputs]. `x` has an input for each row, or one for each pair."""
        rows, outputs = members.shape[1], matrices.weights.shape[1]
        pairs = rows * self._top_k
        tile = tile_for(pairs // self._experts, self._deterministic)
        most_tiles = min(pairs, pairs // tile.rows + self._experts)  # each expert may end with a partial tile
        out = x.new_empty((pairs, outputs))
        _multiply_by_expert[most_tiles, triton.cdiv(outputs, tile.outputs)](
            x=x,
            along=along,
            matrices=matrices,
            members=members,
            counts=counts,
            out=out,
            row_count=rows,
            EXPERTS=self._experts,
            PAIRS_PER_INPUT=pairs // len(x),
            INPUTS=x.shape[1],
            OUTPUTS=outputs,
            BLOCK_EXPERTS=triton.next_power_of_2(self._experts),
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        return out
