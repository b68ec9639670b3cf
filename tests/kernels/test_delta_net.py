import random

import pytest
import torch

from outrider.kernels.layout import Span, StateLayout, StateUse
from outrider.kernels.operations import DeltaNetSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.pages import CacheGroup
from tests.support.trees import DraftTree

CPU = torch.device("cpu")
SLOTS, MAX_NODES = 6, 40
SHAPES = [(2, 6, 5, 19, 4), (1, 1, 128, 128, 4), (3, 3, 24, 8, 1)]  # key and value heads, their sizes, taps


def make_spec(key_heads, value_heads, key_dim, value_dim, taps):
    convolution = torch.randn(2 * key_heads * key_dim + value_heads * value_dim, taps)
    rates, bias, norm = torch.rand(value_heads) / 4, torch.randn(value_heads), Norm(torch.randn(value_dim), 1e-6)
    return DeltaNetSpec(key_heads, value_heads, key_dim, value_dim, convolution, rates, bias, norm, SLOTS, MAX_NODES)


def poisoned(kernels, spec):
    layer = kernels.delta_net(spec)
    for pool in layer.pools:
        pool.fill_(torch.nan)
    return layer


def run(layer, x, *spans, group=CacheGroup("recurrent", SLOTS, max_nodes=MAX_NODES)):  # noqa: B008
    return layer(x, StateLayout.of(spans, CPU, group))


def random_masks(seed, nodes):
    rng = random.Random(seed)
    return DraftTree((0,) * (nodes - 1), tuple(rng.randint(max(0, i - 4), i) for i in range(nodes - 1))).masks


def path_of(mask):
    return [node for node in range(mask.bit_length()) if mask >> node & 1]


def one_at_a_time(layer, x):
    return torch.cat([run(layer, row[None], Span([], at, 1, state=StateUse(5))) for at, row in enumerate(x)])


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_trees_and_checkpoints_match_the_reference_despite_nan_in_unused_slots(cpu, shape):
    spec, masks = make_spec(*shape), random_masks(0, 9)
    ours, reference = poisoned(cpu, spec), poisoned(ReferenceKernels(CPU), spec)
    path = path_of(masks[-1])
    passes = [
        [Span([], 0, 7, masks[:4], state=StateUse(2, (), 3, 2)), Span([], 0, 0, masks, state=StateUse(0))],
        [
            Span([], 11, 0, masks[4:], stored=4, state=StateUse(2)),
            Span([], 2, 1, state=StateUse(3)),
            Span([], len(path), 2, masks[:3], state=StateUse(0, path, 1, 1)),
        ],
        [Span([], 7 + len(path), 0, [1], state=StateUse(2, path)), Span([], 1, 3, state=StateUse(1))],
    ]
    for spans in passes:
        x = torch.randn(sum(span.rows for span in spans), spec.inputs)
        torch.testing.assert_close(run(ours, x, *spans), run(reference, x, *spans), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("context", [0, 2, 9])
def test_a_node_has_the_same_bits_as_the_end_of_its_own_chain(cpu, shape, context):
    spec, masks = make_spec(*shape), random_masks(context, MAX_NODES)
    layer, x = poisoned(cpu, spec), torch.randn(context + MAX_NODES, spec.inputs)
    together = run(layer, x, Span([], 0, context, masks))
    for mask in masks:
        rows = [*range(context), *(context + node for node in path_of(mask))]
        assert torch.equal(run(layer, x[rows], Span([], 0, len(rows), state=StateUse(1))), together[rows])


@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_accepted_nodes_and_checkpoints_give_the_bits_of_one_token_at_a_time(cpu, shape):
    spec = make_spec(*shape)
    layer, x = poisoned(cpu, spec), torch.randn(16, spec.inputs)
    expected, other = one_at_a_time(layer, x), torch.randn(4, spec.inputs)

    out = run(
        layer, torch.cat([other, x[:5]]), Span([], 0, 4, state=StateUse(4)), Span([], 0, 5, state=StateUse(0, (), 1, 3))
    )
    assert torch.equal(out[4:], expected[:5])
    # A tree in two passes, in which nodes 0, 2 and 4 are the true tokens.
    out = run(layer, torch.stack([x[5], other[0], x[6]]), Span([], 5, 0, [0b1, 0b11, 0b101]))
    assert torch.equal(out[[0, 2]], expected[5:7])
    out = run(layer, torch.stack([other[1], x[7]]), Span([], 8, 0, [0b1011, 0b10101], stored=3))
    assert torch.equal(out[1], expected[7])
    assert torch.equal(run(layer, x[8:], Span([], 8, 8, state=StateUse(0, [0, 2, 4], 2, 7))), expected[8:])

    for slot, start in [(1, 3), (2, 7)]:
        assert torch.equal(run(layer, x[start:], Span([], start, 16 - start, state=StateUse(slot))), expected[start:])


def test_a_memory_that_decays_never_becomes_subnormal(cpu):
    """Such numbers would make the recurrence many times slower."""
    spec = make_spec(1, 1, 16, 16, 1)
    layer, x = poisoned(cpu, spec), torch.zeros(1, spec.inputs)
    x[0, -1] = 4 / spec.decay_rates[0]
    run(layer, torch.randn(1, spec.inputs), Span([], 0, 1))
    memory = layer.pools[0][0]
    assert memory.any()
    for start in range(1, 40):
        run(layer, x, Span([], start, 1))
        if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # other processors handle them at full speed
            assert not (memory[memory != 0].abs() < torch.finfo().tiny).any()
    assert not memory.any()
    assert torch.tensor(1e-30) * 1e-10 > 0, "the calling thread's mode is restored"


def test_states_and_nodes_out_of_range_never_reach_c(cpu):
    spec = make_spec(*SHAPES[0])
    layer, larger = cpu.delta_net(spec), CacheGroup("recurrent", 2 * SLOTS, max_nodes=2 * MAX_NODES)
    for span in [
        Span([], 0, 1, state=StateUse(SLOTS)),
        Span([], 0, 1, state=StateUse(0, (), SLOTS, 1)),
        Span([], 1, 1, state=StateUse(0, [MAX_NODES])),
        Span([], 1, 1, state=StateUse(0, [-1])),
        Span([], MAX_NODES, 0, [1 << MAX_NODES], stored=MAX_NODES),
        Span([], 0, 0, [0b101]),
        Span([], 0, 0, [0]),
    ]:
        with pytest.raises(ValueError, match=r"out of range|highest bit"):
            run(layer, torch.randn(1, spec.inputs), span, group=larger)
