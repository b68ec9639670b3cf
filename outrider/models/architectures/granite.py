"""Granite, dense or with experts: a Llama with fixed multipliers."""

from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions
from outrider.models.blocks.base import Block
from outrider.models.blocks.experts import StackedExperts
from outrider.models.config import ModelConfig

_STORAGES = (
    StackedExperts(
        router="block_sparse_moe.router.layer",
        gate_up="block_sparse_moe.input_linear.weight",
        down="block_sparse_moe.output_linear.weight",
    ),
    StackedExperts(
        router="block_sparse_moe.router",
        gate_up="block_sparse_moe.experts.gate_up_proj",
        down="block_sparse_moe.experts.down_proj",
    ),
)


def granite(options: ModelOptions) -> ModelConfig:
    return _model(options, common.mlp(options, bias=options.mlp_bias, output_scale=options.residual_multiplier))


def granite_moe(options: ModelOptions) -> ModelConfig:
    count, width, scale = options.num_local_experts, options.intermediate_size, options.residual_multiplier
    return _model(options, common.experts(options, count, width, storages=_STORAGES, output_scale=scale))


def _model(options: ModelOptions, feed_forward: Block) -> ModelConfig:
    options.confirm("activation_function", options.hidden_act)
    attention = common.attention(
        options,
        score_scale=options.attention_multiplier,
        output_scale=options.residual_multiplier,
        **common.attention_biases(options),
    )
    return common.model(
        options,
        [[attention, feed_forward] for _ in common.layer_types(options, known=[common.FULL])],
        embedding_scale=options.embedding_multiplier,
        logit_scale=1 / options.logits_scaling,
    )
