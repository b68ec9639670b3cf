"""The options of the one native model definition, and how each architecture sets them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outrider.errors import StartupError
from outrider.models.rotary import ROPE_TYPES

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""By `model_type`. A projection has a bias if the checkpoint has one for it."""


@dataclass(frozen=True)
class LayerConfig:
    rotary: bool
    window: int | None


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    rope: Mapping[str, Any]
    max_positions: int
    tied_embeddings: bool
    qk_norm: bool
    first_token: int  # one that sequences tend to start with

    @classmethod
    def from_transformers(cls, config: Any) -> "ModelConfig":
        """Translate a `transformers` config, refusing any option that would be silently ignored."""
        check_architecture(config.model_type)
        rope = dict(config.rope_parameters)
        unsupported = {
            "hidden_act": config.hidden_act != "silu",
            "quantization_config": getattr(config, "quantization_config", None),
            "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
            "rope_type": rope["rope_type"] not in ROPE_TYPES,
        }
        for option, is_set in unsupported.items():
            if is_set:
                value = rope.get(option) or getattr(config, option)
                raise StartupError(f"the model's {option} is not supported: {value}")

        count = config.num_hidden_layers
        every_layer = "sliding_attention" if config.model_type == "mistral" else "full_attention"
        kinds = getattr(config, "layer_types", None) or [every_layer] * count
        rotary = config.no_rope_layers if config.model_type == "smollm3" else [True] * count  # 1 means with rope
        max_positions = config.max_position_embeddings
        if rope["rope_type"] == "yarn":
            rope["factor"] = rope.get("factor") or max_positions / rope["original_max_position_embeddings"]
            max_positions = max(max_positions, int(rope["factor"] * rope["original_max_position_embeddings"]))
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            layers=tuple(
                LayerConfig(bool(rotary[i]), config.sliding_window if kinds[i] == "sliding_attention" else None)
                for i in range(count)
            ),
            norm_eps=config.rms_norm_eps,
            rope=rope,
            max_positions=max_positions,
            tied_embeddings=config.tie_word_embeddings,
            qk_norm=config.model_type == "qwen3",
            first_token=(config.bos_token_id or 0) % config.vocab_size,
        )

    @property
    def matrix_weights(self) -> int:
        """How many weights the matrix products have, the output head included."""
        per_layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size
        return (len(self.layers) * per_layer + self.vocab_size) * self.hidden_size

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self.layers) * self.kv_heads * self.head_dim * 2 * 2  # a key and a value, in 16 bits


def check_architecture(model_type: object) -> None:
    if model_type not in ARCHITECTURES:
        raise StartupError(f"the architecture {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
