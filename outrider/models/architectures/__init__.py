"""The architectures that run natively. Each is a function from a `transformers` config to a `ModelConfig`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outrider.models.architectures import gemma3, gemma4, gpt_oss, granite, llama, mistral, qwen, qwen3_5
from outrider.models.architectures.options import ModelOptions, NotNativeError
from outrider.models.config import ModelConfig

ARCHITECTURES: dict[str, Callable[[ModelOptions], ModelConfig]] = {
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "smollm3": llama.smollm3,
}
"""By `model_type`. A multimodal checkpoint of the type NAME is served by NAME_text, without its encoders."""


def native_config(whole: Any) -> ModelConfig:
    """Raises NotNativeError, with the reason, unless a native definition covers every option of the config."""
    text = whole.get_text_config(decoder=True)
    if text.model_type not in ARCHITECTURES or text.model_type not in (whole.model_type, f"{whole.model_type}_text"):
        raise NotNativeError(f"{whole.model_type} is not a native architecture")
    options = ModelOptions(text)
    config = ARCHITECTURES[text.model_type](options)
    options.check_all_read()
    is_tied = config.tied_embeddings or bool(getattr(whole, "tie_word_embeddings", False))
    return replace(config, tied_embeddings=is_tied, confirmed_options=tuple(options.confirmed))
