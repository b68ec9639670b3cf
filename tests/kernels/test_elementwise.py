import pytest
import torch

from outrider.kernels.operations import GELU_TANH, AddNormSpec, GateSpec, Gating, Norm
from outrider.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
ROWS = 40


def check(ours, reference, *arguments):
    """With and without the residual, which is the last argument, and each row alone."""
    torch.testing.assert_close(ours(*arguments[:-1]), reference(*arguments[:-1]))
    together = ours(*arguments)
    torch.testing.assert_close(together, reference(*arguments))
    for row in range(ROWS):
        assert torch.equal(ours(*(argument[row, None] for argument in arguments))[0], together[row])


@pytest.mark.parametrize("width", [1, 37, 1024])
def test_add_norm(cpu, width):
    spec = AddNormSpec(Norm(torch.randn(width), 1e-3), scale=0.7)
    check(cpu.add_norm(spec), REFERENCE.add_norm(spec), *torch.randn(2, ROWS, width))


@pytest.mark.parametrize("gating", [None, GELU_TANH, Gating(slope=1.702, limit=1.0, offset=1.0)])
@pytest.mark.parametrize(("width", "gate_width"), [(37, 37), (37, 1), (1024, 1024)])
def test_gate(cpu, width, gate_width, gating):
    spec = GateSpec(width, gate_width, gating)
    x, residual = torch.randn(2, ROWS, width)
    check(cpu.gate(spec), REFERENCE.gate(spec), x, 5 * torch.randn(ROWS, gate_width), residual)


def test_the_limits_of_a_gating_hide_no_nan(cpu):
    gate = cpu.gate(GateSpec(2, 2, Gating(limit=7.0)))
    assert gate(torch.tensor([[torch.nan, 1]]), torch.tensor([[1, torch.nan]])).isnan().all()


def test_wrong_shapes_never_reach_c(cpu):
    with pytest.raises(ValueError, match="cannot gate"):
        cpu.gate(GateSpec(8, 2))
    with pytest.raises(ValueError, match=r"expected contiguous float32 \[3, 8\]"):
        cpu.gate(GateSpec(8, 8))(torch.randn(3, 8), torch.randn(3, 1))
