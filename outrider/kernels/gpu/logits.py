"""Around the draw, without leaving the device: editing the logits before it, and finding the accepted path after it."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels import transfer
from outrider.kernels.interface import Masks
from outrider.kernels.sampling import ENTRY_WIDTH, SampledRows, SamplingTable

_ENTRY = tl.constexpr(ENTRY_WIDTH)
_PENALTIES, _BIAS, _COUNTS = tl.constexpr(4), tl.constexpr(8), tl.constexpr(10)  # places in an entry of the table
_BLOCK = 1024
_NODES_AT_ONCE = 64


@triton.jit
def _address_at(place: tl.tensor) -> tl.tensor:
    return tl.load(place.to(tl.pointer_type(tl.int64)))


@triton.jit(do_not_specialize=["logits_stride", "path_length"])
def _process(
    logits: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    paths: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    logits_stride: tl.tensor,
    path_length: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`masks` begins with the place of each row's mask in it, or 0 for none. A mask has a bit for each token."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    sources = tl.where(inside, tokens, -1) if columns is None else tl.load(columns + tokens, inside, -1)
    x = tl.load(logits + row * logits_stride + sources, sources >= 0, -math.inf).to(tl.float32)

    entry = table + tl.load(slots + row) * _ENTRY
    bias, counts = _address_at(entry + _BIAS), _address_at(entry + _COUNTS)
    if bias != 0:
        x += tl.load(bias.to(tl.pointer_type(tl.float32)) + tokens, inside, 0)
    if counts != 0:
        in_prompt = tl.load(counts.to(tl.pointer_type(tl.float32)) + tokens, inside, 0)
        in_output = tl.load(counts.to(tl.pointer_type(tl.float32)) + VOCAB + tokens, inside, 0)
        for place in range(path_length):
            in_output += (tokens == tl.load(paths + row * path_length + place)).to(tl.float32)
        repetition = tl.load(entry + _PENALTIES)
        x = tl.where(in_prompt + in_output > 0, tl.where(x < 0, x * repetition, x / repetition), x)
        x -= in_output * tl.load(entry + _PENALTIES + 1) + tl.minimum(in_output, 1) * tl.load(entry + _PENALTIES + 2)
    if masks is not None:
        start = tl.load(masks + row)
        words = tl.load(masks + start + tokens // 32, inside & (start > 0), -1)
        x = tl.where(words >> tokens % 32 & 1 == 1, x, -math.inf)
    tl.store(scores + row * VOCAB + tokens, x, inside)


@triton.jit
def _count(table: tl.tensor, slots: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> None:
    """The counts are whole numbers, so the order of the additions changes nothing."""
    counts = _address_at(table + tl.load(slots + tl.program_id(0)) * _ENTRY + _COUNTS)
    tl.atomic_add(counts.to(tl.pointer_type(tl.float32)) + VOCAB + tl.load(tokens + tl.program_id(0)), 1.0)


@triton.jit(do_not_specialize=["length"])
def _accept(
    draws: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    bounds: tl.tensor,
    paths: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tree = tl.program_id(0)
    root, end = tl.load(bounds + tree), tl.load(bounds + tree + 1)
    row = root
    for depth in range(length):
        tl.store(paths + tree * length + depth, row)
        drawn, child = tl.load(draws + row), end
        for start in range(row + 1, end, BLOCK):
            rows = start + tl.arange(0, BLOCK)
            is_child = tl.load(parents + rows, rows < end, -1) == row - root
            is_next = is_child & (tl.load(tokens + rows, rows < end, -1) == drawn)
            child = tl.minimum(child, tl.min(tl.where(is_next, rows, end)))
        row = tl.where(child < end, child, row)


def process(logits: Tensor, rows: SampledRows, vocab: int, columns: Tensor | None, masks: Masks | None) -> Tensor:
    count, block = logits.shape[0], min(_BLOCK, triton.next_power_of_2(vocab))
    scores = logits.new_empty((count, vocab), dtype=torch.float32)
    if count:
        _process[count, triton.cdiv(vocab, block)](
            logits=logits,
            columns=columns,
            table=rows.table.entries,
            slots=rows.slots,
            paths=rows.paths,
            masks=transfer.upload(_packed(masks, count, vocab), logits.device, np.int32) if masks else None,
            scores=scores,
            logits_stride=logits.stride(0),
            path_length=rows.paths.shape[1],
            VOCAB=vocab,
            BLOCK=block,
        )
    return scores


def count(table: SamplingTable, slots: Tensor, tokens: Tensor) -> None:
    _count[(len(slots),)](table.entries, slots, tokens, table.vocab, num_warps=1)


def accept(draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
    trees = bounds.shape[0] - 1
    paths = draws.new_empty((trees, length))
    if trees:
        _accept[(trees,)](draws, tokens, parents, bounds, paths, length, _NODES_AT_ONCE, num_warps=1)
    return paths


def _packed(masks: Masks, rows: int, vocab: int) -> transfer.Ints:
    words = triton.cdiv(vocab, 32)
    packed = np.zeros(rows + len(masks) * words, np.int32)
    packed[list(masks)] = rows + np.arange(len(masks)) * words
    for bits, allowed in zip(packed[rows:].reshape(-1, words).view(np.uint8), masks.values(), strict=True):
        bits[: triton.cdiv(vocab, 8)] = np.packbits(allowed, bitorder="little")
    return packed
