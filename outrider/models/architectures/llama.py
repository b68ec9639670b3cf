"""Llama 2 and 3, SmolLM2, and SmolLM3, in which some layers have no rotary positions."""

from typing import Any

from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions
from outrider.models.blocks.base import Block
from outrider.models.config import ModelConfig


def llama(options: ModelOptions) -> ModelConfig:
    return common.model(options, [_layer(options, kind) for kind in common.layer_types(options)])


def smollm3(options: ModelOptions) -> ModelConfig:
    layers = [
        _layer(options, kind) if has_rope else _layer(options, kind, rotary=None)
        for kind, has_rope in zip(common.layer_types(options), options.no_rope_layers, strict=False)  # 1 means rope
    ]
    return common.model(options, layers)


def _layer(options: ModelOptions, kind: str, **changes: Any) -> list[Block]:
    attention = common.attention(options, kind, **common.attention_biases(options), **changes)
    return [attention, common.mlp(options, bias=options.mlp_bias)]
