"""Whatever an adapter holds is applied, reported or refused, and all that depends on the target takes it in."""

import codecs
import dataclasses
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoTokenizer

from outrider.config import EngineConfig
from outrider.errors import OutriderError, StartupError
from outrider.kernels.cpu import CpuKernels
from outrider.models.loading import hub
from outrider.models.loading.lora.config import LoraConfig
from outrider.startup.model_setup import ModelSetup
from outrider.training.run import train
from outrider.training.settings import TrainSettings
from outrider.workers.assembly import load_model
from outrider.workers.runtime.files import with_local_files
from tests.support import heads
from tests.support.adapters import CONFIG, TENSORS, load_with_peft, rewrite, save_adapter
from tests.support.local import logits_of, random_tokens
from tests.support.tiny import EOS, TEMPLATE, VOCAB, save_model

QUERY = "base_model.model.model.layers.1.self_attn.q_proj"
EMBEDDING = "base_model.model.model.embed_tokens"
TOKENS = random_tokens(12)


@pytest.fixture(scope="module")
def original(target, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), target, target_modules=["q_proj", "embed_tokens"])


@pytest.fixture
def adapter(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "adapter"))


def open_setup(model, adapter, **flags):
    return ModelSetup.open(EngineConfig(model=str(model), lora=adapter and str(adapter), **flags))


def logits(worker):
    return logits_of(load_model(worker, CpuKernels(1), 4), TOKENS)


def assert_refused(named, action, *arguments, **flags):
    with pytest.raises(StartupError, match=named) as error:
        action(*arguments, **flags)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"peft_type": None}, "has no peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"a_later_scale": 0}, "a_later_scale"),
        *(({"init_lora_weights": init}, "changed the base") for init in ("pissa_niter_4", "OLoRA", "corda", "loftq")),
        ({"init_lora_weights": "later"}, "init_lora_weights is 'later'"),
        ({"r": 8}, r"lora_embedding_A has the shape \[4, 320\].* imply \[8, 320\]$"),
        ({"r": 0}, "its r is not valid"),
        ({"lora_alpha": float("nan")}, "lora_alpha is not valid"),
        ({"use_dora": "false"}, "use_dora is not valid"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern is not valid"),
        ({"rank_pattern": {"q_proj": 0}}, "the rank 0"),
        ({"target_parameters": "weight"}, "target_parameters is not valid"),
        ({"use_dora": True}, "no tensor .*lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save cover lm_head.weight, but it has no tensor"),
        ({"modules_to_save": ["1.mlp"]}, "modules_to_save cover layers.1.mlp.gate_proj.weight"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices name model.embed_tokens, but it has no tensor"),
    ],
)
def test_a_setting_is_refused_by_name(target, adapter, settings, named):
    rewrite(adapter, **settings)
    assert_refused(named, open_setup, target, adapter)


def test_every_key_that_peft_writes_has_been_considered(adapter):
    """A new one in `peft` is refused whenever it is set, until it is looked into."""
    written, refused = json.loads((adapter / CONFIG).read_text()), set()
    for field in dataclasses.fields(peft.LoraConfig):
        try:
            LoraConfig.parse(written | {field.name: {"set": 1}})
        except StartupError as error:
            if str(error).startswith(f"its option {field.name} is not supported"):
                refused.add(field.name)
    assert refused == {
        *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "megatron_config"),
        *("monteclora_config", "use_bdlora", "use_qalora", "velora_config"),
    }


WRONG_TENSORS = {
    "lora_B.weight has values that are NaN": {f"{QUERY}.lora_B.weight": torch.full((64, 4), torch.nan)},
    "lora_B.weight is torch.int8": {f"{QUERY}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)},
    r"lora_A.weight has the shape \[4, 63\]": {f"{QUERY}.lora_A.weight": torch.ones(4, 63)},
    r"lora_A.weight has the shape \[0\]": {f"{QUERY}.lora_A.weight": torch.ones(0)},  # as DeepSpeed can leave it
    "no tensor .*q_proj.lora_B.weight": {f"{QUERY}.lora_B.weight": None},
    "lora_magnitude_vector, which its adapter_config.json": {f"{QUERY}.lora_magnitude_vector": torch.ones(64)},
    "no place for: model.layers.2": {f"{QUERY.replace('.1.', '.2.')}.lora_A.weight": torch.ones(4, 64)},
    "no place for: .*q_proj.base_layer.bias": {f"{QUERY}.base_layer.bias": torch.ones(64)},
    "no place for: .*lora_A.default.weight": {f"{QUERY}.lora_A.default.weight": torch.ones(4, 64)},
    "no place for: score.weight": {"base_model.model.score.weight": torch.ones(2, 64)},
    "base_layer.weight .* vocabulary was resized": {f"{EMBEDDING}.base_layer.weight": torch.ones(VOCAB + 2, 64)},
    "lora_embedding_A .* vocabulary was resized": {f"{EMBEDDING}.lora_embedding_A": torch.ones(4, VOCAB + 2)},
    "two different values for model.embed_tokens.weight": {f"{EMBEDDING}.weight": torch.ones(VOCAB, 64)},
    "adapts one parameter twice": {"layers.1.self_attn.q_proj.lora_A.weight": torch.ones(4, 64)},
    "q_proj.lora_A.weight twice": {"model.layers.1.self_attn.q_proj.lora_A.weight": torch.ones(4, 64)},
    "do not match its target_parameters": {f"{QUERY}.base_layer.lora_A.weight": torch.ones(4, 64)},
    "trainable_token_indices name no": {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": torch.ones(1, 64)},
}


@pytest.mark.parametrize("named", WRONG_TENSORS)
def test_a_tensor_is_refused_by_name(target, adapter, named):
    rewrite(adapter, lambda old: {name: t for name, t in (old | WRONG_TENSORS[named]).items() if t is not None})
    assert_refused(named, open_setup, target, adapter)


def test_a_lora_bias_needs_a_bias_to_go_into(target, tmp_path):
    assert_refused("has no bias", open_setup, target, save_adapter(tmp_path, target, lora_bias=True))


def test_a_merge_that_overflows_is_refused(adapter, tmp_path):
    rewrite(adapter, lora_alpha=1e9)
    setup = open_setup(save_model(tmp_path / "half", dtype=torch.float16), adapter)
    assert_refused("embed_tokens.weight is not finite as torch.float16", logits, setup.worker("target"))


def test_what_is_no_adapter_is_named(target, adapter, tmp_path):
    assert_refused("has no adapter_config.json, so it is not a PEFT adapter", open_setup, target, target)
    assert_refused("but its folder adapter is one", open_setup, target, tmp_path)
    assert_refused("give the folder that holds the adapter's files", open_setup, target, adapter / TENSORS)
    assert_refused("--lora is empty", open_setup, target, "")
    rewrite(adapter, lambda _: {})
    assert_refused("has no tensor for the language model", open_setup, target, adapter)
    (adapter / TENSORS).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(f"cannot read {TENSORS}", open_setup, target, adapter)
    (adapter / TENSORS).unlink()
    assert_refused(f"has no {TENSORS} or adapter_model.bin", open_setup, target, adapter)


def test_an_adapter_as_the_model_is_answered_with_the_command(target, adapter):
    assert_refused(f"`outrider serve {target} --lora {adapter}`", open_setup, adapter, None)


def test_a_model_on_transformers_takes_no_adapter(adapter, tmp_path):
    model = save_model(tmp_path / "gpt2", "gpt2")
    assert_refused("--lora needs a native model, and .* runs on transformers: .*gpt2", open_setup, model, adapter)


def test_a_config_from_an_early_peft_with_a_byte_order_mark(target, adapter, original, caplog):
    early = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "enable_lora": None, "merge_weights": False}
    (adapter / CONFIG).write_bytes(codecs.BOM_UTF8 + json.dumps(early).encode())
    assert logits(open_setup(target, adapter).worker("target")).equal(
        logits(open_setup(target, original).worker("target"))
    )
    assert not caplog.text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"base_model_name_or_path": "some/other"}, "it was trained on some/other"),
        ({"target_modules": ["q_proj"]}, "leaves out model.embed_tokens"),
        ({"exclude_modules": r".*\.1\..*"}, "leaves out model.layers.1.self_attn.q_proj"),
        ({"layers_to_transform": [1]}, "leaves out model.layers.0.self_attn.q_proj"),
        ({"target_modules": ["q_proj", "embed_tokens", "1.mlp.up_proj"]}, "no tensors for model.layers.1.mlp.up_proj"),
    ],
)
def test_a_doubtful_setting_is_reported(target, adapter, settings, warning, caplog):
    rewrite(adapter, **settings)
    open_setup(target, adapter)
    assert warning in caplog.text


def test_its_tokenizer_and_chat_template_are_used(target, draft, adapter, caplog):
    own = AutoTokenizer.from_pretrained(target)
    own.chat_template, own.eos_token = "new " + TEMPLATE, "<|start|>"
    own.add_special_tokens({"pad_token": "[PAD]"})  # as many recipes do, without a row for it
    own.save_pretrained(adapter)
    setup = open_setup(target, adapter, draft=draft)
    assert setup.target.tokenizer.chat_template == own.chat_template
    assert (setup.target.eos_token_ids, len(setup.vocabulary)) == ({EOS, own.eos_token_id}, VOCAB)
    assert "other tokens than the model's, such as '[PAD]'" in caplog.text
    assert open_setup(target, adapter, chat_template=TEMPLATE).target.tokenizer.chat_template == TEMPLATE

    (adapter / "tokenizer.json").unlink()
    (adapter / "generation_config.json").write_text("{}")
    assert open_setup(target, adapter).target.tokenizer.chat_template == own.chat_template
    assert "not used: generation_config.json, tokenizer_config.json" in caplog.text


def test_the_fingerprint_goes_by_the_adapters_contents(target, adapter, original):
    def fingerprint(lora):
        return open_setup(target, lora).served(64, "cpu").fingerprint

    seen = [fingerprint(None), fingerprint(adapter)]
    assert fingerprint(original) == seen[1]
    rewrite(adapter, lora_alpha=7)
    seen.append(fingerprint(adapter))
    rewrite(adapter, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert len({*seen, fingerprint(adapter)}) == 4


def test_a_draft_model_stays_as_it_is_and_a_head_borrows_merged_weights(target, adapter, tmp_path):
    setup, plain = open_setup(target, adapter, draft=target), logits(open_setup(target, None).worker("target"))
    assert logits(setup.worker("draft")).equal(plain)
    assert not logits(setup.worker("target")).equal(plain)

    head = heads.save_head(tmp_path / "head", *heads.medusa())
    merged = load_with_peft(target, adapter).merge_and_unload().get_input_embeddings().weight
    torch.testing.assert_close(open_setup(target, adapter, draft=head).draft.target.embedding(), merged)


def test_training_does_not_reuse_the_base_models_answers(target, adapter, tmp_path):
    header = {"format": 1, "target": open_setup(target, None).target_digest(), "max_tokens": 256}
    (tmp_path / "answers.jsonl").write_text(json.dumps(header) + "\n")
    (tmp_path / "prompts.txt").write_text("the herd\n")
    with pytest.raises(OutriderError, match="holds answers for another target"):
        train(TrainSettings(model=target, lora=str(adapter), prompts=tmp_path / "prompts.txt", output=tmp_path))


def test_a_worker_refuses_an_adapter_that_has_changed(target, adapter):
    worker = open_setup(target, adapter).worker("target")
    rewrite(adapter, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert_refused("is not the one that the server opened", logits, worker)


class FolderHub:
    """Serves folders as repositories, into a cache that can be changed for another host's."""

    def __init__(self, repositories, cache, monkeypatch):
        self.repositories, self.cache, self.downloads = repositories, cache, []
        monkeypatch.setattr(hub, "snapshot_download", self.snapshot)
        monkeypatch.setattr(hub, "hf_hub_download", self.download)
        monkeypatch.setattr(hub, "list_repo_files", self.files)

    def files(self, name, **_):
        return [path.name for path in Path(self.repositories[name]).iterdir()]

    def snapshot(self, name, **_):
        folder = self.cache / name / "c0ffee"
        shutil.copytree(
            self.repositories[name], folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        return folder

    def download(self, name, file, revision):
        self.downloads.append(file)
        shutil.copy(Path(self.repositories[name], file), self.cache / name / revision)


@pytest.fixture
def folder_hub(target, adapter, tmp_path, monkeypatch):
    return FolderHub({"some/model": target, "some/adapter": adapter}, tmp_path / "cache", monkeypatch)


def test_a_misfit_is_refused_before_the_model_is_downloaded(folder_hub, adapter):
    rewrite(adapter, lambda tensors: tensors | {f"{QUERY}.lora_A.weight": torch.ones(4, 63)})
    assert_refused("has the shape", open_setup, "some/model", "some/adapter")
    assert folder_hub.downloads == [TENSORS]


def test_each_host_of_a_cluster_downloads_the_adapter(folder_hub, target, adapter, tmp_path, caplog):
    rewrite(adapter, base_model_name_or_path="/cache/models--some--Model/snapshots/c0ffee", revision="v2")
    worker = open_setup("some/model", "some/adapter", ray_address="auto").worker("target")
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "it was trained on the revision v2 of some/model; see --revision"
    ]
    shutil.rmtree(folder_hub.cache)
    folder_hub.cache = tmp_path / "another host"
    assert logits(with_local_files(worker)).equal(logits(open_setup(target, adapter).worker("target")))
