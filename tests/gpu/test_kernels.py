"""Each Triton kernel against the reference, which runs on the CPU in float32."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider.kernels import trials
from outrider.kernels.gpu import TritonKernels, attention
from outrider.kernels.layout import Span
from outrider.kernels.operations import GELU_TANH, SILU, AddNormSpec, AttentionSpec, GateSpec, Gating, LinearSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.sampling import SampledRows, Sampling, SamplingTable
from outrider.kernels.transfer import upload_packed
from outrider.kernels.weights import Weight
from outrider.models.rotary import rotary_table
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import Tree
from tests.support.gpu import DEVICE, DTYPES, HAS_GPU, AtPrecision, assert_near, needs_gpu, slow_without_gpu
from tests.support.gpu_attention import attend, attention_spec, on_device, poisoned, random_masks, random_qkv
from tests.support.sampling import DrawRule, draw
from tests.support.tiny import weight_format

CPU = torch.device("cpu")
REFERENCE, TRITON = ReferenceKernels(CPU), TritonKernels(DEVICE)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about lanes that are masked


def linear_spec(outputs, inputs, dtype, int8, fused):
    weight = (torch.randn(2 * outputs if fused else outputs, inputs) / inputs**0.5).to(dtype)
    bias, norm = torch.randn(len(weight)).to(dtype), Norm(torch.randn(inputs), 1e-5)
    return LinearSpec(
        Weight(weight, weight_format(int8)),
        bias,
        norm if fused else None,
        SILU if fused else None,
        exact_for=torch.randn(inputs),
    )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("int8", "deterministic"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(dtype, int8, deterministic, fused):
    for outputs, inputs, rows in [(1, 1, 1), (37, 101, 0), (37, 101, 17), (130, 64, 66), (5, 4100, 2)]:
        spec = linear_spec(outputs, inputs, dtype, int8, fused)
        x, residual = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
        actual = AtPrecision(dtype, deterministic).linear(spec)(x.to(DEVICE), residual.to(DEVICE))
        assert_near(actual, REFERENCE.linear(spec)(x.float(), residual.float()))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_deterministic_row_has_the_same_bits_in_any_batch(dtype, int8, ordered_products):
    inputs = 4100 if HAS_GPU else 200
    linear = AtPrecision(dtype, deterministic=True).linear(linear_spec(40, inputs, dtype, int8, True))
    x = torch.randn(70, inputs).to(DEVICE, dtype)
    together = linear(x)
    for start, end in [(0, 1), (33, 34), (69, 70), (3, 20)]:
        assert torch.equal(linear(x[start:end].clone()), together[start:end])


@pytest.mark.parametrize("gating", [None, GELU_TANH, Gating(1.702, limit=1, offset=1)], ids=["none", "gelu", "clamped"])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_scales_after_its_gating_and_before_its_residual(dtype, deterministic, gating):
    biased = replace(linear_spec(10, 24, dtype, int8=False, fused=bool(gating)), gating=gating, scale=0.22)
    x, residual = torch.randn(3, 24).to(dtype), torch.randn(3, 10).to(dtype)
    for spec in (biased, replace(biased, bias=None)):
        ours, reference = AtPrecision(dtype, deterministic).linear(spec), REFERENCE.linear(spec)
        assert_near(ours(x.to(DEVICE)), reference(x.float()))
        assert_near(ours(x.to(DEVICE), residual.to(DEVICE)), reference(x.float(), residual.float()))


@pytest.mark.parametrize("width", [1, 37, 4100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_and_gates_match_the_reference_and_are_row_invariant(dtype, width):
    x, gate, residual = (2 * torch.randn(3, 3, width)).to(dtype)
    cases = [
        ("add_norm", AddNormSpec(Norm(torch.randn(width), 1e-6), 0.7), [x]),
        ("gate", GateSpec(width, width), [x, gate]),
        ("gate", GateSpec(width, 1), [x, gate[:, :1]]),
        ("gate", GateSpec(width, width, GELU_TANH), [x, gate]),
    ]
    for name, spec, given in cases:
        ours, reference = getattr(TRITON, name)(spec), getattr(REFERENCE, name)(spec)
        for inputs in (given, [*given, residual]):
            together = ours(*(tensor.to(DEVICE) for tensor in inputs))
            assert_near(together, reference(*(tensor.float() for tensor in inputs)))
        assert torch.equal(ours(*(tensor[2:].to(DEVICE) for tensor in inputs)), together[2:])


ATTENTIONS = [(1, 1, 64), (6, 2, 20, 23), (2, 1, 16, 40, 4), (4, 1, 128, 60, 18)]
if HAS_GPU:
    ATTENTIONS += [(32, 8, 128), (64, 8, 128, 100, 4), (28, 4, 128), (8, 1, 256), (8, 1, 512), (40, 1, 32)]


@pytest.mark.parametrize("shape", ATTENTIONS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_on_ragged_trees_with_nan_in_unused_slots(shape, dtype, monkeypatch):
    """Contexts end around pages and blocks. Drafts are empty, chains, and trees of one and two mask words."""
    monkeypatch.setattr(attention, "_FEW_ROWS", 80)
    monkeypatch.setattr(attention, "_DECODE_ROWS", 15)  # so that the two longer prefills get wide tiles
    rng, spec = random.Random(0), attention_spec(*shape)
    ours, reference = poisoned(AtPrecision(dtype), spec), REFERENCE.attention(spec)
    pages = rng.sample(range(64), 64)
    tables, lengths = [pages[i::4] for i in range(4)], [1, 15, 16, 62]
    prefill = [Span(table, 0, length) for table, length in zip(tables, lengths, strict=True)]
    trees = [random_masks(rng, 5), [1], [1, 3, 7], random_masks(rng, 35)]
    verify = [Span(*fields) for fields in zip(tables, lengths, [0, 0, 3, 0], trees, strict=True)]
    grown = [Span(tables[3], 62 + 36, 0, [trees[3][9] | 1 << 36, trees[3][35] | 1 << 37], stored=36)]
    for spans in (prefill, verify, grown):
        qkv = random_qkv(spec, sum(span.rows for span in spans), dtype)
        assert_near(attend(ours, qkv, *spans), attend(reference, qkv.float(), *spans))


def attention_with_options(name):
    def norms(size):
        return {name: Norm(1 + torch.randn(size) / 4, 1e-6) for name in ("q_norm", "k_norm", "v_norm")}

    def rotary(pairs):
        return rotary_table({"rope_type": "default", "rope_theta": 100}, 2 * pairs, 64)

    head_dim, options = {
        "qwen3.5": (24, {"rotary": rotary(3), "rotary_distance": 3, "k_norm": norms(24)["k_norm"]}),
        "gemma4": (512, {"rotary": rotary(64), "scale": 0.1, **norms(512)}),
        "gpt-oss": (16, {"rotary": rotary(8), "window": 5, "sink_logits": torch.tensor([3.0, -1.0, 0.0, 1.0])}),
    }[name]
    heads, kv_heads = (4, 2) if name == "gpt-oss" else (2, 1)
    return AttentionSpec(heads, kv_heads, head_dim, 2, torch.float32, **options)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_with_the_options_of_a_family(dtype, name):
    spec = attention_with_options(name)
    ours, reference = poisoned(AtPrecision(dtype), spec), REFERENCE.attention(spec)
    ours._enough_programs = 8  # several parts, of which only one may count the sink logits
    qkv, span = random_qkv(spec, 7, dtype), Span([1], 0, 4, [1, 3, 5])
    assert_near(attend(ours, qkv, span), attend(reference, qkv.float(), span))


def test_attention_reads_a_shared_cache_and_stores_nothing_in_it():
    spec = attention_with_options("qwen3.5")
    sharing, span = replace(spec, kv_layer=0), Span([1], 0, 2, [1, 3, 5])
    qkv, queries = random_qkv(spec, 5), random_qkv(sharing, 5)
    owner, reference = poisoned(TRITON, spec), REFERENCE.attention(spec)
    for layer in (owner, reference):
        attend(layer, qkv, span)
    stored = torch.stack([owner.keys, owner.values])
    actual = attend(TRITON.attention(on_device(sharing), owner), queries, span)
    assert_near(actual, attend(REFERENCE.attention(sharing, reference), queries, span))
    torch.testing.assert_close(torch.stack([owner.keys, owner.values]), stored, rtol=0, atol=0, equal_nan=True)


@slow_without_gpu
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss"])
def test_attention_with_the_options_of_a_family_is_row_invariant(name, ordered_products):
    spec = attention_with_options(name)
    layer, qkv = poisoned(AtPrecision(torch.float32, deterministic=True), spec), random_qkv(spec, 7)
    together = attend(layer, qkv, Span([1], 0, 4, [1, 3, 5]))
    assert torch.equal(attend(layer, qkv[6:], Span([1], 5, 1)), together[6:])


def test_a_long_context_is_split_and_evicted_pages_are_not_read():
    spec = attention_spec(4, 1, 16, window=200, sinks=4)
    ours, reference = poisoned(AtPrecision(torch.float32), spec), REFERENCE.attention(spec)
    attend(reference, random_qkv(spec, 400), Span(range(26), 0, 400))
    ours._enough_programs = 3
    ours.keys[:400], ours.values[:400] = reference.keys[:400], reference.values[:400]
    span, qkv = Span([0, *[63] * 11, *range(12, 26)], 400, 0, [1, 3, 5]), random_qkv(spec, 3)
    assert_near(attend(ours, qkv, span), attend(reference, qkv, span))


@pytest.mark.parametrize(
    ("context", "window", "sinks"), [(0, 30, 4), (61, None, 0), pytest.param(700, None, 0, marks=needs_gpu)]
)
@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_a_deterministic_node_has_the_same_bits_as_the_end_of_its_own_chain(
    dtype, context, window, sinks, ordered_products
):
    spec = replace(attention_spec(4, 1, 128 if HAS_GPU else 16, window, sinks), rotary=None)
    layer, masks = poisoned(AtPrecision(dtype, deterministic=True), spec), random_masks(random.Random(1), 12)
    qkv = random_qkv(spec, context + 13, dtype)
    together = attend(layer, qkv, Span(range(64), 0, context, masks))
    for node in (5, 9, 12):
        for depth, ancestor in enumerate(j for j in range(13) if masks[node] >> j & 1):
            alone = attend(layer, qkv[None, context + ancestor], Span(range(64), context + depth, 1))
        assert torch.equal(alone[0], together[context + node])


def test_a_pool_above_two_to_the_31_elements():
    """On a CPU, untouched memory costs nothing."""
    if HAS_GPU and torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    big = replace(attention_spec(2, 2, 64), pages=2**20 + 8)
    layer, qkv = TRITON.attention(big), random_qkv(big, 20)
    assert layer.keys.numel() > 2**31
    far = attend(layer, qkv, Span([2**20 + 7, 2**20 + 3], 0, 20))
    assert_near(far, attend(REFERENCE.attention(replace(big, pages=2)), qkv, Span([0, 1], 0, 20)))
    TRITON.mover([layer])(*(torch.tensor([slot], device=DEVICE) for slot in ((2**20 + 7) * 16, 2**24 + 1)))
    assert torch.equal(layer.keys[2**24 + 1], layer.keys[(2**20 + 7) * 16])


def test_a_move_over_layers_of_different_shapes_reads_every_source_before_it_writes():
    trials.try_mover(TRITON, [(1, 16), (2, 20), (1, 16)])


@pytest.mark.parametrize("vocab", [1, 13, 1031])
@pytest.mark.parametrize("reduced", [False, True])
def test_the_logits_pipeline(vocab, reduced):
    rng = np.random.default_rng(vocab)

    def some(value):
        return value if rng.random() < 0.6 else None

    edits = [(some(torch.randn(vocab)), some(torch.randint(0, 3, (2, vocab)).float())) for _ in range(12)]
    masks = {row: rng.random(vocab) < 0.5 for row in range(12) if rng.random() < 0.6}
    paths, given = (
        [rng.integers(vocab, size=rng.integers(5)).tolist() for _ in edits],
        torch.randn(12, vocab + 3).half(),
    )
    columns = torch.randperm(vocab).sub(vocab // 3).clamp(min=-1) if reduced else None

    def scores(kernels, rows=12):
        def moved(tensor):
            return None if tensor is None else tensor.to(kernels.device)

        settings = [Sampling(0, 0, 1, 0, 1.4, 0.3, -0.6, *map(moved, edit)) for edit in edits[:rows]]
        sampled = SampledRows.of(SamplingTable(kernels.device, vocab), settings, paths=paths)
        return kernels.process(moved(given[:rows]), sampled, vocab, moved(columns), masks if rows else None).cpu()

    torch.testing.assert_close(scores(TRITON), scores(REFERENCE))
    assert scores(TRITON, rows=0).shape == (0, vocab)


@pytest.mark.parametrize("vocab", [1, 13, 700, pytest.param(151936, marks=needs_gpu)])
def test_draws_have_the_noise_and_filters_of_the_cpu(vocab):
    filters = [(0, 1, 0), (1, 1, 0), (0.5, 0.8, 0), (2, 1, 7), (1.3, 0.6, 40), (1e-5, 1, 0), (1, 1e-9, 0), (1, 1, 1)]
    rng = random.Random(vocab)
    rules = [DrawRule(*f, rng.getrandbits(64), min_p) for f in filters for min_p in (0, 0.1)] + [DrawRule(1, min_p=1)]
    rules += [DrawRule(1, noise_key=rng.getrandbits(64)) for _ in range(12)]
    scores = torch.randn(len(rules), vocab + 3) * 3
    scores[:, 1::5] = -torch.inf
    tokens, confidences = (part.cpu() for part in draw(TRITON, scores.to(DEVICE)[:, :vocab], rules, 3))
    expected = draw(REFERENCE, scores[:, :vocab], rules, 3)
    assert torch.equal(tokens[expected.confidences > 0], expected.tokens[expected.confidences > 0])
    assert ((tokens >= 0) & (tokens < vocab)).all()
    torch.testing.assert_close(confidences, expected.confidences, atol=1e-3, rtol=0)


def test_ties_and_scores_that_allow_no_draw():
    scores = torch.tensor([[0, 2, 2, 1], [0, math.nan, 1, 1], [-math.inf] * 4, [0, math.inf, 1, 1]], device=DEVICE)
    for rule in (DrawRule(1.0, 0.9, 2), DrawRule()):
        tokens, confidences = draw(TRITON, scores, [rule] * 4, 3)
        assert confidences.isnan().tolist() == [[False] * 3, *[[True] * 3] * 3]
        assert ((tokens >= 0) & (tokens < 4)).all()
    assert tokens[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("sizes", [[], [0], [0, 0], [3, 0, 40, 1, 256]])
def test_the_acceptance_walk(sizes):
    rng = random.Random(0)
    listed = [(rng.choices(range(2), k=n), [rng.randint(max(0, i - 5), i) for i in range(n)]) for n in sizes * 3]
    trees = Trees.join([FlatTree.of(Tree(tokens=tokens, parents=parents)) for tokens, parents in listed])
    arrays = [
        np.random.default_rng(0).integers(2, size=len(trees.tokens)),
        trees.tokens,
        trees.shape.links,
        trees.shape.bounds,
    ]
    ours, expected = (k.accept(*upload_packed(arrays, k.device), trees.shape.deepest + 1) for k in (TRITON, REFERENCE))
    assert torch.equal(ours.cpu(), expected)


@needs_gpu
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 14336), (128256, 4096)])
def test_linear_at_real_sizes(outputs, inputs, int8):
    spec = LinearSpec(
        Weight(torch.randn(outputs, inputs, dtype=torch.bfloat16, device=DEVICE) / 64, weight_format(int8))
    )
    for deterministic in (False, True):
        trials.try_linear(TritonKernels(DEVICE, deterministic), spec, (1, 9, 200))
