"""Gemma 4. Depending on its size, it has layers that share KV, an embedding for each layer, or experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from outrider.errors import StartupError
from outrider.kernels.operations import AddNormSpec, Columns, GateSpec, Gating, LinearSpec, Norm
from outrider.kernels.program import HIDDEN, INPUT, Instruction
from outrider.kernels.weights import WeightFormat
from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions, NotNativeError
from outrider.models.blocks.attention import SelfAttention
from outrider.models.blocks.base import Block, Instructions, Normed, SideBySide, with_residual
from outrider.models.blocks.experts import MixtureOfExperts, StackedExperts
from outrider.models.blocks.loader import Loader, RmsNorm
from outrider.models.config import Embedding, ModelConfig


@dataclass(frozen=True, kw_only=True)
class _ScaledExperts(MixtureOfExperts):
    """The router has a norm of its own, and a learned scale for each expert."""

    def router(self, load: Loader, name: str) -> LinearSpec:
        spec = load.linear([load.projection(name, self.count, load.hidden_size)], format=WeightFormat.DENSE)
        weight = load.tensor("router.scale", load.hidden_size).float() * load.hidden_size**-0.5
        return replace(spec, norm=Norm(weight, self.norm.eps))

    def scales(self, load: Loader) -> Tensor:
        return load.tensor("router.per_expert_scale", self.count).float()


@dataclass(frozen=True, kw_only=True)
class _LayerEmbedding(Block):
    """Mixes in the token's embedding for this layer. The pass's input has those after the ordinary embedding."""

    layer: int
    layer_count: int
    width: int
    norm: RmsNorm
    gating: Gating

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        top, hidden, start = load.at_top(), load.hidden_size, self.layer * self.width
        all_layers = top.projection("per_layer_model_projection", self.layer_count * self.width, hidden)
        project = top.linear([all_layers.outputs(lambda rows: rows[start : start + self.width])], scale=hidden**-0.5)
        gate = load.linear([load.projection("per_layer_input_gate", self.width, hidden)])
        widen = load.linear([load.projection("per_layer_projection", hidden, self.width)])
        return [
            Instruction(Columns(0, hidden), (INPUT,), "embedding"),
            Instruction(project, ("embedding",), "projected"),
            Instruction(Columns(hidden + start, self.width), (INPUT,), "embedding"),
            Instruction(AddNormSpec(top.norm(self.norm, self.width), 2**-0.5), ("projected", "embedding"), "mixed"),
            Instruction(gate, (HIDDEN,), "gate"),
            Instruction(GateSpec(self.width, self.width, self.gating), ("mixed", "gate"), "mixed"),
            Instruction(widen, with_residual(("mixed",), residual), output),
        ]


def gemma4(options: ModelOptions) -> ModelConfig:
    kinds, width = common.layer_types(options), options.get("hidden_size_per_layer_input", 0)
    layer_embeddings = None
    if not width:
        options.ignore("vocab_size_per_layer_input")
    elif options.vocab_size_per_layer_input == options.vocab_size:
        layer_embeddings = Embedding("embed_tokens_per_layer", len(kinds) * width, scale=width**0.5)
    else:
        raise NotNativeError("the native definition needs vocab_size_per_layer_input to equal vocab_size")
    return common.model(
        options,
        [_layer(options, kinds, index, width) for index in range(len(kinds))],
        embedding_scale=options.hidden_size**0.5,
        layer_embeddings=layer_embeddings,
        logit_cap=options.final_logit_softcapping,
        overflows_float16=True,
    )


def _layer(options: ModelOptions, kinds: Sequence[str], index: int, embedding_width: int) -> list[Block]:
    kv_layer = _kv_layer(options, kinds, index)
    blocks = [
        Normed(_attention(options, kinds[index], index, kv_layer), common.norm(options, "post_attention_layernorm")),
        Normed(_feed_forward(options, kv_layer is not None), common.norm(options, "post_feedforward_layernorm")),
    ]
    if embedding_width:
        embedding = _LayerEmbedding(
            layer=index,
            layer_count=len(kinds),
            width=embedding_width,
            norm=common.norm(options, "per_layer_projection_norm"),
            gating=common.gating(options),
        )
        blocks.append(Normed(embedding, common.norm(options, "post_per_layer_input_norm")))
    return [*blocks[:-1], replace(blocks[-1], scale_name="layer_scalar")]


def _kv_layer(options: ModelOptions, kinds: Sequence[str], index: int) -> int | None:
    """The last layers read the KV of the last layer of their type that has its own."""
    first_sharing = len(kinds) - options.num_kv_shared_layers
    if index < first_sharing:
        return None
    owners = [layer for layer in range(first_sharing) if kinds[layer] == kinds[index]]
    if not owners:
        raise StartupError(f"num_kv_shared_layers leaves no {kinds[index]} layer with keys and values of its own")
    return owners[-1]


def _attention(options: ModelOptions, kind: str, index: int, kv_layer: int | None) -> Block:
    head_dim = options.of_layer(index, "head_dim")
    return SelfAttention(
        norm=common.norm(options, "input_layernorm"),
        heads=options.num_attention_heads,
        kv_heads=options.of_layer(index, "num_key_value_heads"),
        head_dim=head_dim,
        rotary=common.rotary_of_type(options, kind, head_dim),
        window=options.sliding_window if kind == common.SLIDING else None,
        v_norm=common.norm(options, None),
        score_scale=1.0,
        values_from_keys=options.attention_k_eq_v and kind == common.FULL,
        kv_layer=kv_layer,
        **common.attention_biases(options),
        **common.qk_norms(options),
    )


def _feed_forward(options: ModelOptions, shares_kv: bool) -> Block:
    width = options.intermediate_size * (2 if options.use_double_wide_mlp and shares_kv else 1)
    mlp = common.mlp(options, norm=common.norm(options, "pre_feedforward_layernorm"), width=width)
    if not options.get("enable_moe_block"):
        options.ignore("num_experts", "top_k_experts", "moe_intermediate_size")
        return mlp
    experts = _ScaledExperts(
        norm=common.norm(options, "pre_feedforward_layernorm_2"),
        count=options.num_experts,
        top_k=options.top_k_experts,
        width=options.moe_intermediate_size,
        storages=(StackedExperts("router.proj", "experts.gate_up_proj", "experts.down_proj"),),
        gating=common.gating(options),
    )
    return SideBySide(
        Normed(mlp, common.norm(options, "post_feedforward_layernorm_1")),
        Normed(experts, common.norm(options, "post_feedforward_layernorm_2")),
    )
