"""Static steps over several cache groups, and the checks of the operations that they are made of."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels import trials
from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.interface import Step, StepSpec
from outrider.kernels.layout import Span, StateUse
from outrider.kernels.operations import (
    GELU_TANH,
    SILU,
    AddNormSpec,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    LinearSpec,
    Norm,
)
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.steps import StaticStep, StepLimits
from outrider.kernels.weights import Weight
from outrider.pages import CacheGroup, Window
from tests.support.gpu import DEVICE, assert_near, slow_without_gpu

WIDTH = 48
LIMITS = StepLimits(requests=4, rows_per_request=3)
GROUPS = [CacheGroup("full", 4), CacheGroup("windowed", 4, Window(2, 0)), CacheGroup("recurrent", 5, max_nodes=3)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about lanes that are masked


@pytest.fixture
def specs():
    """By the method that builds each. Attention and the delta rule take WIDTH inputs."""

    def linear(outputs, inputs, **options):
        return LinearSpec(Weight(torch.randn(outputs, inputs) / 4), **options)

    norm, counter = Norm(torch.randn(16), 1e-6), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    gate_up, down = [linear(8, 16, gating=SILU) for _ in range(2)], [linear(16, 4) for _ in range(2)]
    return {
        "linear": linear(8, 16, norm=norm, gating=SILU),
        "attention": AttentionSpec(1, 1, 16, 4, torch.float32),
        "experts": ExpertsSpec(gate_up, down, 1, True, torch.ones(2), counter),
        "delta_net": DeltaNetSpec(1, 1, 7, 16, torch.randn(30, 2), torch.rand(1), torch.randn(1), norm, 5, 3),
        "add_norm": AddNormSpec(norm, 0.5),
        "gate": GateSpec(16, 1),
    }


def step_spec(kernels, specs):
    """An operation for each group, side by side; and their pools, which begin full of NaN."""
    full, windowed = kernels.attention(specs["attention"]), kernels.attention(replace(specs["attention"], window=2))
    recurrent = kernels.delta_net(specs["delta_net"])
    pools = [pool.fill_(torch.nan) for pool in (full.keys, windowed.keys, *recurrent.pools)]

    def compute(x, layouts, taps):
        layers = zip((full, windowed, recurrent), layouts, strict=True)
        return {0: torch.cat([layer(x.clone(), layout) for layer, layout in layers], dim=1)}

    return StepSpec(compute, WIDTH, torch.float32, GROUPS, max_len=16), pools


def test_a_bucket_has_a_layout_for_each_group_and_its_padding_touches_nothing(specs):
    """Both passes use one bucket. The second has fewer sequences, and a checkpoint of an accepted node."""
    (ours, pools), (reference, _) = (step_spec(kind(DEVICE), specs) for kind in (TritonKernels, ReferenceKernels))
    step = StaticStep(ours, LIMITS, DEVICE)
    first = [Span([i], 0, 0, [1], more_pages=[[3 - i]], state=StateUse(i)) for i in range(4)]
    second = [span._replace(start=1, state=StateUse(span.state.slot, [0])) for span in first[:3]]
    second[1] = second[1]._replace(state=StateUse(1, [0], checkpoint_slot=4, checkpoint_at=1))
    step.buckets[4, 4].clear()
    step.buckets[4, 4].compute()  # as before its capture
    assert all(pool.isnan().all() for pool in pools)
    for spans in (first, second):
        assert step.bucket_for(spans, ()) is step.buckets[4, 4]
        before, x = [pool.clone() for pool in pools], torch.randn(len(spans), WIDTH, device=DEVICE)
        assert_near(step(x, spans, ())[0], Step(reference, DEVICE)(x, spans, ())[0])

    changed = [(old.nan_to_num() != new.nan_to_num()).flatten(1).any(1) for old, new in zip(before, pools, strict=True)]
    assert [rows.nonzero().flatten().tolist() for rows in changed[:3]] == [[1, 17, 33], [17, 33, 49], [0, 1, 2, 4]]


@slow_without_gpu
@pytest.mark.parametrize("stale", [None, "is_new", "accepted_counts"])
def test_the_check_of_a_graph_works_on_recurrent_state(specs, stale):
    """With a stand-in for the graph, which may ignore one of the layout's tensors."""
    spec, _ = step_spec(TritonKernels(DEVICE), specs)
    bucket = StaticStep(spec, LIMITS, DEVICE).buckets[1, 2]

    def replay():
        if stale:
            getattr(bucket.layouts[-1], stale).zero_()
        return bucket.compute()

    bucket.run = replay
    if stale:
        with pytest.raises(trials.MismatchError):
            trials.try_replay(bucket, spec)
    else:
        trials.try_replay(bucket, spec)


class Wrong(ReferenceKernels):
    """One kind of its operations is off by a tenth, for the specs that `when` picks."""

    def __init__(self, method, when):
        super().__init__(DEVICE)
        real = getattr(self, method)

        def build(spec, *more):
            built = real(spec, *more)
            if when(spec):
                kind = type(built)
                built.__class__ = type("Wrong", (kind,), {"__call__": lambda *given: 1.1 * kind.__call__(*given)})
            return built

        setattr(self, method, build)


@pytest.mark.parametrize(
    ("method", "named", "option"),
    [
        ("linear", "linear", {"gating": GELU_TANH}),
        ("linear", "linear", {"scale": 0.5}),
        ("attention", "attention", {"v_norm": Norm(torch.ones(16), 1e-6)}),
        ("attention", "attention", {"scale": 0.5}),
        ("attention", "attention", {"sink_logits": torch.ones(1)}),
        ("attention", "attention", {"kv_layer": 3}),
        ("experts", "experts", {"renormalize": False}),
        ("delta_net", "delta net", {"max_nodes": 1}),
        ("add_norm", "norm", {"scale": 1.0}),
        ("gate", "gate", {"gating": SILU}),
    ],
)
def test_each_option_has_a_trial_and_a_reference_that_reads_the_host_ends_graphs(specs, method, named, option):
    [name], usual = option, specs[method]
    kernels = CheckedKernels(Wrong(method, lambda spec: getattr(spec, name) is not getattr(usual, name)), 8, LIMITS)
    getattr(kernels, method)(usual)
    assert kernels.warnings == []
    built = getattr(kernels, method)(replace(usual, **option))
    assert type(built).__name__.startswith("Reference")
    assert kernels.name.endswith(f"(reference: {named})")
    step = kernels.step(StepSpec(lambda x, layouts, taps: {0: x + 1}, WIDTH, torch.float32, GROUPS, max_len=16))
    assert isinstance(step, StaticStep) == (method in ("linear", "add_norm", "gate"))


@slow_without_gpu
def test_triton_passes_the_trials_and_they_count_no_experts(specs):
    kernels = CheckedKernels(TritonKernels(DEVICE), 8, None)
    for method, spec in specs.items():
        getattr(kernels, method)(spec)
    kernels.attention(replace(specs["attention"], kv_layer=0), kernels.attention(specs["attention"]))
    assert kernels.warnings == []
    assert specs["experts"].counter.item() == 0
