"""An optional check of EAGLE-3 against the `speculators` package, which needs an environment of its own."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import torch

from tests.support.local import local_engine, random_tokens, spy_on_logits

PYTHON = os.environ.get("SPECULATORS_PYTHON")
PEER = Path(__file__).parents[2] / "support" / "speculators_peer.py"
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 64, "use_sliding_window": True}
CASES = [
    {"layer": {"model_type": "llama", **SLIDING}, "head": {"norm_before_residual": True}},
    {
        "layer": {"model_type": "llama", "attention_bias": True},
        "head": {"norm_before_residual": False, "norm_before_fc": True},
    },
    {
        "layer": {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 300}},
        "head": {"norm_before_residual": True, "fc_norm": True, "norm_output": True, "target_layer_ids": [1, 3, 7]},
    },
]


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="set SPECULATORS_PYTHON to a Python that has the speculators package")
@pytest.mark.parametrize("case", CASES)
async def test_the_same_draft_logits_on_a_checkpoint_that_it_wrote(deep, tmp_path, case):
    prompt, fields = random_tokens(20), {"max_tokens": 24, "ignore_eos": True}
    async with local_engine(deep) as local:
        tokens = [*prompt, *(await local.complete(prompt, **fields)).token_ids]
    arguments = [PEER, deep, tmp_path, json.dumps(case | {"tokens": tokens})]
    peer = await asyncio.create_subprocess_exec(PYTHON, *arguments, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    assert await peer.wait() == 0
    expected = torch.load(tmp_path / "expected.pt")

    async with local_engine(deep, str(tmp_path)) as local:
        # The peer is fed the true tokens at every depth, so our drafts must hold them too.
        pipeline, seen = local.hosts["draft"].worker.pipeline, spy_on_logits(local)
        guess = pipeline.guess

        def true_tokens(logits, sites, *rest):
            [[pick]], [(history, path)] = guess(logits, sites, *rest), sites
            return [[pick._replace(token=tokens[len(history.tokens) + len(path)])]]

        pipeline.guess = true_tokens
        await local.complete(prompt, speculation={"draft_len": 3}, **fields)
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    for known, path, logits in seen:
        torch.testing.assert_close(
            logits[expected["ids"]], expected["logits"][len(path), len(known) - 2], atol=0.01, rtol=0
        )
        assert logits.isfinite().sum() == len(expected["ids"])
