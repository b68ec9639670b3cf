from dataclasses import replace

import pytest
import torch

from outrider.kernels.operations import SILU, ExpertsSpec, Gating, LinearSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import Weight, WeightFormat

REFERENCE = ReferenceKernels(torch.device("cpu"))
FORMATS = list(WeightFormat)


def make_spec(format, width=70, inner=37, experts=6, top_k=3, renormalize=True, gating=SILU):
    def weight(outputs, inputs):
        return Weight((torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), format)

    norm, exact_for = Norm(torch.randn(width), 1e-5), torch.randn(width)
    gate_up = [
        LinearSpec(weight(2 * inner, width), torch.randn(2 * inner), norm, gating, exact_for=exact_for)
        for _ in range(experts)
    ]
    down = [LinearSpec(weight(width, inner), torch.randn(width), exact_for=torch.randn(inner)) for _ in range(experts)]
    return ExpertsSpec(gate_up, down, top_k, renormalize, torch.rand(experts), torch.zeros(1, dtype=torch.int32))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1, "renormalize": False},
        {"width": 32, "inner": 200, "experts": 4, "top_k": 4, "gating": Gating(slope=1.702, limit=1.0, offset=1.0)},
    ],
)
def test_matches_the_reference_and_counts_the_same_experts(cpu, format, options):
    spec = make_spec(format, **options)
    reference_spec = replace(spec, counter=spec.counter.clone())
    ours, reference = cpu.experts(spec), REFERENCE.experts(reference_spec)
    for rows in [0, 1, 2, 40]:
        x, residual = torch.randn(2, rows, spec.gate_up[0].inputs)
        scores = torch.randint(4, (rows, len(spec.down))).float()  # with many ties
        for added in (None, residual):
            tolerance = 1e-3 if format is WeightFormat.INT8 else 2e-5
            expected = reference(x, scores, None, added)
            torch.testing.assert_close(ours(x, scores, None, added), expected, atol=tolerance, rtol=tolerance)
        assert spec.counter == reference_spec.counter


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch(cpu, format):
    experts = cpu.experts(make_spec(format, width=330, inner=130))
    x, scores = torch.randn(50, 330), torch.randn(50, 6)
    alone = torch.cat([experts(x[row, None], scores[row, None], None) for row in range(50)])
    for count in [2, 3, 7, 20, 50]:
        rows = torch.randperm(50)[:count]
        assert torch.equal(experts(x[rows], scores[rows], None), alone[rows])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(cpu, format, renormalize):
    experts = cpu.experts(make_spec(format, renormalize=renormalize))
    x, scores = torch.randn(8, 70), torch.randn(8, 6)
    clean = experts(x, scores, None)
    scores[0], scores[1, 5], scores[2], scores[3, 2], x[4, 9] = torch.nan, torch.nan, -torch.inf, torch.inf, torch.nan
    out = experts(x, scores, None)
    assert out[:5].isnan().all()
    assert torch.equal(out[5:], clean[5:])


def test_wrong_shapes_never_reach_c(cpu):
    spec, narrow, int8 = (
        make_spec(WeightFormat.DENSE),
        make_spec(WeightFormat.DENSE, inner=36),
        make_spec(WeightFormat.INT8),
    )
    for wrong, message in [
        (replace(spec, top_k=7), "cannot choose 7 of 6"),
        (replace(spec, down=spec.down[:5]), "expected 6 experts"),
        (replace(spec, down=narrow.down), "each with 37 inputs"),
        (replace(spec, gate_up=[*spec.gate_up[:5], int8.gate_up[5]]), "of one format"),
        (replace(spec, scales=torch.ones(5)), "shape"),
        (replace(spec, counter=torch.zeros(1)), "one int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.experts(wrong)
    with pytest.raises(ValueError, match=r"expected contiguous float32 \[2, 6\]"):
        cpu.experts(spec)(torch.randn(2, 70), torch.randn(2, 5), None)
