"""The forms in which these families' checkpoints come, and what happens to an option or tensor that has no place."""

import copy
import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.kernels.reference import ReferenceKernels
from outrider.models.architectures import ARCHITECTURES, native_config
from outrider.models.architectures.options import NotNativeError
from outrider.models.config import GenericConfig, ModelConfig
from outrider.models.loading.checkpoint import Checkpoint
from outrider.models.loading.inventory import tensor_warnings
from outrider.models.loading.settings import misplaced_options
from outrider.models.loading.weights import Weights
from outrider.startup.model_setup import ModelSetup
from outrider.workers.assembly import load_model
from tests.support.families import FAMILIES, save_family
from tests.support.local import load, local_engine, logits_of, random_tokens
from tests.support.oracle import expected_logits
from tests.support.tiny import VOCAB, save_model, tokenizer

TOKENS = random_tokens(45)


def native_logits(folder):
    return logits_of(load(str(folder), ReferenceKernels(torch.device("cpu"))), TOKENS)


def assert_matches(folder, expected):
    torch.testing.assert_close(native_logits(folder), expected, atol=0.02, rtol=0)


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, edit):
    file = Path(folder, "model.safetensors")
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_experts_load_under_the_names_that_they_have_in_memory_too(tmp_path, family):
    folder = save_family(tmp_path / "saved", family)
    expected, state = expected_logits(folder, TOKENS), AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in state)
    edit_tensors(folder, lambda _: {name: tensor.clone() for name, tensor in state.items()})
    assert_matches(folder, expected)


VISION = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    "gemma": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"])
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, family):
    changes = {"final_logit_softcapping": None, "pad_token_id": 1} if "gemma" in family else {}
    text = AutoModelForCausalLM.from_pretrained(save_family(tmp_path / "text", family, **changes))
    vision = VISION["gemma" if "gemma" in family else "qwen3_5"]
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    config.tie_word_embeddings = False
    if "qwen" in family:  # a pair of dimensions for each axis, and one more
        config.text_config.rope_parameters |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder := tmp_path / "whole")
    tokenizer().save_pretrained(folder)
    with torch.no_grad():
        assert_matches(folder, whole.eval()(torch.tensor([TOKENS])).logits[0])
    [warning] = tensor_warnings(Weights(folder), Checkpoint.open(str(folder)).config)
    assert "vision and audio encoders are not used" in warning


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9, "attention_bias": True}),
        ("qwen3_5", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "tie_word_embeddings": True}),
        (
            "qwen3_5",
            {
                "attention_bias": True,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 1e4,
                    "factor": 4.0,
                    "original_max_position_embeddings": 32,
                    "partial_rotary_factor": 0.5,
                },
            },
        ),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}),
        ("gemma4", {"attention_bias": True, "attention_k_eq_v": True, "dtype": torch.bfloat16}),
    ],
)
def test_other_options_match_transformers(tmp_path, family, changes):
    folder = save_family(tmp_path, family, **changes)
    assert_matches(folder, expected_logits(folder, TOKENS))


def test_the_unified_gemma_4_matches_transformers(tmp_path):
    options = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "head_dim": 16}
    folder = save_model(tmp_path, "gemma4_unified_text", global_head_dim=32, attention_k_eq_v=True, **options)
    assert_matches(folder, expected_logits(folder, TOKENS))


def test_the_unified_gemma_4_serves_its_text_model_from_a_multimodal_checkpoint(tmp_path):
    options = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16, "global_head_dim": 32}
    text = AutoConfig.from_pretrained(save_model(tmp_path / "text", "gemma4_unified_text", **options)).to_dict()
    vision = {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
    config = AutoConfig.for_model(
        "gemma4_unified", text_config=text, vision_config=vision, audio_config={"audio_embed_dim": 8}
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder := tmp_path / "whole")
    tokenizer().save_pretrained(folder)
    assert any("vision_embedder" in name for name in Weights(folder).names)
    assert isinstance(Checkpoint.open(str(folder)).config, ModelConfig)


class LikeAGpu(ReferenceKernels):
    """It computes in the type of the weights, and cannot multiply a matrix by rows of another type."""

    def activation_dtype(self, checkpoint):
        return checkpoint

    def linear(self, spec):
        real = super().linear(spec)

        def linear(x, residual=None):
            assert x.dtype is spec.weight.values.dtype
            return real(x, residual)

        return linear


def gpu_like_logits(folder):
    worker = ModelSetup.open(EngineConfig(model=folder)).worker("target")
    return logits_of(load_model(worker, LikeAGpu(torch.device("cpu")), 4), TOKENS)


@pytest.mark.parametrize("wider", ["embed_tokens", "lm_head", "moe.gate"])
def test_a_gpu_computes_in_the_type_of_most_matrices(tmp_path, wider):
    expected = gpu_like_logits(folder := save_family(tmp_path, "mixtral", dtype=torch.float16))
    edit_tensors(folder, lambda tensors: {name: t.float() if wider in name else t for name, t in tensors.items()})
    assert torch.equal(gpu_like_logits(folder), expected)


def test_a_float16_gemma_does_not_overflow_on_a_gpu(tmp_path):
    folder = save_family(tmp_path, "gemma3", dtype=torch.float16)
    large = {"model.layers.0.post_attention_layernorm.weight": torch.full((64,), 6e4, dtype=torch.float16)}
    edit_tensors(folder, lambda tensors: tensors | large)
    assert (gpu_like_logits(folder) - expected_logits(folder, TOKENS)).abs().mean() < 0.05


async def test_a_drafter_may_lack_the_last_added_token_as_gemma_3_1b_does(tmp_path):
    target = save_family(tmp_path / "target", "gemma3", vocab_size=VOCAB + 8)
    shutil.copytree(target, draft := tmp_path / "draft")
    edit_tensors(draft, lambda tensors: {name: t[:VOCAB] if len(t) > VOCAB else t for name, t in tensors.items()})
    edit_config(draft, vocab_size=VOCAB)
    with_image = copy.deepcopy(tokenizer())
    with_image.add_tokens(["<image>"])
    for folder in (target, draft):
        with_image.save_pretrained(folder)
    async with local_engine(target, str(draft)) as local:
        prompt, fields = [*TOKENS, VOCAB, 5], {"max_tokens": 30, "ignore_eos": True, "logit_bias": {VOCAB: 2}}
        drafted = await local.complete(prompt, speculation={"draft_len": 3}, **fields)
        assert drafted.token_ids == (await local.plain(prompt, **fields)).token_ids
        assert drafted.speculation.accepted > 0
        await local.assert_idle(epoch=1)


@pytest.mark.parametrize(
    ("family", "agreeing", "contradicting"),
    [
        ("qwen3_5", {"attn_output_gate": True, "full_attention_interval": 2}, {"mamba_ssm_dtype": "bfloat16"}),
        ("gpt_oss", {"initial_context_length": 128}, {"experts_per_token": 3}),
    ],
)
def test_a_key_for_other_engines_is_reported_only_if_it_disagrees(tmp_path, caplog, family, agreeing, contradicting):
    edit_config(save_family(tmp_path, family), **agreeing, **contradicting)
    Checkpoint.open(str(tmp_path))
    assert caplog.messages[-1].endswith(f"lacks: {min(contradicting)}")


@pytest.mark.parametrize(
    "change", [{"output_gate_type": "sigmoid"}, {"attn_output_gate": False}, {"norm_topk_prob": False}]
)
def test_a_key_with_which_other_engines_compute_something_else_stops_the_start(tmp_path, change):
    edit_config(save_family(tmp_path, "qwen3_5_moe"), **change)
    with pytest.raises(StartupError, match=f"{min(change)} = .* is not implemented"):
        Checkpoint.open(str(tmp_path))


LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "drop type = 'linear' from the rope_scaling"),
        ("gemma3", {"rope_parameters": LINEAR_ROPE}, "drop rope_type = 'linear' from the rope_parameters"),
        ("gemma4", {"rope_parameters": LINEAR_ROPE | {"rope_theta": 1e4}}, "sliding_attention in rope_parameters"),
        ("gemma4", {"rope_scaling": LINEAR_ROPE}, "no rope_scaling"),
        ("gemma4", {"rope_scaling": None}, "no rope_scaling"),
        ("granite", {"attention_multiplier": 0.0}, "scale of attention scores must be positive"),
    ],
)
def test_a_setting_that_cannot_be_applied_stops_the_start(tmp_path, family, changes, named):
    edit_config(save_family(tmp_path, family), **changes)
    with pytest.raises(StartupError, match=named):
        Checkpoint.open(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3", {"rope_theta": 123.0}),
        ("gemma3", {"rope_local_base_freq": 123.0}),
        ("gemma4", {"rope_theta": 123.0}),
        ("mixtral", {"hidden_activation": "gelu_pytorch_tanh"}),
    ],
)
def test_a_key_that_another_overrides_is_reported_and_changes_nothing(tmp_path, caplog, family, change):
    expected = native_logits(original := save_family(tmp_path / "original", family))
    edit_config(folder := shutil.copytree(original, tmp_path / "changed"), **change)
    assert torch.equal(native_logits(folder), expected)
    assert caplog.messages[-1].endswith(f"lacks: {min(change)}")


@pytest.mark.parametrize(("kind", "is_reported"), [("sliding_attention", False), ("full_attention", True)])
def test_layer_types_that_transformers_would_ignore_are_reported(tmp_path, caplog, kind, is_reported):
    edit_config(save_family(tmp_path, "mixtral"), sliding_window=9, layer_types=["sliding_attention", kind])
    Checkpoint.open(str(tmp_path))
    assert ("layer_types is applied, although" in caplog.text) == is_reported


def test_the_embedding_and_head_of_mtp_layers_are_not_taken_for_the_models(tmp_path):
    extra = {name: torch.ones(VOCAB, 64) for name in ("mtp.embed_tokens.weight", "mtp.lm_head.weight")}
    edit_tensors(save_family(tmp_path, "qwen3_5", tie_word_embeddings=True), lambda tensors: tensors | extra)
    assert (Weights(tmp_path).embedding_name, Weights(tmp_path).output_name) == ("model.embed_tokens.weight", None)


def test_a_rope_setting_counts_inside_text_config_and_is_reported_beside_it():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    text = {"rope_scaling": yarn, "max_position_embeddings": 512, "num_hidden_layers": 6}
    assert native_config(AutoConfig.for_model("gemma3", text_config=text)).max_positions == 2048
    assert misplaced_options({"text_config": text, "rope_scaling": yarn, "sliding_window": 9}) == ["sliding_window"]


def test_layers_that_share_kv_may_have_projections_left_over(tmp_path):
    expected = expected_logits(folder := save_family(tmp_path, "gemma4"), TOKENS)
    edit_tensors(folder, lambda tensors: tensors | {"model.layers.2.self_attn.k_proj.weight": torch.ones(32, 64)})
    assert_matches(folder, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_is_needed_and_no_other_is_taken(tmp_path, family):
    checkpoint = Checkpoint.open(save_family(tmp_path, family))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    one_of_each_kind = {re.sub(r"\d+\.", "", name): name for name in tensors}
    for name in one_of_each_kind.values():
        save_file({other: tensor for other, tensor in tensors.items() if other != name}, tmp_path / "model.safetensors")
        with pytest.raises(StartupError, match="has no tensor"):
            checkpoint.check_weights()
    save_file(
        tensors | {"model.layers.0.mlp.gate.e_score_correction_bias": torch.ones(6)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(StartupError, match=r"does not use: .*e_score_correction_bias"):
        checkpoint.check_weights()


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ("gemma4", {"vocab_size_per_layer_input": 400}, "vocab_size_per_layer_input"),
        ("granitemoe", {"hidden_act": "relu"}, "activation 'relu'"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "activation 'gelu_new'"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "at least one layer of full attention"),
    ],
)
def test_an_option_that_a_definition_lacks_sends_the_model_to_transformers(tmp_path, caplog, family, changes, reason):
    assert isinstance(Checkpoint.open(save_family(tmp_path, family, **changes)).config, GenericConfig)
    assert re.search(f"runs on transformers.*{reason}", caplog.text)


@pytest.mark.parametrize("difference", [{"intermediate_size": 7}, {"skip": ["attention"]}])
def test_an_option_that_differs_between_layers_is_not_ignored(difference):
    with pytest.raises(NotNativeError, match=f"{min(difference)} that differs between layers"):
        native_config(AutoConfig.for_model("llama", num_hidden_layers=2, per_layer_config={1: difference}))


def test_an_option_that_a_later_transformers_adds_is_not_ignored():
    @dataclasses.dataclass(kw_only=True, init=False, repr=False, eq=False)
    class LaterConfig(transformers.MixtralConfig):
        router_temperature: float = 1.0

    config = LaterConfig(num_hidden_layers=1)
    assert isinstance(native_config(config), ModelConfig)
    config.router_temperature = 0.5
    with pytest.raises(NotNativeError, match=r"router_temperature = 0\.5"):
        native_config(config)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_architecture_is_native_at_its_defaults_which_are_a_real_models_sizes(model_type):
    assert native_config(AutoConfig.for_model(model_type, num_hidden_layers=6)).cache_groups(ranks=2)[0].unit_bytes > 0


def test_more_experts_a_token_than_there_are_stops_the_start(tmp_path):
    edit_config(save_family(tmp_path, "mixtral"), num_experts_per_tok=5)
    with pytest.raises(StartupError, match="use 5 of 4 experts"):
        Checkpoint.open(str(tmp_path))
