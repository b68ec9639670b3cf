"""Whole models on the Triton back end: logits, static steps and graphs, and the checks at start."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion
from transformers import AutoModelForCausalLM

from outrider.errors import StartupError
from outrider.kernels import graphs, select_kernels
from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.interface import StepSpec
from outrider.kernels.layout import Span
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.steps import Bucket, StaticStep, StepLimits
from outrider.kernels.weights import WeightFormat
from outrider.pages import CacheGroup
from tests.support.gpu import DEVICE, HAS_GPU, needs_gpu, slow_without_gpu
from tests.support.gpu_model import LIMITS, TOKENS, load
from tests.support.tiny import VOCAB, save_model

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("small"), num_key_value_heads=1)


@torch.no_grad()
def expected_logits(folder, tokens):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen2", {}), ("qwen3", {"head_dim": 24}), ("mistral", {"sliding_window": 9, "dtype": torch.bfloat16})],
)
def test_logits_match_transformers(tmp_path, kind, options):
    folder = save_model(tmp_path, kind, num_key_value_heads=1, **options)
    model = load(folder, TritonKernels(DEVICE))
    spans = [Span([3, 1], 0, 14), Span([3, 1], 14, 0, [1, 3, 7, 15])]
    logits = [model.forward(TOKENS[s.start :][: s.rows], [s], range(s.rows)).logits.float().cpu() for s in spans]
    tolerance = 0.3 if HAS_GPU and "dtype" in options else 0.02
    torch.testing.assert_close(torch.cat(logits), expected_logits(folder, TOKENS[:18]), atol=tolerance, rtol=0)


@slow_without_gpu
def test_static_steps_give_the_eager_results_at_every_draft_length(small):
    """Buckets are reused with fewer requests and rows than they last held. On a GPU they are graphs."""
    kernels = CheckedKernels(TritonKernels(DEVICE), VOCAB, LIMITS)
    static, eager = load(small, kernels, taps=[1]), load(small, TritonKernels(DEVICE))
    assert (kernels.name, kernels.warnings) == ("triton+graphs" if HAS_GPU else "triton", [])
    tables, used = [[2, 7], [5, 3], [0, 9], [4, 1]], set()
    rounds = [[Span(table, 0, 2) for table in tables]]
    for lengths in [(8, 1, 0, 1), (2, 1, 0), (0, 0, 0, 0), (0, 0, 0), *((n,) for n in range(8, -1, -1))]:
        chains = [[2 ** (node + 1) - 1 for node in range(length + 1)] for length in lengths]
        rounds.append([Span(table, 2, 0, chain) for table, chain in zip(tables, chains, strict=False)])
    rounds.append([Span(tables[3], 2, 0, [1, 3, 5, 13]), Span(tables[0], 2, 0, [1])])
    for index, spans in enumerate(rounds):
        rows = sum(span.rows for span in spans)
        bucket = static._step.bucket_for(spans, [1])
        assert (bucket is None) == (index == 0)  # the prefill
        used.add(bucket)
        ours, theirs = (m.forward(TOKENS[index:][:rows], spans, range(rows), [1]) for m in (static, eager))
        torch.testing.assert_close(ours[:2], theirs[:2], atol=2e-3, rtol=0)
    for ours, theirs in zip(static.caches[0], eager.caches[0], strict=True):  # padding has written nowhere
        torch.testing.assert_close(ours.keys[:2], theirs.keys[:2], atol=2e-3, rtol=0)
    assert len(used) > 6


def test_every_round_within_the_limits_has_a_bucket(small):
    step = load(small, CheckedKernels(TritonKernels(DEVICE), VOCAB, None))._step.spec
    static = StaticStep(step, StepLimits(requests=256, rows_per_request=9), DEVICE)
    for requests in range(1, 257):
        for length in range(min(9, 2048 // requests)):
            spans = [Span([0], 0, 0, [1] * (length + 1))] * requests
            bucket = static.bucket_for(spans, ())
            assert requests <= bucket.requests < 2 * requests
            assert requests * (length + 1) <= len(bucket.x) <= 2 * requests * (length + 1)


def test_deterministic_logits_have_the_same_bits_alone_in_a_batch_and_on_a_branch(tmp_path, ordered_products):
    folder = save_model(tmp_path, num_key_value_heads=1, dtype=torch.bfloat16)
    model = load(folder, TritonKernels(DEVICE, deterministic=True))
    chunk = model.forward(TOKENS[:8], [Span([0], 0, 8)], [7]).logits
    alone = model.forward(TOKENS[7:8], [Span([0], 7, 1)], [0]).logits
    spans = [Span([1], 0, 3), Span([0], 5, 0, [1, 3, 5, 13, 21])]
    branch = model.forward([9, 9, 9, TOKENS[5], 9, TOKENS[6], 9, TOKENS[7]], spans, [0, 7]).logits[1:]
    assert torch.equal(alone, chunk)
    assert torch.equal(branch, chunk)


def spoiled(method):
    def spoil(result):
        if callable(result):  # an operation, whose own results are to be spoiled
            kind = type(result)
            call = lambda self, *arguments, **more: spoil(kind.__call__(self, *arguments, **more))  # noqa: E731
            result.__class__ = type(kind.__name__, (kind,), {"__call__": call})
            return result
        if result is None:
            raise RuntimeError("out of resource: shared memory")
        return result._replace(tokens=result.tokens.flip(0)) if isinstance(result, tuple) else result.flip(0) + 1

    kernels = TritonKernels(DEVICE)
    real = getattr(kernels, method)
    setattr(kernels, method, lambda *arguments: spoil(real(*arguments)))
    return kernels


@slow_without_gpu
@pytest.mark.parametrize(
    ("method", "named"),
    [
        ("linear",) * 2,
        ("attention",) * 2,
        ("mover", "move"),
        ("process", "logits"),
        ("draw",) * 2,
        ("accept",) * 2,
    ],
)
def test_a_kernel_that_is_wrong_is_named_and_replaced(small, method, named):
    kernels = CheckedKernels(spoiled(method), VOCAB, LIMITS)
    model = load(small, kernels)
    [warning] = kernels.warnings
    assert f"the {named} kernel failed" in warning
    assert kernels.name.endswith(f"(reference: {named})")
    assert isinstance(model._step, StaticStep) == (method != "attention")
    assert kernels._for(named).name == "reference"
    logits = model.forward(TOKENS[:3], [Span([0], 0, 0, [1, 3, 7])], range(3)).logits
    torch.testing.assert_close(logits.cpu(), expected_logits(small, TOKENS[:3]), atol=0.02, rtol=0)


@slow_without_gpu
@pytest.mark.parametrize("bakes_in", [False, True])
def test_the_check_of_graphs_notices_one_that_ignores_its_buffers(small, monkeypatch, bakes_in):
    """With a stand-in for the capture, so that the check itself runs anywhere."""

    def capture(compute, context):
        outputs = {tap: output.clone() for tap, output in compute().items()}
        return (lambda: outputs) if bakes_in else compute

    kernels = CheckedKernels(TritonKernels(DEVICE), VOCAB, None)
    spec = load(small, kernels)._step.spec
    monkeypatch.setattr(graphs, "_capture", capture)
    with torch.inference_mode():
        assert kernels._capture(spec, StaticStep(spec, LIMITS, DEVICE).buckets[2, 4], None) != bakes_in
    assert ["CUDA graphs failed" in warning for warning in kernels.warnings] == ([True] if bakes_in else [])


@needs_gpu
def test_triton_and_graphs_are_chosen_on_cuda_and_a_step_never_waits(small):
    kernels = select_kernels(DEVICE, 1, VOCAB, graphs=LIMITS)
    model = load(small, kernels, format=WeightFormat.INT8)
    assert (kernels.name, kernels.warnings) == ("triton+graphs", [])
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.forward(TOKENS[:20], [Span([0, 1], 0, 20)], [19])
        model.forward(TOKENS[:3], [Span([0, 1], 20, 0, [1, 3, 5])], range(3))
        model.move([22], [21])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("version", "falls_back"), [("2.11.0+cu130", False), ("2.12.1", False), ("2.13.0+cpu", True)])
def test_a_failed_capture_ends_the_start_unless_torch_can_recover(monkeypatch, version, falls_back):
    """With a stand-in for the capture, so that the decision is tested anywhere."""

    def capture(compute, context):
        raise RuntimeError("operation not permitted when stream is capturing")

    kernels = CheckedKernels(ReferenceKernels(DEVICE), VOCAB, None)
    spec = StepSpec(
        lambda x, layout, taps: {0: x}, width=4, dtype=torch.float32, groups=[CacheGroup("full", 2)], max_len=16
    )
    bucket = StaticStep(spec, LIMITS, DEVICE).buckets[1, 1]
    monkeypatch.setattr(graphs, "_capture", capture)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    if falls_back:
        assert not kernels._capture(spec, bucket, None)
        assert "CUDA graphs failed" in kernels.warnings[0]
    else:
        with pytest.raises(StartupError, match=r"not permitted.*--enforce-eager"):
            kernels._capture(spec, bucket, None)


def load_with_a_capture_that_fails(folder):
    compute = Bucket.compute
    Bucket.compute = lambda bucket: (bucket.x.sum().item(), compute(bucket))[1]  # a capture may not wait
    kernels = select_kernels(DEVICE, 1, VOCAB, graphs=LIMITS)
    try:
        model = load(folder, kernels)
    except StartupError as error:
        print(error, flush=True)
        os._exit(0)  # as a worker is killed: torch's destructors may crash now
    logits = model.forward(TOKENS[:3], [Span([0], 0, 0, [1, 3, 7])], range(3)).logits
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.testing.assert_close(logits.cpu(), expected_logits(folder, TOKENS[:3]), atol=0.02, rtol=0)
    print(kernels.name, *kernels.warnings)


@needs_gpu
def test_a_capture_that_really_fails_leaves_a_model_that_works_or_a_clear_refusal(small):
    """In a process of its own, because it can spoil CUDA for whatever runs next."""
    script = f"from {__name__} import load_with_a_capture_that_fails as main; main({small!r})"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert ("triton CUDA graphs failed" if torch.__version__ >= "2.13" else "start with --enforce-eager") in output


@needs_gpu
def test_a_models_graphs_outlive_another_models(small, monkeypatch):
    streams, capture = set(), graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda work, on: streams.add(on.stream.cuda_stream) or capture(work, on))
    models = [load(small, select_kernels(DEVICE, 1, VOCAB, graphs=LIMITS)) for _ in range(2)]
    assert ([model.kernels.name for model in models], len(streams)) == (["triton+graphs"] * 2, 2)
    del models[0]
    gc.collect()
    torch.cuda.empty_cache()
    logits = models[0].forward(TOKENS[:3], [Span([0], 0, 0, [1, 3, 7])], range(3)).logits
    torch.testing.assert_close(logits.cpu(), expected_logits(small, TOKENS[:3]), atol=0.02, rtol=0)


def test_these_tests_and_the_benchmarks_import_no_server_library():
    files = [*ROOT.glob("tests/gpu/*.py"), *ROOT.glob("benchmarks/gpu_*.py"), ROOT / "tests/conftest.py"]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    script = f"import sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); import {', '.join(modules)}"
    subprocess.run(
        [sys.executable, "-c", script, "ray", "xgrammar", "pydantic", "fastapi", "grpc"], cwd=ROOT, check=True
    )
