"""Gemma 3: mostly windowed layers, and a norm both before and after each block. Its norms store weight - 1."""

from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions
from outrider.models.blocks.base import Block, Normed
from outrider.models.blocks.loader import RmsNorm
from outrider.models.config import ModelConfig


def gemma3(options: ModelOptions) -> ModelConfig:
    return common.model(
        options,
        [_layer(options, kind) for kind in common.layer_types(options)],
        final_norm=_norm(options, "norm"),
        embedding_scale=options.hidden_size**0.5,
        logit_cap=options.final_logit_softcapping,
        overflows_float16=True,
    )


def _layer(options: ModelOptions, kind: str) -> list[Block]:
    attention = common.attention(
        options,
        kind,
        norm=_norm(options, "input_layernorm"),
        rotary=common.rotary_of_type(options, kind, options.head_dim),
        score_scale=options.query_pre_attn_scalar**-0.5,
        **common.attention_biases(options),
        **common.qk_norms(options, offset=1),
    )
    mlp = common.mlp(options, norm=_norm(options, "pre_feedforward_layernorm"))
    return [
        Normed(attention, _norm(options, "post_attention_layernorm")),
        Normed(mlp, _norm(options, "post_feedforward_layernorm")),
    ]


def _norm(options: ModelOptions, name: str) -> RmsNorm:
    return common.norm(options, name, offset=1)
