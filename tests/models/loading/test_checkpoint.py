import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from outrider.errors import StartupError
from outrider.models.config import GenericConfig
from outrider.models.loading.checkpoint import Checkpoint
from tests.support.local import load
from tests.support.tiny import EOS, VOCAB, save_model


@pytest.fixture
def copy(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "copy"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "t5"}, "architecture 't5' is not supported"),
        ({"model_type": "bert"}, "architecture 'bert' is not supported"),
        ({"model_type": "unheard_of"}, "architecture 'unheard_of' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[100, 64\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(copy, changes, named):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        load(str(copy))


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256}
LONGROPE |= {"factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "gelu"}, "the activation 'gelu'"),
        ({"rope_parameters": LONGROPE}, "the rope_type 'longrope'"),
    ],
)
def test_an_option_that_the_native_model_lacks_goes_to_transformers(copy, changes, reason, caplog):
    edit_json(copy / "config.json", **changes)
    assert isinstance(Checkpoint.open(str(copy)).config, GenericConfig)
    assert (
        f"runs on transformers, one request at a time: the native definition does not implement {reason}" in caplog.text
    )


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_a_missing_or_cut_file_is_one_line(copy, file, damage):
    damage(copy / file)
    with pytest.raises(StartupError, match=str(copy)) as error:
        load(str(copy))
    assert "\n" not in str(error.value)


def test_integer_weights_are_refused(copy):
    tensors = load_file(copy / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].char()}, copy / "other")
    (copy / "other").replace(copy / "model.safetensors")
    with pytest.raises(StartupError, match=r"lm_head\.weight is I8"):
        load(str(copy))


def test_every_listed_end_of_sequence_counts(copy):
    edit_json(copy / "generation_config.json", eos_token_id=[5, 6])
    assert Checkpoint.open(str(copy)).eos_token_ids == {EOS, 5, 6}


def test_a_drafter_with_two_ids_swapped_is_refused(copy, target):
    data = json.loads((copy / "tokenizer.json").read_text())
    vocab = data["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (copy / "tokenizer.json").write_text(json.dumps(data))
    with pytest.raises(StartupError, match=f"the id of 'a' is {vocab['a']} in the drafter's and {vocab['b']} in"):
        Checkpoint.open(str(copy)).check_drafts_for(Checkpoint.open(target))


def test_a_drafter_with_a_padded_vocabulary_is_taken(tmp_path, target):
    padded = Checkpoint.open(save_model(tmp_path, vocab_size=VOCAB + 64))
    padded.check_drafts_for(Checkpoint.open(target))
    assert padded.vocab_size == VOCAB


def test_the_digest_follows_the_weights_and_not_the_folder(target, draft, copy):
    assert Checkpoint.open(str(copy)).digest() == Checkpoint.open(target).digest() != Checkpoint.open(draft).digest()
