"""`--lora` through real workers."""

import json

import pytest
import torch

import outrider
from outrider.training.run import train
from outrider.training.settings import TrainSettings
from tests.support.adapters import peft_logits, save_adapter
from tests.support.local import random_tokens
from tests.support.server import Server
from tests.support.tiny import save_model


def assert_greedy_for_peft(model, adapter, prompt, answer):
    logits = peft_logits(model, adapter, [*prompt, *answer])[len(prompt) - 1 : -1]
    chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 0.02  # a near-tie may go either way


def test_two_ranks_serve_an_adapter_from_a_config_file(tmp_path):
    """DoRA norms whole rows, which ranks split, and the head is untied from the embedding."""
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    targets = ["q_proj", "o_proj", "down_proj", "embed_tokens"]
    adapter = save_adapter(tmp_path / "adapter", model, use_dora=True, target_modules=targets)
    (tmp_path / "config.yaml").write_text(f"lora: {adapter}\ntensor_parallel_size: 2\ndevice: cpu\n")
    prompt = random_tokens(20)
    with (
        Server(model, "--config", tmp_path / "config.yaml") as server,
        outrider.Client(server.wait_ready().grpc) as client,
    ):
        answer = client.generate(prompt, max_tokens=40, temperature=0, ignore_eos=True).token_ids
    assert_greedy_for_peft(model, adapter, prompt, answer)


@pytest.mark.slow
def test_a_head_is_trained_on_the_adapted_models_answers(target, tmp_path):
    adapter, prompts = save_adapter(tmp_path / "adapter", target), tmp_path / "prompts.txt"
    prompts.write_text("the herd\nthe rider\nthe road\n")
    train(TrainSettings(model=target, lora=adapter, prompts=prompts, output=tmp_path / "head", max_tokens=20, epochs=1))
    _, *rows = map(json.loads, (tmp_path / "head" / "answers.jsonl").read_text().splitlines())
    assert len(rows) == 3
    for row in rows:
        assert_greedy_for_peft(target, adapter, row["prompt"], row["answer"])
