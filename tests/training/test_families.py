"""Heads for targets with recurrent layers or sliding windows."""

import json
import random

import pytest
from safetensors.torch import load_file, save_file

from outrider.training.run import train
from outrider.training.settings import TrainSettings
from tests.support.families import save_family
from tests.support.heads import eagle, medusa, save_head
from tests.support.local import local_engine, outcome, random_tokens

LAYERS = {"qwen3_5": ["linear_attention", "full_attention"], "gemma3": ["sliding_attention", "full_attention"]}


def save_target(folder, family, **changes):
    """It has enough layers for the three that EAGLE-3 reads."""
    return save_family(folder / "target", family, num_hidden_layers=6, layer_types=LAYERS[family] * 3, **changes)


@pytest.mark.parametrize(("family", "head"), [("qwen3_5", eagle), ("gemma3", medusa)])
async def test_a_head_leaves_the_tokens_as_they_are(tmp_path, family, head):
    prompt, fields = random_tokens(50), {"max_tokens": 30, "ignore_eos": True}
    async with local_engine(save_target(tmp_path, family), save_head(tmp_path / "head", *head())) as local:
        plain = await local.plain(prompt, **fields)
        drafted = await local.complete(prompt, speculation={"draft_len": 3, "draft_width": 3}, **fields)
        await local.assert_idle(epoch=1)
    assert outcome(drafted) == outcome(plain)
    assert drafted.speculation.drafted > 0
    assert drafted.usage.cached_tokens >= 32


@pytest.fixture
def trained_head(lessons, tmp_path, family, method):
    own = {"model": save_target(tmp_path, family, branch_scale=0.05), "answers": tmp_path / "answers.jsonl"}
    file = tmp_path / "target" / "model.safetensors"  # a head can learn it only if the recurrent layers add little too
    save_file({name: t * (0.05 if "out_proj" in name else 1) for name, t in load_file(file).items()}, file)
    settings = TrainSettings(method=method, output=tmp_path / "head", **lessons | own)
    return settings, train(settings)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", "medusa"])
@pytest.mark.parametrize("family", LAYERS)
async def test_a_served_head_gets_the_acceptance_that_training_measured(trained_head):
    settings, reported = trained_head
    _, *rows = map(json.loads, settings.answers.read_text().splitlines())
    rows = [row for row in rows if len(row["answer"]) > 1]
    random.Random(0).shuffle(rows)
    async with local_engine(settings.model, str(settings.output)) as local:
        fields = {"max_tokens": 40, "speculation": {"draft_len": 3}}
        held_out = enumerate(rows[: len(rows) // 10])
        stats = [(await local.complete(row["prompt"], cache_salt=str(i), **fields)).speculation for i, row in held_out]
    served = 1 + sum(each.accepted for each in stats) / sum(each.rounds for each in stats)
    assert served == pytest.approx(reported.accepted_length, rel=0.05)
    assert served > 1.05
