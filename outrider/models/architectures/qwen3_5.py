"""Qwen3.5 and its successors: hybrids, in which most layers have linear attention. Their norms store weight - 1."""

from outrider.kernels.operations import SILU
from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions, NotNativeError
from outrider.models.blocks.base import Block, Gated, SideBySide
from outrider.models.blocks.linear_attention import GatedDeltaNet
from outrider.models.blocks.loader import RmsNorm
from outrider.models.config import ModelConfig

_LINEAR = "linear_attention"


def qwen3_5(options: ModelOptions) -> ModelConfig:
    return _model(options, common.mlp(options, norm=_norm(options, "post_attention_layernorm")))


def qwen3_5_moe(options: ModelOptions) -> ModelConfig:
    options.require("norm_topk_prob", True)
    norm = _norm(options, "post_attention_layernorm")
    shared = common.mlp(options, norm=norm, name="mlp.shared_expert", width=options.shared_expert_intermediate_size)
    routed = common.experts(options, options.num_experts, options.moe_intermediate_size, norm=norm)
    return _model(options, SideBySide(Gated(shared, "mlp.shared_expert_gate", norm), routed))


def _model(options: ModelOptions, feed_forward: Block) -> ModelConfig:
    options.require("attn_output_gate", True)
    options.require("output_gate_type", "silu", "swish")
    kinds = common.layer_types(options, known=[common.FULL, _LINEAR])
    if common.FULL not in kinds:
        raise NotNativeError("the native definition needs at least one layer of full attention")
    if common.gating(options) != SILU:
        raise NotNativeError(f"the native linear attention does not implement the activation {options.hidden_act!r}")
    options.confirm("mamba_ssm_dtype", "float32")
    options.confirm("full_attention_interval", kinds.index(common.FULL) + 1)
    mixers = {common.FULL: _attention(options), _LINEAR: _linear_attention(options)}
    return common.model(options, [[mixers[kind], feed_forward] for kind in kinds], final_norm=_norm(options, "norm"))


def _attention(options: ModelOptions) -> Block:
    return common.attention(
        options,
        norm=_norm(options, "input_layernorm"),
        # The three axes of its multimodal rope have the same position in text, which makes it the ordinary one.
        rotary=common.rotary(options, options.rope_parameters, options.head_dim, may_be_partial=True),
        output_gate=True,
        **common.attention_biases(options),
        **common.qk_norms(options, offset=1),
    )


def _linear_attention(options: ModelOptions) -> Block:
    return GatedDeltaNet(
        norm=_norm(options, "input_layernorm"),
        key_heads=options.linear_num_key_heads,
        value_heads=options.linear_num_value_heads,
        key_dim=options.linear_key_head_dim,
        value_dim=options.linear_value_head_dim,
        taps=options.linear_conv_kernel_dim,
    )


def _norm(options: ModelOptions, name: str) -> RmsNorm:
    return common.norm(options, name, offset=1)
