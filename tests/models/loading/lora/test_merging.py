"""A model with `--lora` gives the logits that `peft` does."""

import functools
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.kernels.cpu import CpuKernels
from outrider.models.loading.lora.adapter import MergedWeights
from outrider.startup.model_setup import ModelSetup
from outrider.workers.assembly import load_model
from tests.support.adapters import load_with_peft, peft_logits, rewrite, save_adapter
from tests.support.families import FAMILIES, save_family
from tests.support.local import logits_of, random_tokens
from tests.support.tiny import save_model, tokenizer

TOKENS = [3, 7, *random_tokens(28)]
LLAMAS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "bfloat16": {"dtype": torch.bfloat16, "shard": "40KB"},
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def save(kind, **changes):
        folder = tmp_path_factory.mktemp(kind)
        return save_model(folder, **LLAMAS[kind]) if kind in LLAMAS else save_family(folder, kind, **changes)

    return save


def served_logits(model, adapter, **flags):
    setup = ModelSetup.open(EngineConfig(model=str(model), lora=adapter and str(adapter), **flags))
    return logits_of(load_model(setup.worker("target"), CpuKernels(1), 4), TOKENS)


def assert_logits(model, adapter, expected):
    torch.testing.assert_close(served_logits(model, adapter), expected, atol=0.02, rtol=0)  # KV is in 16 bits
    assert (served_logits(model, None) - expected).abs().max() > 0.1


BOTH_ENDS = ["embed_tokens", "lm_head"]
OPTIONS = {
    "all linear": ("plain", {}),
    "a regex": ("plain", {"target_modules": r".*\.1\.self_attn\.[qv]_proj"}),
    "some layers": (
        "plain",
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1, "exclude_modules": ["mlp.up_proj"]},
    ),
    "patterns": (
        "plain",
        {
            "rank_pattern": {"^model.layers.0.self_attn.q_proj": 2, "q_proj": 7, "proj": 1},
            "alpha_pattern": {r"1\.mlp\..*": 17.5, "v_proj": 1},
        },
    ),
    "rslora": ("plain", {"use_rslora": True, "rank_pattern": {"o_proj": 9}}),
    "dora": ("biased", {"use_dora": True}),
    "dora at both ends": ("tied", {"use_dora": True, "target_modules": BOTH_ENDS}),
    "fan_in_fan_out": ("plain", {"fan_in_fan_out": True}),
    "lora_bias": ("biased", {"lora_bias": True}),
    "all biases": ("biased", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]}),
    "its own biases": ("biased", {"bias": "lora_only", "target_modules": ["v_proj", "down_proj"]}),
    "another init": ("plain", {"init_lora_weights": "orthogonal"}),
    "a frozen B": ("plain", {"init_lora_weights": "mica"}),
    "a weight as a parameter": ("plain", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    "both ends": ("plain", {"target_modules": BOTH_ENDS}),
    "tied, both ends": ("tied", {"target_modules": BOTH_ENDS}),
    "tied, the embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied, the head": ("tied", {"target_modules": ["lm_head"], "saving": {"save_embedding_layers": False}}),
    "kept tied": ("tied", {"target_modules": BOTH_ENDS, "ensure_weight_tying": True}),
    "saved modules": ("plain", {"modules_to_save": [*BOTH_ENDS, "input_layernorm", "1.mlp"]}),
    "tied, a saved embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied, a saved head": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved and kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved twice over": ("tied", {"modules_to_save": ["lm_head"], "saving": {"save_embedding_layers": True}}),
    "tokens": ("plain", {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}}),
    "tied tokens": ("tied", {"trainable_token_indices": [7, 3]}),
    "tied tokens, saved whole": (
        "tied",
        {"trainable_token_indices": [7, 3], "saving": {"save_embedding_layers": True}},
    ),
    "a saved module that the model lacks": ("plain", {"modules_to_save": ["score"]}),
    "a pickle": ("plain", {"saving": {"safe_serialization": False}}),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_each_option_is_applied_as_by_peft(base, tmp_path, case, caplog):
    kind, options = OPTIONS[case]
    adapter = save_adapter(tmp_path, base(kind), **options)
    if "fan_in_fan_out" in options:  # peft has turned it off before saving
        rewrite(adapter, fan_in_fan_out=True)
    assert_logits(base(kind), adapter, peft_logits(base(kind), adapter, TOKENS))
    assert not [record for record in caplog.records if record.name.startswith("outrider")]


@pytest.mark.parametrize("stored_head", [False, True])
def test_a_saved_embedding_layer_overwrites_the_head_that_is_tied_to_it(base, tmp_path, stored_head):
    model = Path(shutil.copytree(base("tied"), tmp_path / "model"))
    if stored_head:
        tensors = load_file(model / "model.safetensors")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, model / "model.safetensors", {"format": "pt"})
    adapter = save_adapter(tmp_path / "adapter", model, target_modules=["embed_tokens"])
    rewrite(adapter, lambda tensors: {name: t.flip(0) if "base_layer" in name else t for name, t in tensors.items()})
    assert_logits(model, adapter, peft_logits(model, adapter, TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_all_linear_adapter_on_each_family(base, tmp_path, family, caplog):
    adapter = save_adapter(tmp_path, base(family), modules_to_save=["norm"])
    assert_logits(base(family), adapter, peft_logits(base(family), adapter, TOKENS))
    assert "has no tensors for" not in caplog.text


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("granitemoe", [*EXPERTS, "router.weight"]),
        ("mixtral", EXPERTS[1:]),
        ("qwen3_moe", EXPERTS[:1]),
        ("gpt_oss", [*EXPERTS, "experts.down_proj_bias", "router.weight"]),
        ("qwen3_5_moe", [*EXPERTS, "mlp.gate.weight"]),
        ("gemma4_moe", EXPERTS),
    ],
)
def test_fused_experts(base, tmp_path, family, parameters):
    patterns = {"rank_pattern": {"gate_up_proj": 3}, "alpha_pattern": {"down_proj": 20}}
    adapter = save_adapter(tmp_path, base(family), target_modules=[], target_parameters=parameters, **patterns)
    assert_logits(base(family), adapter, peft_logits(base(family), adapter, TOKENS))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_embeddings_that_are_scaled(base, tmp_path, family):
    adapter = save_adapter(tmp_path, base(family), target_modules=r".*embed_tokens.*")
    assert_logits(base(family), adapter, peft_logits(base(family), adapter, TOKENS))


def swap_axes(tensors, experts=6):
    """The same change to the weights, with A for the axis of the fused experts that B was for."""
    swapped = {}
    for name in (name for name in tensors if "lora_A" in name):
        a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
        swapped[name] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
        swapped[name.replace("lora_A", "lora_B")] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)
    return swapped


@pytest.mark.parametrize(
    ("family", "inner", "parameters", "version", "is_swapped"),
    [
        ("granitemoe", 32, EXPERTS, "0.22.0", True),  # the shape of down_proj settles it
        ("granitemoe", 32, EXPERTS[:1], None, True),
        ("granitemoe", 32, EXPERTS[:1], "0.19.0", True),
        ("granitemoe", 32, EXPERTS[:1], "0.19.1", False),
        ("gpt_oss", 64, EXPERTS[1:], "0.18.1", False),
        ("gpt_oss", 64, EXPERTS[1:], "0.19.0", True),
        ("gpt_oss", 64, EXPERTS[1:], "0.19.1", False),
    ],
)
def test_square_experts_from_any_version_of_peft(base, tmp_path, family, inner, parameters, version, is_swapped):
    model = base(family, intermediate_size=inner)
    adapter = save_adapter(tmp_path, model, target_modules=[], target_parameters=parameters)
    expected = peft_logits(model, adapter, TOKENS)
    rewrite(adapter, swap_axes if is_swapped else dict, peft_version=version)
    assert_logits(model, adapter, expected)
    if len(parameters) == 1:
        rewrite(adapter, peft_version="0.18.2.dev0@abc")
        with pytest.raises(StartupError, match=r"peft_version .*dev0@abc does not tell"):
            served_logits(model, adapter)


def test_granites_experts_under_their_stored_names(base, tmp_path):
    model = base("granitemoe")
    adapter = save_adapter(tmp_path, model, target_modules=[], target_parameters=[*EXPERTS, "router.weight"])
    expected = peft_logits(model, adapter, TOKENS)

    def rename(name):
        name = name.replace("experts.base_layer", "input_linear").replace("experts", "output_linear")
        return name.replace("router", "router.layer")

    settings = {"target_parameters": ["input_linear.weight", "output_linear.weight"], "target_modules": ["layer"]}
    rewrite(adapter, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}, **settings)
    assert_logits(model, adapter, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_experts_that_were_adapted_one_by_one(base, tmp_path, fused):
    """As under transformers 4. `peft` converts such an adapter as it loads it."""
    model, adapter = base("mixtral"), save_adapter(tmp_path / "adapter", base("mixtral"), target_modules=["q_proj"])
    factors = {}
    for name, weight in load_file(Path(model) / "model.safetensors").items():
        if module := re.fullmatch(r"(.*\.w[123])\.weight", name):
            factors[f"base_model.model.{module[1]}.lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1])
            factors[f"base_model.model.{module[1]}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 4)
    rewrite(adapter, lambda _: factors, target_modules=["w1", "w2", "w3"], target_parameters=None)
    expected = peft_logits(model, adapter, TOKENS)
    if fused:
        model = shutil.copytree(model, tmp_path / "fused")
        AutoModelForCausalLM.from_pretrained(base("mixtral")).save_pretrained(model, save_original_format=False)
        assert "model.layers.0.mlp.experts.down_proj" in load_file(model / "model.safetensors")
    assert_logits(model, adapter, expected)


@pytest.fixture(scope="module")
def multimodal(base, tmp_path_factory):
    """A tied Gemma 3 with and without a vision tower. The former is stored under language_model.model."""
    text_only, folder = base("gemma3", tie_word_embeddings=True), tmp_path_factory.mktemp("multimodal")
    text = AutoModelForCausalLM.from_pretrained(text_only)
    text.config.final_logit_softcapping = None  # which the multimodal class does not apply
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    config = AutoConfig.for_model(
        "gemma3", text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    for model, name in ((text, "text"), (whole, "whole")):
        model.save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize("trained_on", ["text", "whole"])
def test_an_adapter_fits_both_forms_of_a_multimodal_model(multimodal, tmp_path, trained_on, caplog):
    loader = AutoModelForImageTextToText if trained_on == "whole" else AutoModelForCausalLM
    targets = ["q_proj", "down_proj", "embed_tokens"]
    adapter = save_adapter(tmp_path, multimodal / trained_on, loader=loader, target_modules=targets)
    expected = peft_logits(multimodal / trained_on, adapter, TOKENS, loader)
    for served in ("text", "whole"):
        assert_logits(multimodal / served, adapter, expected)
    assert bool(re.search("tensors are for parts that are not served.*vision_tower", caplog.text)) == (
        trained_on == "whole"
    )
    if trained_on == "whole":  # as transformers 4 named them

        def rename(name):
            return name.replace("model.language_model.", "language_model.model.")

        rewrite(adapter, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
        assert_logits(multimodal / "text", adapter, expected)


def test_16_bit_weights_are_rounded_as_by_pefts_merge(base, tmp_path):
    adapter = save_adapter(tmp_path, base("bfloat16"))
    setup = ModelSetup.open(EngineConfig(model=base("bfloat16"), lora=adapter))
    weights = MergedWeights(setup.target.folder, setup.adapter)
    merged = load_with_peft(base("bfloat16"), adapter, dtype=torch.bfloat16).merge_and_unload().state_dict()
    assert set(weights.names) == set(merged)
    for name, expected in merged.items():
        actual = weights.read(name, *expected.shape)
        torch.testing.assert_close(actual, expected, atol=1e-7, rtol=2**-7)
        assert (actual != expected).float().mean() < 1e-3  # float32 sums in another order can tip a rounding


def test_int8_quantises_the_merged_weights(base, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", base("plain"))
    load_with_peft(base("plain"), adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer().save_pretrained(tmp_path / "merged")
    actual = served_logits(base("plain"), adapter, quantization="int8")
    torch.testing.assert_close(actual, served_logits(tmp_path / "merged", None, quantization="int8"), atol=0.01, rtol=0)
    assert (actual - served_logits(base("plain"), adapter)).abs().max() > 0.02
