"""The Triton mixture of experts against the reference."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels import trials
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.operations import SILU, ExpertsSpec, Gating, LinearSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import Weight, WeightFormat
from tests.support.gpu import DEVICE, DTYPES, AtPrecision, assert_near, needs_gpu, slow_without_gpu

CPU = torch.device("cpu")
WIDTH = 20
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about lanes that are masked


def experts_spec(count, top_k, format=WeightFormat.DENSE, dtype=torch.float32, width=WIDTH, inner=12):
    """With int8, it also has the biases and the gating of gpt-oss, and a softmax over all the experts."""
    is_int8 = format is WeightFormat.INT8
    norm, exact_for = Norm(torch.randn(width), 1e-5), torch.randn(width)
    gating = Gating(1.702, limit=2, offset=1) if is_int8 else SILU

    def linear(outputs, inputs, **options):
        weight = Weight((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), format)
        return LinearSpec(weight, torch.randn(outputs).to(dtype) if is_int8 else None, **options)

    return ExpertsSpec(
        gate_up=[linear(2 * inner, width, norm=norm, gating=gating, exact_for=exact_for) for _ in range(count)],
        down=[linear(width, inner, exact_for=torch.randn(inner)) for _ in range(count)],
        top_k=top_k,
        renormalize=not is_int8,
        scales=torch.rand(count) + 0.5,
        counter=torch.zeros(1, dtype=torch.int32, device=DEVICE),
    )


def reference_of(spec):
    counter = torch.zeros(1, dtype=torch.int32)
    return ReferenceKernels(CPU).experts(replace(spec, counter=counter)), counter


def mix(experts, x, scores, residual=None, padding=0):
    layout = RowLayout.of([Span(range(64), 0, len(x))], DEVICE)
    layout.slots[len(x) - padding :] = -1
    return experts(x.to(DEVICE), scores.to(DEVICE), layout, None if residual is None else residual.to(DEVICE))


@pytest.mark.parametrize(
    ("count", "top_k", "rows", "format"),
    [
        (5, 2, 18, WeightFormat.DENSE),
        (3, 3, 2, WeightFormat.INT8),
        pytest.param(1, 1, 1, WeightFormat.DENSE, marks=slow_without_gpu),
        pytest.param(300, 8, 3, WeightFormat.INT8, marks=slow_without_gpu),
        pytest.param(7, 6, 180, WeightFormat.INT8, marks=slow_without_gpu),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_match_the_reference_and_count_those_that_they_use(dtype, count, top_k, rows, format):
    """The scores have ties. Every row chooses the last expert, so that its rows fill more than one tile."""
    spec = experts_spec(count, top_k, format, dtype)
    (x, residual), scores = torch.randn(2, rows, WIDTH).to(dtype), torch.randn(rows, count).round().to(dtype)
    scores[:, -1] = 4
    reference, counter = reference_of(spec)
    expected = reference(x.float(), scores, None, residual.float())
    assert_near(mix(AtPrecision(dtype).experts(spec), x, scores, residual), expected)
    assert spec.counter.item() == counter.item()


def test_int8_cancels_the_rounding_error_of_each_experts_own_direction():
    """Tighter than the other comparisons, which the correction of another expert would pass."""
    spec = experts_spec(3, 1, WeightFormat.INT8, inner=70)
    x, scores = torch.randn(3, WIDTH), torch.eye(3)
    actual = mix(TritonKernels(DEVICE).experts(spec), x, scores)
    torch.testing.assert_close(actual.cpu(), reference_of(spec)[0](x, scores, None), atol=1e-5, rtol=0)


def test_padding_uses_no_expert_and_scores_that_are_not_finite_harm_only_their_own_row():
    spec = experts_spec(5, 2)
    x, scores = torch.randn(6, WIDTH), torch.tensor([[2.0, 1, 0, 0, 0]]).repeat(6, 1)
    scores[1], scores[2], scores[3, 1] = torch.nan, -torch.inf, torch.nan
    scores[4, 1:] = -torch.inf  # its second expert has a share of 0
    x[5], scores[5, 3:] = torch.nan, 9
    actual = mix(TritonKernels(DEVICE).experts(spec), x, scores, padding=1).cpu()
    assert_near(actual[[0, 4]], reference_of(spec)[0](x[[0, 4]], scores[[0, 4]], None))
    assert actual[1:4].isnan().all()
    assert actual[5].eq(0).all()
    assert spec.counter.item() == 2


@pytest.mark.parametrize("format", [WeightFormat.INT8, pytest.param(WeightFormat.DENSE, marks=slow_without_gpu)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_deterministic_row_has_the_same_bits_in_any_batch(dtype, format, ordered_products):
    experts = AtPrecision(dtype, deterministic=True).experts(experts_spec(4, 3, format, dtype))
    x, scores = torch.randn(5, WIDTH).to(dtype), torch.randn(5, 4).to(dtype)
    assert torch.equal(mix(experts, x[3:4], scores[3:4]), mix(experts, x, scores)[3:4])


@needs_gpu
@pytest.mark.parametrize("format", WeightFormat)
@pytest.mark.parametrize(("count", "top_k", "width", "inner"), [(32, 8, 1024, 512), (256, 8, 2048, 512)])
def test_experts_at_real_sizes(count, top_k, width, inner, format):
    spec = experts_spec(count, top_k, format, torch.bfloat16, width, inner)
    for deterministic in (False, True):
        trials.try_experts(TritonKernels(DEVICE, deterministic), spec, (1, 9, 1300))
