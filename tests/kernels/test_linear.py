from dataclasses import replace

import pytest
import torch

from outrider.kernels.operations import GELU_TANH, SILU, Gating, LinearSpec, Norm
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import Weight, quantize
from tests.support.tiny import weight_format

REFERENCE = ReferenceKernels(torch.device("cpu"))
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def spec(outputs, inputs, dtype, int8, fused):
    weight = (torch.randn(outputs * (1 + fused), inputs) / inputs**0.5).to(dtype)
    if not fused:
        return LinearSpec(Weight(weight, weight_format(int8)))
    norm = Norm(torch.randn(inputs), 1e-5)
    return LinearSpec(
        Weight(weight, weight_format(int8)), torch.randn(len(weight)), norm, SILU, exact_for=torch.randn(inputs)
    )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference(cpu, dtype, int8, fused):
    for outputs, inputs in [(1, 1), (16, 64), (37, 101), (300, 576)]:
        matrix = spec(outputs, inputs, dtype, int8, fused)
        for rows in [0, 1, 5, 6, 7, 20]:
            x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
            tolerance = 1e-3 if int8 else 2e-5
            expected = REFERENCE.linear(matrix)(x, residual)
            torch.testing.assert_close(cpu.linear(matrix)(x, residual), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("gating", [None, GELU_TANH, Gating(slope=1.702, limit=1.0, offset=1.0)])
def test_gatings_and_a_scale_match_the_reference(cpu, gating):
    matrix = replace(spec(37, 101, torch.float32, int8=False, fused=True), gating=gating, scale=0.22)
    x, residual = torch.randn(7, 101), torch.randn(7, matrix.outputs)
    torch.testing.assert_close(cpu.linear(matrix)(x, residual), REFERENCE.linear(matrix)(x, residual))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_in_any_batch(cpu, dtype, int8):
    linear = cpu.linear(spec(203, 330, dtype, int8, fused=True))
    x = torch.randn(20, 330) * torch.logspace(-3, 3, 20)[:, None]
    alone = torch.cat([linear(row[None]) for row in x])
    for rows in range(2, 21):
        assert torch.equal(linear(x[:rows]), alone[:rows])


def test_int8_is_exact_for_the_input_that_it_is_told_of(kernels):
    rounded = spec(64, 256, torch.float32, int8=True, fused=True)
    x = torch.stack([rounded.exact_for, torch.randn(256)])
    exact = REFERENCE.linear(replace(rounded, weight=Weight(rounded.weight.values)))
    errors = (kernels.linear(rounded)(x) - exact(x)).abs().amax(1)
    assert errors[0] < errors[1] / 30


def test_int8_sums_cannot_overflow(cpu):
    out = cpu.linear(LinearSpec(Weight(torch.full((16, 8192), -127.0), weight_format(True))))(torch.ones(1, 8192))
    torch.testing.assert_close(out, torch.full((1, 16), -127.0 * 8192))


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(cpu, int8):
    linear = cpu.linear(LinearSpec(Weight(torch.randn(16, 64), weight_format(int8))))
    x = torch.randn(3, 64)
    x[1, 3], x[2] = torch.nan, 0
    out = linear(x)
    assert out[1].isnan().all()
    assert torch.equal(out[0], linear(x[:1])[0])
    assert not out[2].any()


def test_quantisation_is_within_half_a_step():
    weight = torch.randn(8, 128) * torch.logspace(-8, 4, 8)[:, None]
    weight[0, :64] = 0
    steps, scales = quantize(weight)
    assert ((steps * scales.float() - weight.view(8, 2, 64)).abs() <= scales.float() * 0.5001).all()


def test_wrong_shapes_never_reach_c(cpu):
    linear = cpu.linear(LinearSpec(Weight(torch.randn(16, 64))))
    for x in [torch.randn(2, 63), torch.randn(2, 64).double(), torch.randn(64, 2).T]:
        with pytest.raises(ValueError, match="expected contiguous float32"):
            linear(x)
