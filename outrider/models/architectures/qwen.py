"""Qwen2, Qwen2.5, Qwen3 and Qwen3's mixtures of experts."""

from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions
from outrider.models.blocks.base import Block
from outrider.models.config import ModelConfig


def qwen2(options: ModelOptions) -> ModelConfig:
    mlp, kinds = common.mlp(options), common.layer_types(options)
    return common.model(options, [[common.attention(options, kind, qkv_bias=True), mlp] for kind in kinds])


def qwen3(options: ModelOptions) -> ModelConfig:
    mlp, kinds = common.mlp(options), common.layer_types(options)
    return common.model(options, [[_qwen3_attention(options, kind), mlp] for kind in kinds])


def qwen3_moe(options: ModelOptions) -> ModelConfig:
    mlp, dense_layers, sparse_step = common.mlp(options), options.mlp_only_layers, options.decoder_sparse_step
    count, width, renormalize = options.num_experts, options.moe_intermediate_size, options.norm_topk_prob
    layers = []
    for index, kind in enumerate(common.layer_types(options, default=common.SLIDING)):
        is_sparse = count > 0 and index not in dense_layers and (index + 1) % sparse_step == 0
        feed_forward = common.experts(options, count, width, renormalize=renormalize) if is_sparse else mlp
        layers.append([_qwen3_attention(options, kind), feed_forward])
    return common.model(options, layers)


def _qwen3_attention(options: ModelOptions, kind: str) -> Block:
    return common.attention(options, kind, **common.attention_biases(options), **common.qk_norms(options))
