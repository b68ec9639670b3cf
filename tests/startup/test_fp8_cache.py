"""`--kv-cache-dtype`: what it changes, what it leaves alone, and where it is refused."""

import asyncio

import pytest
import torch

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.kernels.cpu import CpuKernels
from outrider.kernels.reference import ReferenceKernels
from outrider.startup.model_setup import ModelSetup
from outrider.workers.assembly import load_model
from tests.support.cli import settings
from tests.support.local import Branching, local_engine, random_tokens
from tests.support.tiny import save_model


def setup_of(model, dtype, **flags):
    return ModelSetup.open(EngineConfig(model=model, kv_cache_dtype=dtype, **flags))


def reference(_config):
    return ReferenceKernels(torch.device("cpu"))


def test_the_flag_and_the_config_file_take_vllms_names(tmp_path):
    (tmp_path / "c.yaml").write_text("kv-cache-dtype: fp8_e4m3")
    found = [settings("m", *given) for given in ([], ["--kv-cache-dtype", "fp8"], ["--config", tmp_path / "c.yaml"])]
    configs = [EngineConfig(model="m", kv_cache_dtype=each["kv_cache_dtype"]) for each in found]
    assert [config.has_fp8_cache for config in configs] == [False, True, True]
    with pytest.raises(StartupError, match="kv_cache_dtype must be 'auto' or 'fp8' or 'fp8_e4m3', not 'fp8_e5m2'"):
        EngineConfig(model="m", kv_cache_dtype="fp8_e5m2")


def test_the_targets_pages_take_half_the_bytes_and_the_drafters_all(target):
    usual, fp8 = (setup_of(target, dtype, draft=target) for dtype in ("auto", "fp8"))
    assert fp8.worker("target").kv_bytes_per_token * 2 == usual.worker("target").kv_bytes_per_token
    for role, dtype in [("target", torch.float8_e4m3fn), ("draft", torch.float16)]:
        config = fp8.worker(role)
        [layers] = load_model(config, reference(config), 1).caches
        assert {layer.keys.dtype for layer in layers} == {dtype}
        assert sum(layer.keys.nbytes + layer.values.nbytes for layer in layers) == config.cache_groups[0].unit_bytes


def test_the_fingerprint_goes_by_the_type_and_not_by_its_name(target):
    usual, fp8, e4m3 = (setup_of(target, dtype).served(64, "").fingerprint for dtype in ("auto", "fp8", "fp8_e4m3"))
    assert usual != fp8 == e4m3


def test_it_is_refused_on_a_cpu(target):
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 needs a GPU"):
        EngineConfig(model=target, kv_cache_dtype="fp8", device="cpu")
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 needs a GPU"):
        EngineConfig(model=target, kv_cache_dtype="fp8").placed(target_on_gpu=False)
    with pytest.raises(ValueError, match="has no FP8 cache"):
        load_model(setup_of(target, "fp8").worker("target"), CpuKernels(1), 1)


def test_it_is_refused_for_a_target_on_transformers_but_not_for_such_a_drafter(target, tmp_path):
    generic = save_model(tmp_path, "gpt2")
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 needs a native model"):
        setup_of(generic, "fp8")
    assert setup_of(target, "fp8", draft=generic).worker("draft").is_generic


async def test_speculation_on_branches_gives_the_tokens_of_plain_decoding(target):
    async with local_engine(target, target, kernels=reference, disguise=Branching, kv_cache_dtype="fp8") as local:
        for sampling in ({}, {"temperature": 0.8, "seed": 1}):
            prompt, fields = random_tokens(20), {"max_tokens": 24, "ignore_eos": True, **sampling}
            drafted, plain = await asyncio.gather(
                local.complete(prompt, **fields, speculation={"draft_len": 4}), local.plain(prompt, **fields)
            )
            assert drafted.token_ids == plain.token_ids
            assert drafted.speculation.accepted
        await local.assert_idle(epoch=1)
