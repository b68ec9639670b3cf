"""The Triton gated delta rule against the reference, and against itself one token at a time."""

import random

import pytest
import torch

from outrider.kernels import trials
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.layout import Span, StateLayout, StateUse
from outrider.kernels.operations import DeltaNetSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.pages import CacheGroup
from tests.support.gpu import DEVICE, DTYPES, HAS_GPU, AtPrecision, assert_near, needs_gpu, slow_without_gpu

CPU = torch.device("cpu")
SLOTS = 4
SMALL = (16, 32, 128, 128) if HAS_GPU else (1, 1, 4, 6)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about lanes that are masked


def delta_net_spec(key_heads, value_heads, key_dim, value_dim, taps=4, max_nodes=6, dtype=torch.float32):
    convolution = torch.randn(2 * key_heads * key_dim + value_heads * value_dim, taps).to(dtype)
    rates, bias, norm = torch.rand(value_heads) / 2, torch.randn(value_heads), Norm(torch.randn(value_dim), 1e-6)
    return DeltaNetSpec(key_heads, value_heads, key_dim, value_dim, convolution, rates, bias, norm, SLOTS, max_nodes)


class Layer:
    """Its pools begin full of NaN."""

    def __init__(self, kernels, spec):
        self.built, self.device = kernels.delta_net(spec), kernels.device
        self.group = CacheGroup("recurrent", spec.slots, max_nodes=spec.max_nodes)
        for pool in self.built.pools:
            pool.fill_(torch.nan)

    def __call__(self, x, *spans):
        return self.built(x.to(self.device), StateLayout.of(spans, self.device, self.group))


def path_of(mask):
    return [node for node in range(mask.bit_length()) if mask >> node & 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_two_sequences_with_trees_and_a_checkpoint_match_the_reference(dtype):
    spec = delta_net_spec(2, 4, 3, 5, dtype=dtype)
    ours, reference = Layer(AtPrecision(dtype), spec), Layer(ReferenceKernels(CPU), spec)
    passes = [
        [Span((), 0, 1, [1, 3, 5], state=StateUse(2))],
        [Span((), 0, 0, [1], state=StateUse(1)), Span((), 3, 1, state=StateUse(2, [0, 2], 3, checkpoint_at=2))],
        [Span((), 2, 1, state=StateUse(3))],
    ]
    for spans in passes:
        x = torch.randn(sum(span.rows for span in spans), spec.inputs).to(dtype)
        assert_near(ours(x, *spans), reference(x.float(), *spans))
    assert all(pool[0].isnan().all() for pool in ours.built.pools)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nodes_accepted_nodes_and_checkpoints_have_the_bits_of_one_token_at_a_time(dtype):
    """The tree is grown in two passes. The next one overwrites the nodes that it accepts."""
    spec = delta_net_spec(*SMALL, dtype=dtype)
    layer, (tokens, others) = Layer(AtPrecision(dtype), spec), torch.randn(2, 5, spec.inputs).to(dtype)
    alone = torch.cat([layer(tokens[None, i], Span((), i, 1, state=StateUse(0))) for i in range(5)])

    first = layer(torch.stack([*tokens[:2], others[0], tokens[2]]), Span((), 0, 1, [1, 3, 5], state=StateUse(1)))
    grown = layer(torch.stack([others[1], tokens[3]]), Span((), 4, 0, [3 | 8, 5 | 16], stored=3, state=StateUse(1)))
    after = layer(torch.stack([tokens[4], others[2]]), Span((), 4, 0, [1, 3], state=StateUse(1, [0, 2, 4], 2, 3)))
    assert torch.equal(torch.stack([*first[[0, 1, 3]], grown[1], after[0]]), alone)
    assert torch.equal(layer(tokens[3:], Span((), 3, 2, state=StateUse(2))), alone[3:])


@slow_without_gpu
@pytest.mark.parametrize(("shape", "taps", "max_nodes"), [((1, 2, 5, 18), 4, 36), ((3, 3, 4, 2), 2, 1), (SMALL, 1, 4)])
def test_random_rounds_match_the_reference(shape, taps, max_nodes):
    rng, spec = random.Random(0), delta_net_spec(*shape, taps, max_nodes)
    ours, reference = Layer(TritonKernels(DEVICE), spec), Layer(ReferenceKernels(CPU), spec)
    lengths, trees = [0, 0, 0], [[], [], []]
    for round in range(6):
        spans = []
        for slot in rng.sample(range(3), 2):
            accepted = path_of(rng.choice(trees[slot])) if trees[slot] else []
            if round == 1:
                accepted = path_of(max(trees[slot], default=0))
            start, plain = lengths[slot] + len(accepted), rng.choice([0, 0, 1, 5])
            trees[slot] = [1] if not plain or rng.random() < 0.5 or round == 0 else []
            nodes = max_nodes if round == 0 else rng.randint(1, min(max_nodes, 5))
            while 0 < len(trees[slot]) < nodes:
                trees[slot].append(rng.choice(trees[slot]) | 1 << len(trees[slot]))
            spans.append(Span((), start, plain, trees[slot], state=StateUse(slot, accepted)))
            lengths[slot] = start + plain
        x = torch.randn(sum(span.rows for span in spans), spec.inputs)
        assert_near(ours(x, *spans), reference(x, *spans))


def test_in_sixteen_bits_a_slot_takes_no_more_memory_than_the_references():
    spec = delta_net_spec(2, 2, 8, 8, max_nodes=100)
    ours, reference = AtPrecision(torch.bfloat16).delta_net(spec), ReferenceKernels(CPU).delta_net(spec)
    assert sum(pool.nbytes for pool in ours.pools) <= sum(pool.nbytes for pool in reference.pools)


def test_rows_that_it_would_have_to_round_are_refused():
    spec = delta_net_spec(*SMALL)
    with pytest.raises(ValueError, match=r"stores its inputs as torch\.float16"):
        Layer(AtPrecision(torch.float16), spec)(torch.randn(1, spec.inputs), Span((), 0, 1))


@needs_gpu
@pytest.mark.parametrize("value_heads", [16, 32, 48])
def test_the_delta_rule_at_real_sizes(value_heads):
    spec = delta_net_spec(16, value_heads, 128, 128, max_nodes=65, dtype=torch.bfloat16)
    trials.try_delta_net(TritonKernels(DEVICE), spec, context=100)
