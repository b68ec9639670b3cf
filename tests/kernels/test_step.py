"""A pass in one call, against the same instructions run one by one from Python."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.interface import Step, StepSpec
from outrider.kernels.layout import Span, StateUse
from outrider.kernels.operations import (
    SILU,
    AddNormSpec,
    AttentionSpec,
    Columns,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    LinearSpec,
    Norm,
)
from outrider.kernels.program import HIDDEN, INPUT, Instruction, first_values, layout_name, run
from outrider.kernels.weights import Weight
from outrider.pages import CacheGroup

WIDTH = 24
GROUPS = [CacheGroup("full", 4), CacheGroup("recurrent", 2, max_nodes=4)]
PAGES, STATES = layout_name(0), layout_name(1)


def matrix(outputs, inputs, **options):
    return LinearSpec(Weight(torch.randn(outputs, inputs) / inputs**0.5), **options)


def every_operation(kernels):
    """Two layers, whose input has a gate for each column beside the hidden state."""
    norm = Norm(torch.randn(WIDTH), 1e-6)
    attention = AttentionSpec(heads=4, kv_heads=2, head_dim=6, pages=4, dtype=torch.float32)
    delta_net = DeltaNetSpec(
        1, 2, 8, 12, torch.randn(40, 4), torch.rand(2), torch.randn(2), Norm(torch.ones(12), 1e-6), 2, 4
    )
    gate_up, down = [matrix(20, WIDTH, gating=SILU) for _ in range(4)], [matrix(WIDTH, 10) for _ in range(4)]
    experts = ExpertsSpec(gate_up, down, 2, True, torch.ones(4), torch.zeros(1, dtype=torch.int32))
    first = [
        Instruction(Columns(0, WIDTH), (INPUT,), HIDDEN),
        Instruction(kernels.linear(matrix(attention.inputs, WIDTH, norm=norm)), (HIDDEN,), "x"),
        Instruction(kernels.attention(attention), ("x", PAGES), "x"),
        Instruction(Columns(WIDTH, WIDTH), (INPUT,), "gate"),
        Instruction(kernels.gate(GateSpec(WIDTH, WIDTH)), ("x", "gate", HIDDEN), HIDDEN),
    ]
    second = [
        Instruction(kernels.linear(matrix(delta_net.inputs, WIDTH)), (HIDDEN,), "x"),
        Instruction(kernels.delta_net(delta_net), ("x", STATES), "x"),
        Instruction(kernels.add_norm(AddNormSpec(norm, 0.5)), ("x", HIDDEN), HIDDEN),
        Instruction(kernels.linear(matrix(4, WIDTH)), (HIDDEN,), "scores"),
        Instruction(kernels.experts(experts), (HIDDEN, "scores", PAGES, HIDDEN), HIDDEN),
        Instruction(kernels.linear(matrix(WIDTH, WIDTH)), (HIDDEN, HIDDEN), HIDDEN),
    ]
    return [first, second]


def step_spec(layers):
    def compute(x, layouts, taps):
        values = first_values(x, layouts)
        for layer in layers:
            run(layer, values)
        return {len(layers): values[HIDDEN]}

    return StepSpec(compute, 2 * WIDTH, torch.float32, GROUPS, max_len=32, layers=layers)


def test_one_call_gives_the_bits_of_one_call_for_each_instruction(cpu):
    spec = step_spec(every_operation(cpu))
    step = cpu.step(replace(spec, compute=None))
    passes = [
        [Span([0, 1], 0, 17, [0b1, 0b11, 0b101]), Span([2], 0, 2, state=StateUse(1))],
        [Span([0, 1], 19, 0, [0b1], state=StateUse(0, [0, 1]))],
    ]
    inputs = [torch.randn(sum(span.rows for span in spans), 2 * WIDTH) for spans in passes]
    originals = [x.clone() for x in inputs]
    ours = [step(x, spans, ())[2] for x, spans in zip(inputs, passes, strict=True)]
    assert all(map(torch.equal, inputs, originals))
    for x, spans, out in zip(inputs, passes, ours, strict=True):
        assert torch.equal(out, Step(spec, x.device)(x, spans, ())[2])


def test_python_runs_a_pass_that_has_an_operation_of_its_own(cpu):
    layers = every_operation(cpu)
    x, spans = torch.randn(3, 2 * WIDTH), [Span([0], 0, 3)]
    expected = cpu.step(step_spec(layers))(x, spans, ())[2]
    layers[1].append(Instruction(torch.neg, (HIDDEN,), HIDDEN))
    assert torch.equal(cpu.step(step_spec(layers))(x, spans, ())[2], -expected)


def test_wrong_instructions_and_layouts_never_reach_c(cpu):
    layers, gate = every_operation(cpu), cpu.gate(GateSpec(WIDTH, WIDTH))
    for wrong, message in [
        (Instruction(gate, (HIDDEN, "scores"), HIDDEN), "needs a width of 24, and 'scores' has 4"),
        (Instruction(gate, (HIDDEN,), HIDDEN), "cannot be called with"),
        (Instruction(Columns(2, 3), ("scores",), "x"), "out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.step(step_spec([*layers, [wrong]]))

    step = cpu.step(step_spec(layers))
    for span, message in [(Span([4], 0, 1), "out of range"), (Span([0], 0, 2), "expected contiguous")]:
        with pytest.raises(ValueError, match=message):
            step(torch.randn(1, 2 * WIDTH), [span], ())
    layers[0][2] = layers[0][2]._replace(inputs=("x", STATES))
    with pytest.raises(TypeError, match="a cache group with pages"):
        cpu.step(step_spec(layers))(torch.randn(1, 2 * WIDTH), [Span([0], 0, 1)], ())
