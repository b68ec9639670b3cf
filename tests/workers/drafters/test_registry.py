"""A new kind of head is one file, such as this one, and one line in the registry."""

from dataclasses import dataclass

import pytest
import torch

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.models.heads.files import dense
from outrider.startup.model_setup import ModelSetup
from outrider.workers.drafters import registry
from outrider.workers.drafters.head import LastStateDrafter
from tests.support.heads import HIDDEN, save_head
from tests.support.local import local_engine
from tests.support.tiny import VOCAB


@dataclass(frozen=True)
class LinearConfig:
    FILES = ("model.safetensors",)
    kv_bytes_per_token = 0

    layers: tuple
    hidden_size: int
    vocab_size: int

    @staticmethod
    def recognises(config, source):
        return config.get("model_type") == "linear_head"

    @staticmethod
    def rename(name):
        return name

    @classmethod
    def read(cls, config, tensors, target):
        head = cls((target.config.layer_count,), target.config.hidden_size, target.config.vocab_size)
        tensors.check(head.shapes())
        return head

    def shapes(self):
        return dense("output", self.vocab_size, self.hidden_size, bias=True)


class LinearDrafter(LastStateDrafter):
    layout = LinearConfig

    @classmethod
    def load(cls, head, context):
        drafter, config = cls(head.config.layers, context.pipeline), head.config
        drafter.output = context.builder(head.tensors()).linear("output", config.vocab_size, config.hidden_size)
        return drafter

    def logits(self, steps):
        return self.output(torch.stack([self.state(draft) for draft, step in steps.items() for _ in step.frontier]))


@pytest.fixture
def head(tmp_path):
    """It always guesses token 9."""
    tensors = {"output.weight": torch.zeros(VOCAB, HIDDEN), "output.bias": 200.0 * (torch.arange(VOCAB) == 9)}
    return save_head(tmp_path, {"model_type": "linear_head"}, tensors)


async def test_a_registered_head_is_recognised_and_drafts(target, head, monkeypatch):
    with pytest.raises(StartupError, match="linear_head"):
        ModelSetup.open(EngineConfig(model=target, draft=head))
    monkeypatch.setattr(registry, "HEADS", [LinearDrafter, *registry.HEADS])
    async with local_engine(target, head) as local:
        completion = await local.complete([5], logit_bias={9: 100}, max_tokens=9, speculation={"draft_len": 3})
    assert (completion.token_ids, completion.speculation.accepted) == ([9] * 9, 6)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, []),
        ({"draft_ngram": True}, ["NgramDrafter"]),
        ({"draft": "ngram", "draft_ngram": True}, ["NgramDrafter"]),
        ({"draft": "lookahead", "draft_ngram": True}, ["NgramDrafter", "LookaheadDrafter"]),
    ],
)
def test_each_drafter_runs_once_and_the_named_one_last(target, flags, expected):
    drafters = ModelSetup.open(EngineConfig(model=target, **flags)).worker("draft").drafters
    assert [drafter.__name__ for drafter in drafters] == ["ExternalDrafter", *expected]
