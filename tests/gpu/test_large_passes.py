"""Attention in passes of many rows. The limits that make a pass large are lowered, since the interpreter is slow."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from outrider.kernels.gpu import attention
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.reference import ReferenceKernels
from tests.support.gpu import DEVICE, AtPrecision, assert_near, needs_gpu
from tests.support.gpu_attention import attend, attention_spec, poisoned, random_qkv

REFERENCE = ReferenceKernels(torch.device("cpu"))
TREE = [1, 3, 5, 11, 21]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def launches(monkeypatch):
    """A list that fills with each launch's tile, the rows that it wrote, and the bytes that it could write to."""
    seen, launch = [], attention.TritonAttention._launch

    def spy(layer, chosen, rows, layout, row_starts, out, levels=None):
        before = out.clone()
        launch(layer, chosen, rows, layout, row_starts, out, levels)
        seen.append((chosen.tile, (out != before).flatten(1).any(1).nonzero().flatten().tolist(), out.nbytes))

    monkeypatch.setattr(attention.TritonAttention, "_launch", spy)
    return seen


@pytest.mark.parametrize(("tree", "words"), [(TREE, 1), ([], 0)])
def test_each_sequence_gets_the_tile_for_its_own_rows_and_padding_gets_zeros(tree, words, launches, monkeypatch):
    monkeypatch.setattr(attention, "_FEW_ROWS", 8)
    monkeypatch.setattr(attention, "_DECODE_ROWS", 5)
    spec = attention_spec(2, 1, 16)
    spans = [Span([3], 0, 5 - len(tree), tree), Span([1], 0, 6), Span([2], 0, 1)]
    qkv, layout = random_qkv(spec, 14), RowLayout.of(spans, DEVICE)
    padded = replace(
        layout,
        positions=functional.pad(layout.positions, (0, 2)),
        slots=functional.pad(layout.slots, (0, 2), value=-1),
        contexts=functional.pad(layout.contexts, (0, 2)),
        masks=torch.cat([layout.masks, layout.masks.new_zeros((2, words))]),
        row_starts=functional.pad(layout.row_starts, (0, 1), value=12),
        page_tables=functional.pad(layout.page_tables, (0, 0, 0, 1)),
    )
    actual = poisoned(AtPrecision(torch.float32), spec)(qkv.to(DEVICE), padded)
    assert_near(actual, functional.pad(attend(REFERENCE.attention(spec), qkv[:12], *spans), (0, 0, 0, 2)))
    written = {tile: rows for tile, rows, _ in launches}
    assert written == {attention._NARROW: [*range(5), 11], attention._WIDE: [*range(5, 11)]}


def test_slices_that_cut_a_tree_bound_the_scratch_and_change_no_bit(launches, monkeypatch, ordered_products):
    monkeypatch.setattr(attention, "_INVARIANT_PARTS", 2)
    spec = attention_spec(2, 1, 16, 12, 2)
    spans = [Span([3], 0, 2), Span([1, 4], 0, 11, TREE), Span([2], 0, 0, TREE[:3])]
    layer, qkv = poisoned(AtPrecision(torch.float32, deterministic=True), spec), random_qkv(spec, 21)
    whole = attend(layer, qkv, *spans)
    monkeypatch.setattr(attention, "_SCRATCH_BYTES", 4096)
    assert torch.equal(attend(layer, qkv, *spans), whole)
    assert [size for _, _, size in launches] == [21 * 256, 4096, 4096]


@needs_gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_256_trees_beside_a_prefill(deterministic):
    spec = attention_spec(32, 8, 128, pages=288)
    spans = [*(Span([32 + page], 0, 3, TREE) for page in range(256)), Span(range(32), 0, 500)]
    qkv = random_qkv(spec, 256 * 8 + 500, torch.bfloat16)
    actual = attend(poisoned(AtPrecision(torch.bfloat16, deterministic), spec), qkv, *spans)
    assert_near(actual, attend(REFERENCE.attention(spec), qkv.float(), *spans))
