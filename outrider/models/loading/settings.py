"""Accounting for the keys of config.json and generation_config.json: each is applied, refused or reported."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from outrider.errors import StartupError
from outrider.models.loading.weights import INDEX_FILE, SINGLE_FILE

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_BOOKKEEPING = re.compile(
    r"_.*|(?!forced_).*_token_id|.*version|.*dropout.*|unsloth.*|transformers[._].*|architectures|model_type"
    r"|auto_map|(torch_)?dtype|initializer_range|use_cache|cache_(implementation|config)|compile_config"
    r"|disable_compile|return_dict.*|output_(attentions|hidden_states|scores|logits|past)|pretraining_tp|gradient_checkpointing|is_llama_config|n_ctx"
    r"|mtp_.*|task_specific_params|id2label|label2id|tokenizer_class|max_window_layers|tf_legacy_loss"
)
_APPLIED_TO_ANY_MODEL = (
    *("head_dim", "layer_types", "rope_theta", "rope_scaling", "tie_word_embeddings", "is_causal"),
    "num_nextn_predict_layers",
)
_THETAS = ("rope_theta", "rope_local_base_freq")
_OFTEN_EDITED = ("rope_scaling", "rope_parameters", "rope_theta", "sliding_window", "max_position_embeddings")
_NEUTRAL_GENERATION: Mapping[str, object] = {
    "do_sample": True,
    "max_length": 20,  # what `transformers` writes where none was chosen
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "typical_p": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "length_penalty": 1,
    "guidance_scale": 1,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
}


def check_quantization(described: Mapping[str, Any]) -> None:
    for level in (described, described.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            if value := level.get(key):
                method = value.get("quant_method", "quantised weights") if isinstance(value, dict) else value
                raise StartupError(f"the model's {key} ({method}) is not supported: weights must be unquantised")


def check_options(described: Mapping[str, Any], whole: Any) -> None:
    """`whole` is what `transformers` made of `described`. Refuses what neither back end would compute as stated."""
    config, stated = _text_part(described, whole)
    if getattr(config, "is_causal", True) is False:
        raise StartupError("its config.json sets is_causal to false, but only causal models are supported")
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise StartupError("its config.json sets use_bidirectional_attention, but only causal models are supported")
    if (file := described.get("transformers_weights")) not in (None, SINGLE_FILE, INDEX_FILE):
        raise StartupError(f"its config.json sets transformers_weights to {file}, which is not supported")
    _check_rope(stated, config)


def _check_rope(stated: Mapping[str, Any], config: Any) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    theta = (stated.get("rope_parameters") or {}).get("rope_theta")
    if theta and rope.get("rope_theta", theta) != theta:
        raise StartupError(
            "its config.json has both rope_scaling and rope_parameters, and transformers would drop the latter's "
            "rope_theta: put all the settings in rope_parameters"
        )
    if not (by_layer_type := _rope_by_layer_type(rope)):
        return
    for key in ("rope_scaling", "rope_parameters"):
        for name, value in (stated.get(key) or {}).items():
            applied = [settings.get("rope_type" if name == "type" else name) for settings in by_layer_type]
            if value is not None and not isinstance(value, Mapping) and value not in applied:
                raise StartupError(
                    f"transformers would drop {name} = {value!r} from the {key} of its config.json: put the settings "
                    "in rope_parameters, under the type of layer that they are for"
                )


def _rope_by_layer_type(rope: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """It is empty if all layers have the same settings."""
    return [settings for settings in rope.values() if isinstance(settings, Mapping)]


def unknown_options(described: Mapping[str, Any], whole: Any, confirmed: Collection[str]) -> list[str]:
    """The keys of config.json that are set, and that its architecture neither defines nor has `confirmed`."""
    config, stated = _text_part(described, whole)
    if not type(config).__module__.startswith("transformers."):  # a checkpoint's own code may read any key
        return []
    known = {*config.attribute_map, *_APPLIED_TO_ANY_MODEL, *confirmed}
    known |= {field.name for field in dataclasses.fields(config)}
    with contextlib.suppress(ValueError, TypeError):  # a few classes have no defaults
        known |= vars(type(config)()).keys()  # some are derived from the others
    known |= stated.keys() - vars(config).keys() - _NEUTRAL_GENERATION.keys()  # older keys, translated and not kept
    known |= {name.removeprefix("_") for name in vars(config) if name.startswith("_")}  # read, and kept privately
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        known.add("sliding_window")
    unknown = _set_keys(stated, known | {"do_sample"})  # older versions wrote out all the generation defaults
    rope = getattr(config, "rope_parameters", None) or {}
    thetas = [settings.get("rope_theta") for settings in _rope_by_layer_type(rope) or [rope]]
    if any(thetas):  # those of rope_parameters win
        unknown += [key for key in _THETAS if stated.get(key) and stated[key] not in thetas and key not in unknown]
    return unknown


def misplaced_options(described: Mapping[str, Any]) -> list[str]:
    """Options that people edit, and that a multimodal config has at its top, where its text model does not look."""
    text = described.get("text_config")
    if not isinstance(text, Mapping):
        return []
    return [key for key in _OFTEN_EDITED if described.get(key) not in (None, text.get(key))]


def ignored_generation_settings(settings: Mapping[str, Any], applied: Collection[str]) -> list[str]:
    """The keys that would change how `transformers` generates, other than those in `applied`."""
    is_greedy = settings.get("temperature") == 0
    return _set_keys(settings, [*applied, "do_sample"] if is_greedy else applied)


def _set_keys(settings: Mapping[str, Any], known: Collection[str]) -> list[str]:
    def is_set(key: str, value: object) -> bool:
        return value not in (None, _NEUTRAL_GENERATION[key]) if key in _NEUTRAL_GENERATION else bool(value)

    return [
        key
        for key, value in settings.items()
        if is_set(key, value) and key not in known and not _BOOKKEEPING.fullmatch(key)
    ]


def _text_part(described: Mapping[str, Any], whole: Any) -> tuple[Any, Mapping[str, Any]]:
    config = whole.get_text_config(decoder=True)
    return config, described if config is whole else described.get("text_config") or {}
