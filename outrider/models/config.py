"""The options of the one native model definition, how each architecture sets them, and what stands in elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outrider.models.rotary import ROPE_TYPES

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""By `model_type`."""

_UNLIMITED_POSITIONS = 32768  # what a model that names no limit is served with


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
    biases: tuple[str, ...] = ()  # the projections that have one
    mtp_layers: int = 0  # stored after the model's own, and not used

    @classmethod
    def from_transformers(cls, config: Any) -> "ModelConfig":
        """Translate a `transformers` config for which `is_native` holds."""
        rope = dict(config.rope_parameters)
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
            biases=_biases(config),
            mtp_layers=_mtp_layers(config),
        )

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def matrix_weights(self) -> int:
        """How many weights the matrix products have, the output head included."""
        per_layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size
        return (len(self.layers) * per_layer + self.vocab_size) * self.hidden_size

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self.layers) * self.kv_heads * self.head_dim * 2 * 2  # a key and a value, in 16 bits


@dataclass(frozen=True)
class GenericConfig:
    """The little that has to be known of a model that `transformers` runs."""

    vocab_size: int
    hidden_size: int
    layer_count: int
    max_positions: int
    kv_bytes_per_token: int  # an upper estimate
    options: str  # all the rest, to tell versions apart
    tied_embeddings: bool = False
    mtp_layers: int = 0

    @classmethod
    def from_transformers(cls, whole: Any) -> "GenericConfig":
        config = whole.get_text_config(decoder=True)
        is_uniform = not getattr(config, "is_heterogeneous", False)  # in Gemma 4, layers differ in their heads
        layers = [config if is_uniform else config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, a pass's frequencies would depend on where it ends
            positions = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            layer_count=config.num_hidden_layers,
            max_positions=positions if positions > 0 else _UNLIMITED_POSITIONS,
            kv_bytes_per_token=sum(_kv_width(layer) for layer in layers) * 2 * 4,
            options=whole.to_json_string(),
            tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
            mtp_layers=_mtp_layers(config),
        )


def _kv_width(layer: Any) -> int:
    if not (heads := getattr(layer, "num_attention_heads", None)):
        return 0
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int((getattr(layer, "num_key_value_heads", None) or heads) * width)


def _biases(config: Any) -> tuple[str, ...]:
    biases: tuple[str, ...] = ()
    if config.model_type == "qwen2":
        biases += ("q_proj", "k_proj", "v_proj")
    if config.model_type in ("llama", "qwen3", "smollm3") and config.attention_bias:
        biases += ("q_proj", "k_proj", "v_proj", "o_proj")
    if config.model_type in ("llama", "smollm3") and config.mlp_bias:
        biases += ("gate_proj", "up_proj", "down_proj")
    return biases


def _mtp_layers(config: Any) -> int:
    return getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0


def is_native(config: Any) -> bool:
    """Whether the native definition covers a `transformers` config, with no option silently ignored."""
    if config.model_type not in ARCHITECTURES or config.hidden_act != "silu":
        return False
    rope = config.rope_parameters
    return bool(rope.get("partial_rotary_factor", 1) == 1 and rope["rope_type"] in ROPE_TYPES)
