"""The whole engine on the Triton back end, with static steps: under the interpreter, or on a GPU if there is one."""

import asyncio
import threading

import pytest
from triton.runtime.interpreter import GridExecutor

from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.steps import Bucket
from tests.support import heads
from tests.support.gpu import DEVICE, slow_without_gpu
from tests.support.local import local_engine, random_tokens
from tests.support.tiny import save_model

REQUESTS = [
    {"structured_outputs": {"regex": "[a-m ]{40}"}, "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": "[n-z ]{40}"}, "temperature": 0.4, "top_k": 20, "seed": 3, "logprobs": 1},
]


def triton(config):
    return CheckedKernels(TritonKernels(DEVICE), len(config.vocabulary), config.graphs)


@pytest.fixture(autouse=True)
def one_kernel_at_a_time(monkeypatch):
    """Both workers are threads of this process, and the interpreter has global state."""
    lock, interpret = threading.Lock(), GridExecutor.__call__

    def locked(*arguments, **options):
        with lock:
            return interpret(*arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", locked)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("method", "layers", "max_tokens", "kv_cache_dtype"),
    [
        ("model", 1, 4, "auto"),
        *(pytest.param(method, 2, 8, "auto", marks=slow_without_gpu) for method in ("model", "eagle3")),
        pytest.param("model", 2, 8, "fp8", marks=slow_without_gpu),
    ],
)
async def test_speculating_and_guided_it_gives_the_references_tokens(
    tmp_path, method, layers, max_tokens, kv_cache_dtype, monkeypatch, caplog
):
    shape = {"num_key_value_heads": 1, "num_hidden_layers": layers}
    target = save_model(tmp_path / "target", **shape)
    config, tensors = heads.eagle()
    draft = heads.save_head(tmp_path / "head", config | {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}, tensors)
    if method == "model":
        draft = save_model(tmp_path / "draft", noise=0.01, **shape)
    if layers == 1:  # the interpreter takes longer over the checks at start than over these requests
        monkeypatch.setattr(CheckedKernels, "_try", lambda kernels, kernel, key, trial: kernels._for(kernel))
    filled, fill = [], Bucket.fill
    monkeypatch.setattr(Bucket, "fill", lambda bucket, *rest: filled.append(bucket) or fill(bucket, *rest))

    results = []
    for kernels in (lambda _: ReferenceKernels(DEVICE), triton):
        async with local_engine(
            target,
            draft,
            kernels=kernels,
            max_num_seqs=2,
            draft_width=2,
            max_draft_nodes=4,
            kv_cache_dtype=kv_cache_dtype,
        ) as local:
            fields = {"max_tokens": max_tokens, "speculation": {"draft_len": 2}}
            results.append(await asyncio.gather(*(local.complete(random_tokens(5), **fields, **r) for r in REQUESTS)))
            await local.assert_idle(epoch=1)
    assert "failed the check" not in caplog.text
    assert [worker.kernels[:6] for worker in local.engine.status().workers] == ["triton"] * 2
    assert len({id(bucket._spec) for bucket in filled}) == 2  # both the target's steps and the drafter's were static
    for expected, actual in zip(*results, strict=True):
        assert (actual.token_ids, actual.speculation) == (expected.token_ids, expected.speculation)
        assert actual.speculation.accepted if method == "model" else actual.speculation.drafted
