"""From logits to an accepted path without leaving the device: editing the logits, sampling, and acceptance."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gpu import draw as draw_kernels
from outrider.kernels.interface import DrawRule, Draws, Guesses, RowEdit
from outrider.kernels.transfer import upload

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
    settings = np.array([(rule.temperature, rule.top_k, rule.top_p, rule.min_p) for rule in rules]).reshape(-1, 4)
    keys = np.array([rule.noise_key for rule in rules], np.uint64).view(np.int32).reshape(-1, 2)
    device = scores.device
    slots = torch.arange(len(rules), dtype=torch.int32, device=device)
    return draw_kernels.draw(scores, upload(settings, device, np.float32), slots, upload(keys, device, np.int32), count)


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
