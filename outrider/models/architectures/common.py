"""Reading the options that most architectures have, under the names that `transformers` gives them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from outrider.errors import StartupError
from outrider.kernels.operations import GELU_TANH, SILU, Gating
from outrider.models.architectures.options import ModelOptions, NotNativeError
from outrider.models.blocks.attention import SelfAttention
from outrider.models.blocks.base import Block
from outrider.models.blocks.experts import MixtureOfExperts
from outrider.models.blocks.loader import RmsNorm
from outrider.models.blocks.mlp import Mlp
from outrider.models.config import ModelConfig, mtp_layer_count
from outrider.models.rotary import ROPE_TYPES, Rotary

log = logging.getLogger(__name__)

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def model(options: ModelOptions, layers: Iterable[Sequence[Block]], **changes: Any) -> ModelConfig:
    """Here and below, `changes` set the fields in which an architecture differs from Llama."""
    config = ModelConfig(
        vocab_size=options.vocab_size,
        hidden_size=options.hidden_size,
        layers=tuple(map(tuple, layers)),
        final_norm=norm(options, "norm"),
        max_positions=_max_positions(options),
        tied_embeddings=options.tie_word_embeddings,
        first_token=(options.bos_token_id or 0) % options.vocab_size,
        mtp_layers=mtp_layer_count(options),
    )
    return replace(config, **changes)


def attention(options: ModelOptions, kind: str = FULL, **changes: Any) -> SelfAttention:
    fields: dict[str, Any] = {
        "norm": norm(options, "input_layernorm"),
        "heads": options.num_attention_heads,
        "kv_heads": options.num_key_value_heads,
        "head_dim": head_dim(options),
        "window": options.sliding_window if kind == SLIDING else None,
    }
    if "rotary" not in changes:
        fields["rotary"] = rotary(options, options.rope_parameters, head_dim(options))
    return SelfAttention(**fields | changes)


def mlp(options: ModelOptions, **changes: Any) -> Mlp:
    usual: dict[str, Any] = {"norm": norm(options, "post_attention_layernorm"), "gating": gating(options)}
    return Mlp(**usual | {"width": options.get("intermediate_size")} | changes)


def experts(options: ModelOptions, count: int, width: int, **changes: Any) -> MixtureOfExperts:
    usual: dict[str, Any] = {"norm": norm(options, "post_attention_layernorm"), "gating": gating(options)}
    return MixtureOfExperts(count=count, top_k=options.num_experts_per_tok, width=width, **usual | changes)


def norm(options: ModelOptions, name: str | None, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(name, options.rms_norm_eps, offset)


def qk_norms(options: ModelOptions, offset: float = 0.0) -> dict[str, Any]:
    return {name: norm(options, f"self_attn.{name}", offset) for name in ("q_norm", "k_norm")}


def attention_biases(options: ModelOptions) -> dict[str, Any]:
    return {"qkv_bias": options.attention_bias, "output_bias": options.attention_bias}


def gating(options: ModelOptions) -> Gating:
    name = options.hidden_activation if options.defines("hidden_activation") else options.hidden_act
    if name not in _ACTIVATIONS:
        raise NotNativeError(f"the native definition does not implement the activation {name!r}")
    return _ACTIVATIONS[name]


def head_dim(options: ModelOptions) -> int:
    return int(options.get("head_dim") or options.hidden_size // options.num_attention_heads)


def layer_types(options: ModelOptions, default: str = FULL, known: Sequence[str] = (FULL, SLIDING)) -> list[str]:
    kinds: list[str] = options.get("layer_types") or [default] * options.num_hidden_layers
    if unknown := set(kinds) - set(known):
        raise StartupError(f"the layer type {min(unknown)} is not implemented for a {options.model_type} model")
    if set(kinds) != {default} and not options.defines("layer_types") and options.get("sliding_window"):
        log.warning("layer_types is applied, although transformers ignores it in a %s model", options.model_type)
    if SLIDING not in kinds:
        options.ignore("sliding_window")
    return kinds[: options.num_hidden_layers]


def rotary(options: ModelOptions, rope: Mapping[str, Any], width: int, may_be_partial: bool = False) -> Rotary:
    """`width` is a head's."""
    rope = dict(rope)
    if rope.get("partial_rotary_factor", 1) != 1 and not may_be_partial and rope["rope_type"] != "proportional":
        # `transformers` would not compute it as stated either.
        raise StartupError(f"partial_rotary_factor is not implemented for a {options.model_type} model")
    if rope["rope_type"] not in ROPE_TYPES:
        raise NotNativeError(f"the native definition does not implement the rope_type {rope['rope_type']!r}")
    if rope["rope_type"] == "yarn" and not rope.get("factor"):
        rope["factor"] = options.max_position_embeddings / rope["original_max_position_embeddings"]
    return Rotary(rope, width)


def rotary_of_type(options: ModelOptions, kind: str, width: int) -> Rotary:
    """For an architecture that has rope settings for each type of layer."""
    if not (rope := options.get("rope_parameters", {}).get(kind)):
        raise StartupError(
            f"a {options.model_type} model needs settings for {kind} in rope_parameters, and no rope_scaling"
        )
    return rotary(options, rope, width)


def _max_positions(options: ModelOptions) -> int:
    rope, stated = options.rope_parameters, int(options.max_position_embeddings)
    rope = rope.get(FULL) or rope  # Gemma has settings for each type of layer
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return stated
