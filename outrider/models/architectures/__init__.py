"""The architectures that run natively. Each is a function from a `transformers` config to a `ModelConfig`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outrider.models.architectures import llama, mistral, qwen
from outrider.models.architectures.options import ModelOptions, NotNativeError
from outrider.models.config import ModelConfig

ARCHITECTURES: dict[str, Callable[[ModelOptions], ModelConfig]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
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
    return replace(config, tied_embeddings=True) if getattr(whole, "tie_word_embeddings", False) else config
