"""From logits to an accepted path without leaving the device: editing the logits, sampling, and acceptance.

One program draws a whole row, so each sum has one order whatever the batch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.interface import DrawRule, Draws, Guesses, RowEdit
from outrider.kernels.transfer import upload

_INFINITY_BITS = tl.constexpr(0x7F800000)
_BLOCK = 4096


@triton.jit(do_not_specialize=["logits_stride", "table_stride"])
def _process(
    logits: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    penalties: tl.tensor,
    scores: tl.tensor,
    logits_stride: tl.tensor,
    table_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `table` has the addresses of its bias, counts and packed mask (0 for none), then its path."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    sources = tl.where(inside, tokens, -1) if columns is None else tl.load(columns + tokens, inside, -1)
    x = tl.load(logits + row * logits_stride + sources, sources >= 0, -math.inf).to(tl.float32)

    table += row * table_stride
    bias, counts, mask = tl.load(table), tl.load(table + 1), tl.load(table + 2)
    if bias != 0:
        x += tl.load(bias.to(tl.pointer_type(tl.float32)) + tokens, inside, 0)
    if counts != 0:
        in_prompt = tl.load(counts.to(tl.pointer_type(tl.float32)) + tokens, inside, 0)
        in_output = tl.load(counts.to(tl.pointer_type(tl.float32)) + VOCAB + tokens, inside, 0)
        for place in range(3, table_stride):
            in_output += (tokens == tl.load(table + place)).to(tl.float32)
        repetition = tl.load(penalties + 3 * row)
        x = tl.where(in_prompt + in_output > 0, tl.where(x < 0, x * repetition, x / repetition), x)
        x -= in_output * tl.load(penalties + 3 * row + 1) + tl.minimum(in_output, 1) * tl.load(penalties + 3 * row + 2)
    if mask != 0:
        packed = tl.load(mask.to(tl.pointer_type(tl.uint8)) + tokens // 8, inside, 0).to(tl.int32)
        x = tl.where(packed >> tokens % 8 & 1 == 1, x, -math.inf)
    tl.store(scores + row * VOCAB + tokens, x, inside)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _gumbel(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The same noise as noise.py."""
    word = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = tl.minimum(((word >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    rest = 1 - uniform  # log(rest) * uniform / (rest - 1) below is -log1p(-uniform), free of this rounding
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * uniform / tl.where(rest == 1, 1, rest - 1)))


@triton.jit
def _mass(
    row: tl.tensor, limit: tl.tensor, WEIGHED: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number, or the weight, of the scores that are within `limit` of the best."""
    scores, best, temperature = row
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        gaps = (best - tl.load(scores + tokens, tokens < VOCAB, -math.inf)) / temperature
        sums += tl.where(gaps.to(tl.int32, bitcast=True) <= limit, tl.exp(-gaps) if WEIGHED else 1.0, 0)
    return tl.sum(sums)


@triton.jit
def _least_limit(
    row: tl.tensor, high: tl.tensor, mass: tl.tensor, WEIGHED: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The least limit within which the scores have `mass`.

    A limit is the bits of a gap below the best score. Gaps are never negative, so their bits are ordered as they are,
    and bisection needs no sort.
    """
    low = 0
    while low < high:
        middle = low + (high - low) // 2
        is_enough = _mass(row, middle, WEIGHED, VOCAB, BLOCK) >= mass
        low, high = tl.where(is_enough, low, middle + 1), tl.where(is_enough, middle, high)
    return high


@triton.jit(do_not_specialize=["stride", "count"])
def _draw(
    scores: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    drawn: tl.tensor,
    confidences: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `filters` is the temperature, top-k, top-p, and the gap that min-p allows."""
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores += index * stride
    filters += index * 4
    temperature, key = tl.load(filters), tl.load(keys + index)

    bests = tl.full([BLOCK], -math.inf, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(scores + start + lanes, start + lanes < VOCAB, -math.inf)
        bests = tl.maximum(bests, tl.where(x == x, x, math.inf))
    best = tl.max(bests)
    if tl.abs(best) == math.inf:
        for rank in range(count):
            tl.store(drawn + index * count + rank, 0)
            tl.store(confidences + index * count + rank, math.nan)
        return

    limit = tl.full([], _INFINITY_BITS, tl.int32)
    if temperature > 0:
        row, top_k, top_p = (scores, best, temperature), tl.load(filters + 1), tl.load(filters + 2)
        if top_k > 0:
            limit = _least_limit(row, limit, top_k, False, VOCAB, BLOCK)
        if top_p < 1:
            limit = _least_limit(row, limit, top_p * _mass(row, limit, True, VOCAB, BLOCK), True, VOCAB, BLOCK)
        limit = tl.minimum(limit, tl.load(filters + 3).to(tl.int32, bitcast=True))

    # Noise is cheaper to compute again than to store. Each rank takes the best that comes after the one before.
    above, after, total = tl.full([], math.inf, tl.float32), -1, 0.0
    for rank in range(count):
        tops, winners, sums = tl.full([BLOCK], -math.inf, tl.float32), lanes * 0, tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            tokens = start + lanes
            x = tl.load(scores + tokens, tokens < VOCAB, -math.inf) - best
            if temperature > 0:
                gaps = tl.abs(x) / temperature
                x = tl.where(gaps.to(tl.int32, bitcast=True) <= limit, _gumbel(tokens, key) - gaps, -math.inf)
            sums += tl.exp(x)  # which cannot overflow: the noise is below 23
            is_better = (x > tops) & ((x < above) | ((x == above) & (tokens > after)))
            tops, winners = tl.where(is_better, x, tops), tl.where(is_better, tokens, winners)
        above, total = tl.max(tops), tl.sum(sums)
        after = tl.min(tl.where(tops == above, winners, VOCAB))
        tl.store(drawn + index * count + rank, after)
        tl.store(confidences + index * count + rank, tl.exp(above) / total)


@triton.jit(do_not_specialize=["width", "length"])
def _accept(
    draws: tl.tensor, trees: tl.tensor, paths: tl.tensor, width: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A tree is its root's index in `draws`, then `width` tokens and `width` parents."""
    tree, lanes = trees + tl.program_id(0) * (1 + 2 * width), tl.arange(0, BLOCK)
    tokens, parents = tl.load(tree + 1 + lanes, lanes < width, -1), tl.load(tree + 1 + width + lanes, lanes < width, -1)
    node = 0
    for depth in range(length):
        tl.store(paths + tl.program_id(0) * length + depth, node)
        is_next = (parents == node) & (tokens == tl.load(draws + tl.load(tree) + node))
        child = tl.min(tl.where(is_next, lanes, BLOCK))
        node = tl.where(child < BLOCK, child + 1, node)


def process(logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None) -> Tensor:
    scores = logits.new_empty((len(edits), vocab), dtype=torch.float32)
    if not edits:
        return scores
    guided = [row for row, edit in enumerate(edits) if edit.allowed is not None]
    packed = [np.packbits(edit.allowed, bitorder="little") for edit in edits if edit.allowed is not None]
    masks = upload(packed, logits.device, np.uint8)
    table = np.full((len(edits), 3 + max(len(edit.path) for edit in edits)), -1)
    for entries, edit in zip(table, edits, strict=True):
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (edit.bias, edit.counts)]
        entries[: 3 + len(edit.path)] = [*addresses, 0, *edit.path]
    table[guided, 2] = masks.data_ptr() + np.arange(len(guided)) * triton.cdiv(vocab, 8)
    penalties = upload([(edit.repetition, edit.frequency, edit.presence) for edit in edits], logits.device, np.float32)
    block = min(_BLOCK // 4, triton.next_power_of_2(vocab))
    _process[len(edits), triton.cdiv(vocab, block)](
        logits, columns, upload(table, logits.device), penalties, scores, logits.stride(0), table.shape[1], vocab, block
    )
    return scores


def draw(scores: Tensor, rules: Sequence[DrawRule], count: int) -> Draws:
    (rows, vocab), device = scores.shape, scores.device
    draws = Draws(scores.new_empty((rows, count), dtype=torch.int32), scores.new_empty((rows, count)))
    if rows:
        filters = [(r.temperature, r.top_k, r.top_p, abs(math.log(r.min_p)) if r.min_p else math.inf) for r in rules]
        keys = np.array([rule.noise_key for rule in rules], np.uint64).view(np.int64)
        block = min(_BLOCK, triton.next_power_of_2(vocab))
        _draw[(rows,)](
            scores=scores,
            filters=upload(filters, device, np.float32),
            keys=upload(keys, device),
            drawn=draws.tokens,
            confidences=draws.confidences,
            stride=scores.stride(0),
            count=count,
            VOCAB=vocab,
            BLOCK=block,
            num_warps=16,
        )
    return draws


def accept(draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
    paths = draws.new_empty((len(trees), depth + 1), dtype=torch.int64)
    if trees:
        width = max(len(tree.tokens) for tree in trees)
        table = np.full((len(trees), 1 + 2 * width), -1)
        for entries, (root, tokens, parents) in zip(table, trees, strict=True):
            entries[: 1 + len(tokens)], entries[1 + width :][: len(parents)] = [root, *tokens], parents
        block = max(256, triton.next_power_of_2(width))
        _accept[(len(trees),)](
            draws, upload(table, draws.device, np.int32), paths, width, depth + 1, block, num_warps=1
        )
    return paths
