import random
from dataclasses import replace

import pytest
import torch

from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.operations import AttentionSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.models.rotary import rotary_table
from tests.support.trees import DraftTree

CPU = torch.device("cpu")
SHAPES = [(4, 4, 64), (9, 3, 16), (8, 1, 20)]  # heads, KV heads, head_dim


def make_spec(heads, kv_heads, head_dim, window=None, pages=40):
    window, sinks = window if isinstance(window, tuple) else (window, 0)
    rotary = rotary_table({"rope_type": "default", "rope_theta": 1e4}, head_dim, 256)
    norms = [Norm(torch.randn(head_dim), 1e-6) if heads == 9 else None for _ in range(2)]
    return AttentionSpec(heads, kv_heads, head_dim, pages, torch.float32, rotary, window, sinks, *norms)


def poisoned(kernels, spec):
    attention = kernels.attention(spec)
    attention.keys.fill_(torch.nan)
    attention.values.fill_(torch.nan)
    return attention


def random_tree(rng, nodes):
    return DraftTree((0,) * nodes, tuple(rng.randint(max(0, i - 4), i) for i in range(nodes)))


def random_qkv(spec, rows):
    return torch.randn(rows, spec.inputs)


def attend(attention, qkv, *spans):
    return attention(qkv.clone(), RowLayout.of(spans, CPU))


@pytest.mark.parametrize("window", [None, 1, 5, 23, (45, 4), (60, 18)])
@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_trees_match_the_reference_despite_nan_in_unused_slots(cpu, shape, window):
    rng = random.Random(0)
    spec = make_spec(*shape, window)
    ours, reference = poisoned(cpu, spec), poisoned(ReferenceKernels(CPU), spec)
    pages = rng.sample(range(40), 40)
    tables, lengths = [pages[i::4] for i in range(4)], [1, 15, 16, 130]
    prefill = [Span(table, 0, length) for table, length in zip(tables, lengths, strict=True)]
    verify = [
        Span(table, length, plain, random_tree(rng, nodes).masks)
        for table, length, plain, nodes in zip(tables, lengths, [0, 3, 0, 1], [70, 0, 33, 5], strict=True)
    ]
    for spans in (prefill, verify):
        qkv = random_qkv(spec, sum(span.plain + len(span.tree_masks) for span in spans))
        torch.testing.assert_close(attend(ours, qkv, *spans), attend(reference, qkv, *spans), atol=3e-3, rtol=0)


@pytest.mark.parametrize("window", [None, 3, 19, (30, 4)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("context", [0, 13, 37, 90])
def test_a_node_has_the_same_bits_as_the_end_of_its_own_chain(cpu, shape, window, context):
    spec = make_spec(*shape, window)
    attention, tree, pages = poisoned(cpu, spec), random_tree(random.Random(context), 40), range(10)
    qkv = random_qkv(spec, context + 41)
    together = attend(attention, qkv, Span(pages, 0, context, tree.masks))
    for node, mask in enumerate(tree.masks):
        for depth, ancestor in enumerate(j for j in range(41) if mask >> j & 1):
            alone = attend(attention, qkv[None, context + ancestor], Span(pages, context + depth, 1))
        assert torch.equal(alone[0], together[context + node])


def with_options(name):
    if name == "partial rotary":
        return replace(make_spec(4, 2, 24), rotary=make_spec(4, 2, 6).rotary, rotary_distance=3)
    if name == "wide heads":
        return replace(make_spec(2, 1, 512), rotary=make_spec(2, 1, 128).rotary, v_norm=Norm(torch.rand(512), 1e-6))
    return replace(make_spec(6, 2, 16, window=7), scale=0.6, sink_logits=torch.tensor([-200.0, -1, 0, 2, 5, 200]))


@pytest.mark.parametrize("options", ["partial rotary", "wide heads", "sink logits"])
def test_options_match_the_reference_also_in_a_layer_that_shares_the_cache(cpu, options):
    spec, tree = with_options(options), random_tree(random.Random(0), 8)
    sharing, span = replace(spec, kv_layer=0), Span([7, 3], 0, 20, tree.masks)
    qkv, queries = random_qkv(spec, span.rows), random_qkv(sharing, span.rows)

    def both_layers(kernels, rows, span):
        owner = poisoned(kernels, spec)
        first = attend(owner, qkv[rows], span)
        return torch.cat([first, attend(kernels.attention(sharing, owner), queries[rows], span)], dim=1)

    ours = both_layers(cpu, slice(None), span)
    torch.testing.assert_close(ours, both_layers(ReferenceKernels(CPU), slice(None), span), atol=3e-3, rtol=0)
    chain = [*range(20), *(20 + node for node in range(9) if tree.masks[-1] >> node & 1)]
    assert torch.equal(both_layers(cpu, chain, Span([0, 1], 0, len(chain))), ours[chain])


def test_a_mover_takes_layers_of_different_shapes_and_moves_a_shared_cache_once(cpu):
    specs = [replace(make_spec(*shape), rotary=None) for shape in SHAPES]
    layers, inputs = [poisoned(cpu, spec) for spec in specs], [random_qkv(spec, 4) for spec in specs]
    for layer, qkv in zip(layers, inputs, strict=True):
        attend(layer, qkv[:3], Span([0], 0, 3))
    sharing = cpu.attention(replace(specs[0], kv_layer=0), layers[0])
    cpu.mover([*layers, sharing])(torch.tensor([1, 2]), torch.tensor([0, 1]))
    for layer, qkv in zip(layers, inputs, strict=True):
        assert torch.equal(attend(layer, qkv[3:], Span([0], 2, 1)), attend(layer, qkv[1:], Span([1], 0, 3))[2:])


def test_wrong_specs_never_reach_c(cpu):
    spec = make_spec(4, 2, 16)
    for wrong, message in [
        (replace(spec, kv_heads=3), "cannot share"),
        (replace(spec, rotary_distance=9), "do not fit"),
        (replace(spec, scale=0.0), "must be positive"),
        (replace(spec, sink_logits=torch.zeros(2)), "shape"),
        (replace(spec, kv_layer=0, pages=41), "has no cache of the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.attention(wrong, cpu.attention(spec))


def test_a_pool_above_two_to_the_31_elements(cpu):
    """Untouched memory costs nothing, so the pool can be real."""
    big, small = make_spec(2, 2, 64, pages=2**20 + 8), make_spec(2, 2, 64)
    attention, qkv = cpu.attention(big), random_qkv(big, 20)
    assert attention.keys.numel() > 2**31
    far = attend(attention, qkv, Span([2**20 + 7, 2**20 + 3], 0, 20))
    assert torch.equal(far, attend(cpu.attention(small), qkv, Span([0, 1], 0, 20)))


def test_values_beyond_float16_are_clamped(kernels):
    spec = make_spec(4, 4, 64)
    assert attend(kernels.attention(spec), random_qkv(spec, 5) * 1e6, Span([0], 0, 5)).isfinite().all()


def test_pages_and_positions_out_of_range_never_reach_c(cpu):
    spec = make_spec(4, 4, 64)
    for span in [Span([40], 0, 1), Span([0], 16, 1), Span(range(20), 256, 1)]:
        with pytest.raises(ValueError, match=r"out of range|cannot hold"):
            attend(cpu.attention(spec), random_qkv(spec, 1), span)


def test_sinks_seem_to_sit_just_before_the_window_and_evicted_pages_are_not_read(kernels):
    """In one layer, that is the same as attending over only those tokens, numbered afresh."""
    windowed, qkv = make_spec(4, 4, 64, window=(20, 4)), random_qkv(make_spec(4, 4, 64), 100)
    attention = poisoned(kernels, windowed)
    attend(attention, qkv[:99], Span(range(7), 0, 99))
    actual = attend(attention, qkv[99:], Span([0, 39, 39, 39, 39, 5, 6], 99, 1))
    expected = attend(poisoned(kernels, make_spec(4, 4, 64)), torch.cat([qkv[:4], qkv[-16:]]), Span([0, 1], 0, 20))
    torch.testing.assert_close(actual[0], expected[-1], atol=3e-3, rtol=0)
