"""Whatever a checkpoint holds is used, refused by name, or known to change nothing: on both back ends."""

import codecs
import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.kernels.cpu import CpuKernels
from outrider.models.config import GenericConfig
from outrider.models.loading import hub
from outrider.models.loading.checkpoint import Checkpoint
from outrider.startup.model_setup import ModelSetup
from outrider.training.run import train
from outrider.training.settings import TrainSettings
from outrider.workers.assembly import load_model
from tests.support.local import local_engine, logits_of, random_tokens
from tests.support.tiny import EOS, TEMPLATE, VOCAB, save_model, tokenizer

MODELS = {
    "native": ("llama", {}),
    "generic": ("gemma2", {"head_dim": 16}),
    "biased": ("llama", {"attention_bias": True}),
    "sharded native": ("llama", {"shard": "150KB"}),
    "sharded generic": ("gemma2", {"head_dim": 16, "shard": "150KB"}),
    "tied native": ("llama", {"tie_word_embeddings": True}),
    "tied generic": ("gemma2", {"head_dim": 16, "tie_word_embeddings": True}),
    "experts": ("phimoe", {"num_local_experts": 3}),
    "gpt2": ("gpt2", {}),
}
INDEX = "model.safetensors.index.json"
UP, QUERY = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.q_proj"
TOKENS = random_tokens(12)
both = pytest.mark.parametrize("kind", ["native", "generic"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda kind: save_model(tmp_path_factory.mktemp("m"), MODELS[kind][0], **MODELS[kind][1]))


@pytest.fixture
def kind():
    return "native"


@pytest.fixture
def folder(original, kind, tmp_path):
    return Path(shutil.copytree(original(kind), tmp_path / "model"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes, file="model.safetensors"):
    """None removes a tensor."""
    tensors = load_file(folder / file) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / file)


def open_setup(model, **flags):
    return ModelSetup.open(EngineConfig(model=str(model), **flags))


def start(model):
    return load_model(open_setup(model).worker("target"), CpuKernels(1), 4)


def assert_refused(named, action, *arguments, **flags):
    with pytest.raises(StartupError, match=named) as error:
        action(*arguments, **flags)
    assert "\n" not in str(error.value)


def assert_logits(model, reference):
    expected = AutoModelForCausalLM.from_pretrained(reference)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_of(model, TOKENS), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "gpt2"])  # which is saved with Llama's keys
def test_a_sound_checkpoint_draws_no_warning_but_that_it_is_not_native(folder, caplog):
    abilities = start(folder).abilities()
    assert not abilities.warnings
    expected = [True] if abilities.runs_on == "transformers" else []
    assert [message.endswith("is not a native architecture") for message in caplog.messages] == expected


ONES = torch.ones(100, 64)
WRONG_TENSORS = {
    "up_proj.weight is F8_E4M3": {f"{UP}.weight": ONES.to(torch.float8_e4m3fn)},
    "up_proj.weight is I8": {f"{UP}.weight": ONES.char()},
    "weight_scale belongs to quantised weights": {f"{UP}.weight_scale": torch.ones(1)},
    "lora_A.weight belongs to a LoRA adapter": {f"{UP}.lora_A.weight": torch.ones(4, 64)},
    "does not use: .*k_scale": {"model.layers.0.self_attn.k_scale": torch.ones(1)},
    "does not use: .*q_proj.bias": {f"{QUERY}.bias": torch.ones(64)},
    "does not use: lm_head.bias": {"lm_head.bias": torch.ones(VOCAB)},
    "does not use: score.weight": {"score.weight": torch.ones(2, 64)},
    "does not use: model.layers.2": {"model.layers.2.mlp.up_proj.weight": ONES},
    f"no tensor {UP}.weight": {f"{UP}.weight": None},
    "no tensor lm_head.weight": {"lm_head.weight": None},
    r"up_proj.weight has the shape \[64, 100\]": {f"{UP}.weight": torch.ones(64, 100)},
    "(does not use: |same parameter|: )layers.1.mlp.up_proj.weight": {"layers.1.mlp.up_proj.weight": ONES},
}


@both
@pytest.mark.parametrize("named", WRONG_TENSORS)
def test_a_wrong_tensor_is_named(folder, kind, named):
    edit_tensors(folder, WRONG_TENSORS[named])
    assert_refused(named, open_setup if kind == "native" else start, folder)  # the former starts no worker


@both
def test_a_worker_checks_weights_that_the_coordinator_never_saw(folder):
    worker = open_setup(folder).worker("target")
    edit_tensors(folder, {f"{UP}.weight_scale": torch.ones(1)})
    assert_refused("weight_scale", load_model, worker, CpuKernels(1), 4)


@pytest.mark.parametrize("kind", ["biased"])
def test_a_bias_that_the_config_announces_must_be_there(folder):
    edit_tensors(folder, {"model.layers.1.self_attn.o_proj.bias": None})
    assert_refused("no tensor model.layers.1.self_attn.o_proj.bias", open_setup, folder)


@pytest.mark.parametrize("kind", ["experts"])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"1.w1": None}, r"no tensor .*experts\.1\.w1\.weight"),
        ({"2.w1": None, "2.w2": None, "2.w3": None}, r"experts.* has the shape \[2, "),
        ({"2.w1": None, "3.w1": ONES}, r"no tensor .*experts\.2\.w1\.weight"),
        ({"2.w1": torch.ones(99, 64)}, "experts, differ in shape"),
    ],
)
def test_experts_must_be_complete(folder, changes, named):
    edit_tensors(folder, {f"model.layers.0.block_sparse_moe.experts.{n}.weight": t for n, t in changes.items()})
    assert_refused(named, start, folder)


def test_integers_are_not_cast_into_a_parameter_of_any_name(tmp_path):
    save_model(tmp_path, "mamba", state_size=8)
    edit_tensors(tmp_path, {"backbone.layers.0.mixer.D": torch.ones(100).char()})
    assert_refused("mixer.D is I8", start, tmp_path)


@both
@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", None),
        (f"{QUERY}.bias", None),  # of zeros
        ("vision_tower.blocks.0.weight", "vision and audio encoders are not used"),
        ("mtp.fc.weight", "multi-token prediction layers are not used"),
        ("model.layers.2.eh_proj.weight", "multi-token prediction layers are not used"),
        ("v_head.summary.weight", "heads for other tasks are not used"),
    ],
)
def test_a_tensor_that_changes_nothing_is_left_unused(original, kind, folder, name, warning):
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    edit_tensors(folder, {name: torch.zeros(64) if name.endswith("bias") else torch.ones(8)})
    model = start(folder)
    assert_logits(model, original(kind))
    assert [warning in text for text in model.abilities().warnings] == ([True] if warning else [])


@pytest.mark.parametrize("kind", ["gpt2"])
def test_the_saved_masks_of_gpt2_are_left_unused(original, folder):
    masks = {"bias": torch.ones(1, 1, 8, 8).tril().bool(), "masked_bias": torch.tensor(-1e4)}
    edit_tensors(folder, {f"transformer.h.0.attn.{name}": mask for name, mask in masks.items()})
    assert_logits(start(folder), original("gpt2"))


@pytest.mark.parametrize("kind", ["tied native", "tied generic"])
@pytest.mark.parametrize("factor", [1, -1])
def test_a_stored_head_is_used_although_tied_and_reported_if_it_differs(original, kind, folder, factor):
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"lm_head.weight": factor * embedding})
    model = start(folder)
    torch.testing.assert_close(logits_of(model, TOKENS), factor * logits_of(start(original(kind)), TOKENS))
    assert any("lm_head.weight differs" in text for text in model.abilities().warnings) == (factor != 1)


async def test_what_is_left_unused_reaches_the_log(folder, caplog):
    edit_tensors(folder, {"mtp.fc.weight": ONES})
    async with local_engine(str(folder)):
        assert "not used (such as mtp.fc.weight)" in caplog.text


def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": VOCAB, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": 7}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert_logits(start(tmp_path), tmp_path)
    assert Checkpoint.open(str(tmp_path)).eos_token_ids == {EOS, 7}


def test_layers_may_differ_in_their_heads(tmp_path):
    options = {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": VOCAB}
    options |= {"hidden_activation": "relu"}  # so that it runs on transformers
    save_model(tmp_path, "gemma4_text", layer_types=["sliding_attention", "full_attention"], **options)
    assert_logits(start(tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ["sharded native", "sharded generic"])
class TestShards:
    def test_a_tensor_in_two_shards_must_be_the_same_in_both(self, original, kind, folder):
        files = json.loads((folder / INDEX).read_text())["weight_map"]
        name = "model.norm.weight"
        other, norm = min(set(files.values()) - {files[name]}), load_file(folder / files[name])[name]
        edit_tensors(folder, {name: norm}, other)
        assert_logits(start(folder), original(kind))
        edit_tensors(folder, {name: norm + 1}, other)
        assert_refused(f"{name} has different values in", open_setup, folder)

    def test_a_listed_tensor_must_be_in_a_shard(self, folder):
        files = json.loads((folder / INDEX).read_text())["weight_map"]
        edit_json(folder / INDEX, weight_map=files | {f"{QUERY}.bias": files["lm_head.weight"]})
        assert_refused(f"lists {QUERY}.bias .* but no shard has", open_setup, folder)

    def test_a_whole_file_beside_the_shards_is_ambiguous(self, original, folder):
        shutil.copy(Path(original("native")) / "model.safetensors", folder)
        assert_refused("both model.safetensors and", open_setup, folder)

    @pytest.mark.parametrize("text", ["", "[]", '{"weight_map": {}}'])
    def test_a_damaged_index_is_named(self, folder, text):
        (folder / INDEX).write_text(text)
        assert_refused(INDEX, open_setup, folder)

    def test_a_cut_shard_is_named(self, folder):
        shard = max(folder.glob("model-*"))
        shard.write_bytes(shard.read_bytes()[:-1])
        assert_refused(shard.name, open_setup, folder)


@pytest.mark.parametrize(("file", "reported"), [("consolidated.safetensors", False), ("extra.safetensors", True)])
def test_a_stray_file_is_reported_unless_it_is_mistrals_copy(folder, file, reported, caplog):
    save_file({"output.weight": ONES}, folder / file)
    open_setup(folder)
    assert (file in caplog.text) == reported


FORMATS = {
    "base and adapter": (True, ["adapter_config.json", "adapter_model.safetensors"], "LoRA"),
    "adapter": (False, ["adapter_config.json", "adapter_model.bin"], "LoRA"),
    "ModelOpt": (True, ["hf_quant_config.json"], "quantised .*hf_quant_config.json"),
    "GPTQ": (True, ["quantize_config.json"], "quantised .*quantize_config.json"),
    "GGUF": (False, ["model-Q4_K_M.gguf"], "GGUF format"),
    "GGUF and config": (False, ["config.json", "Q8_0/model-00001-of-00002.gguf"], "GGUF format"),
    "nothing": (False, ["README.md"], "has no config.json"),
}


@pytest.mark.parametrize("layout", FORMATS)
def test_another_format_is_named_as_target_as_drafter_and_for_training(target, tmp_path, layout):
    has_base, files, named = FORMATS[layout]
    folder, prompts = tmp_path / "model", tmp_path / "prompts.jsonl"
    if has_base:
        shutil.copytree(target, folder)
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("{}")
    prompts.write_text('{"prompt": "the herd"}\n')
    assert_refused(named, open_setup, folder)
    assert_refused(named, open_setup, target, draft=str(folder))
    assert_refused(named, train, TrainSettings(model=str(folder), prompts=prompts, output=tmp_path / "head"))


def test_a_file_is_not_taken_for_a_hub_name(folder):
    (folder / "model.gguf").write_bytes(b"GGUF")
    assert_refused("GGUF format", open_setup, folder / "model.gguf")
    assert_refused("GGUF format", open_setup, "some/model-GGUF:Q4_K_M")
    assert_refused("is a file: give the folder", open_setup, folder / "model.safetensors")
    assert open_setup(folder).target.folder == folder  # beside safetensors, it is only another copy


@pytest.mark.parametrize(
    ("listed", "index", "named"),
    [
        (["Q4_0/model.gguf"], None, "GGUF format"),
        (["pytorch_model.bin"], None, "must be in model.safetensors .* pytorch_model.bin"),
        (["model.safetensors", "adapter_model.safetensors"], None, "LoRA"),
        (["model-1.safetensors"], {f"{UP}.qweight": "model-1.safetensors"}, "qweight belongs to quantised"),
    ],
)
def test_a_repository_is_refused_before_its_weights_are_downloaded(folder, monkeypatch, listed, index, named):
    (folder / "model.safetensors").unlink()
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: folder)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["config.json", *listed])
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: pytest.fail("a download began"))
    assert_refused(named, open_setup, "some/model")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("native", {"compression_config": {"quant_method": "compressed-tensors"}}, "compression_config"),
        ("generic", {"quantization": {"bits": 4}}, "quantization"),
        ("generic", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, r"quantization_config \(fp8"),
        ("native", {"is_causal": False}, "is_causal"),
        ("generic", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("generic", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("native", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("native", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("native", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}}, "both rope_scaling and"),
        ("native", {"num_hidden_layers": 1}, "does not use: model.layers.1"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert_refused(named, open_setup, folder)


@pytest.mark.parametrize(
    ("kind", "key"),
    [("native", "sliding_window"), ("native", "rope_theta"), ("native", "scale_emb"), ("generic", "scale_emb")],
)
def test_an_option_that_the_architecture_lacks_is_reported(folder, key, caplog):
    edit_json(folder / "config.json", rope_interleaved=False, unsloth_fixed=True, **{key: 12})
    open_setup(folder)
    assert [message.split(": ")[-1] for message in caplog.messages if "model lacks" in message] == [key]


def test_a_checkpoints_own_code_is_run_or_reported(folder, caplog):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert isinstance(open_setup(folder, trust_remote_code=True).target.config, GenericConfig)
    assert not caplog.text
    open_setup(folder)
    assert "its own code needs --trust-remote-code" in caplog.text


def test_generation_settings_that_are_not_applied_are_reported(folder, caplog):
    dropped = {"do_sample": False, "suppress_tokens": [5], "num_beams": 2, "forced_eos_token_id": 3}
    edit_json(folder / "generation_config.json", top_k=5, typical_p=1.0, **dropped)
    assert open_setup(folder).defaults.top_k == 5
    assert [message.split(": ")[-1] for message in caplog.messages] == [", ".join(dropped)]


def test_an_end_of_sequence_that_is_no_id_is_refused(folder):
    edit_json(folder / "generation_config.json", eos_token_id="<|end|>")
    assert_refused("eos_token_id .* must be token ids", open_setup, folder)


def add_bom(path):
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def test_a_byte_order_mark_is_no_part_of_a_template_or_of_the_defaults(folder):
    edit_json(folder / "generation_config.json", top_k=5)
    add_bom(folder / "chat_template.jinja")
    add_bom(folder / "generation_config.json")
    setup = open_setup(folder)
    assert (setup.target.tokenizer.chat_template, setup.defaults.top_k) == (TEMPLATE, 5)


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "tokenizer.json", INDEX])
def test_a_byte_order_mark_that_transformers_cannot_read_is_named(folder, file):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "model.safetensors"}}))
    add_bom(folder / file)
    assert_refused(f"{file} starts with a byte order mark", open_setup, folder)


def test_a_tokenizer_class_that_does_not_follow_its_file_is_overruled(folder, caplog):
    text = "the rider, it's 12345\n\n    ahead"
    expected = open_setup(folder).target.tokenizer.encode(text)
    data = json.loads((folder / "tokenizer.json").read_text())
    edit_json(folder / "tokenizer.json", model=data["model"] | {"vocab": data["model"]["vocab"] | {"<unk>": VOCAB}})
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    setup = open_setup(folder)
    assert setup.target.tokenizer.encode(text, add_special_tokens=False) == expected
    assert setup.vocabulary.spell(expected) == text.encode()
    assert "GemmaTokenizer, which does not follow its tokenizer.json" in caplog.text


def test_ids_after_a_gap_in_the_vocabulary_can_be_drawn(tmp_path):
    save_model(tmp_path, vocab_size=VOCAB + 64)
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    edit_json(tmp_path / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"far": VOCAB + 9}})
    vocabulary = open_setup(tmp_path).vocabulary
    assert vocabulary.text(VOCAB + 9) == b"far"
    assert vocabulary.control >= set(range(VOCAB, VOCAB + 9))
