"""Mistral and Mixtral. If they have a window, every layer has it."""

from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions
from outrider.models.blocks.base import Block
from outrider.models.blocks.experts import SeparateExperts, StackedExperts
from outrider.models.config import ModelConfig

_MIXTRAL_STORAGES = (
    SeparateExperts("block_sparse_moe.gate", "block_sparse_moe.experts", projections=("w1", "w3", "w2")),
    StackedExperts(),
)


def mistral(options: ModelOptions) -> ModelConfig:
    return _model(options, common.mlp(options))


def mixtral(options: ModelOptions) -> ModelConfig:
    experts = common.experts(options, options.num_local_experts, options.intermediate_size, storages=_MIXTRAL_STORAGES)
    return _model(options, experts)


def _model(options: ModelOptions, feed_forward: Block) -> ModelConfig:
    kinds = common.layer_types(options, default=common.SLIDING)
    return common.model(options, [[common.attention(options, kind), feed_forward] for kind in kinds])
