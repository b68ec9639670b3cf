"""Keys and values in float8 e4m3, on the Triton back end and in the reference."""

import random
from dataclasses import replace

import pytest
import torch

from outrider.kernels import trials
from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels, attention
from outrider.kernels.layout import Span
from outrider.kernels.operations import AttentionSpec
from outrider.kernels.reference import ReferenceKernels
from tests.support.gpu import DEVICE, DTYPES, HAS_GPU, AtPrecision, assert_near, slow_without_gpu
from tests.support.gpu_attention import attend, attention_spec, on_device, poisoned, random_masks, random_qkv

REFERENCE = ReferenceKernels(torch.device("cpu"))
FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fp8_spec(*shape):
    return replace(attention_spec(*shape), fp8_cache=True)


def every_value():
    """The 254 that are finite."""
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float()
    return values[values.isfinite()]


def each_row_alone(layer, values):
    """A row that sees only itself has its own value as its result."""
    spans = [Span([row], 0, 1) for row in range(len(values))]
    return attend(layer, torch.cat([torch.zeros_like(values), values, values], dim=1), *spans).cpu()


def test_it_rounds_as_torch_does_at_and_beside_every_value_and_every_tie():
    exact = every_value().unique()
    points = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([449, -464, 480, 1e9, -1e30, 1e-30, -0.0])])
    values = torch.stack([points, points.nextafter(points + 1), points.nextafter(points - 1)])
    spec = AttentionSpec(1, 1, len(points), 3, torch.float32, fp8_cache=True)
    expected = values.clamp(-448, 448).to(FP8).view(torch.uint8)
    for kernels in (AtPrecision(torch.float32), REFERENCE):
        each_row_alone(layer := kernels.attention(spec), values)
        for pool in (layer.keys, layer.values):
            assert torch.equal(pool.view(torch.uint8)[::16, 0].cpu(), expected)


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_value_is_read_exactly(dtype, as_bytes, monkeypatch):
    if HAS_GPU and not as_bytes and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    monkeypatch.setattr(attention, "for_reading", attention.for_writing if as_bytes else lambda pool: pool)
    values = every_value().view(2, 127).to(dtype)
    layer = AtPrecision(dtype).attention(AttentionSpec(1, 1, 127, 2, dtype, fp8_cache=True))
    assert torch.equal(each_row_alone(layer, values), values)


@pytest.mark.parametrize("shape", [(2, 1, 20, 23, 4), *[(32, 8, 128), (8, 1, 512)] * HAS_GPU], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_on_trees_matches_the_reference(dtype, shape):
    """Without rotation and norms, both round the same numbers. The trial below has those."""
    spec = replace(fp8_spec(*shape), rotary=None, k_norm=None)
    ours, reference = poisoned(AtPrecision(dtype), spec), REFERENCE.attention(spec)
    assert ours.keys.dtype == reference.values.dtype == FP8
    tree = Span([7, 2, 5], 30, 0, random_masks(random.Random(0), 6))
    for spans in ([Span([7, 2], 0, 30)], [Span([1], 0, 0, [1]), tree]):
        qkv = random_qkv(spec, sum(span.rows for span in spans), dtype)
        assert_near(attend(ours, qkv, *spans), attend(reference, qkv.float(), *spans))


@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_a_deterministic_node_has_the_same_bits_as_the_end_of_its_own_chain(dtype, ordered_products):
    spec, context = fp8_spec(4, 1, 128 if HAS_GPU else 16), 700 if HAS_GPU else 5
    layer = poisoned(AtPrecision(dtype, deterministic=True), replace(spec, rotary=None))
    qkv = random_qkv(spec, context + 4, dtype)
    together = attend(layer, qkv, Span(range(64), 0, context, [1, 3, 5, 13]))
    for depth, node in enumerate([0, 2, 3]):
        alone = attend(layer, qkv[None, context + node], Span(range(64), context + depth, 1))
        assert torch.equal(alone[0], together[context + node])


def test_slots_of_an_odd_number_of_bytes_are_moved():
    trials.try_mover(TritonKernels(DEVICE), [(1, 15), (2, 20)], fp8_cache=True)


@pytest.mark.parametrize("kv_layer", [None, pytest.param(0, marks=slow_without_gpu)])
def test_the_trial_passes(kv_layer):
    spec = replace(on_device(fp8_spec(1, 1, 16)), kv_layer=kv_layer)
    trials.try_attention(TritonKernels(DEVICE), spec, 600 if HAS_GPU else 3)


@pytest.mark.parametrize("mistake", ["for_reading", "for_writing"])
def test_a_cache_that_is_misread_or_miswritten_falls_back_to_the_reference(mistake, monkeypatch):
    monkeypatch.setattr(attention, mistake, lambda pool: pool.view(torch.float8_e5m2))
    kernels = CheckedKernels(TritonKernels(DEVICE), 8, None)
    layer = kernels.attention(on_device(fp8_spec(1, 1, 16)))
    assert (kernels.name, layer.keys.dtype) == ("triton (reference: attention)", FP8)
    assert "its results are off" in kernels.warnings[0]
