"""EAGLE-3's config and tensors, in SafeAILab's, SpecForge's and speculators' layouts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from outrider.errors import StartupError
from outrider.models.heads.files import HeadOptions, HeadTensors, Shapes, Target, dense
from outrider.models.loading.hub import Source
from outrider.models.rotary import ROPE_TYPES, rotary_table

_ATTENTION, _MLP = "midlayer.self_attn", "midlayer.mlp"
_INERT = (
    *("bias", "attention_bias", "mlp_bias"),  # a projection has a bias if there is a tensor for it
    *("tie_word_embeddings", "max_position_embeddings", "max_window_layers", "target_model_type"),
    *("speculators_config", "embed_requires_grad", "has_no_defaults_at_init"),
    "use_qk_norm",  # likewise for the norms of queries and keys
    # Publishers copy these from the target's config. The tensors must be those of one dense layer, whatever they say.
    *("decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "norm_topk_prob"),
    *("router_aux_loss_coef", "output_router_logits"),
    *("cla_share_factor", "dense_list", "pool_type", "org_vocab_size", "modal_type"),
)


def usual_layers(count: int) -> tuple[int, ...]:
    return 2, count // 2, count - 3


@dataclass(frozen=True)
class EagleConfig:
    FILES: ClassVar[tuple[str, ...]] = ("model.safetensors", "pytorch_model.bin")

    layers: tuple[int, ...]  # the target's layers whose inputs are the features
    target_size: int
    vocab_size: int
    draft_vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Mapping[str, Any]
    window: int | None = None
    qk_norm: bool = False
    norm_before_fc: bool = False  # one norm over all the features
    fc_norm: bool = False  # one norm for each layer's features
    norm_before_residual: bool = False
    norm_output: bool = False  # what is fed back has been through the last norm

    @staticmethod
    def recognises(config: Mapping[str, Any], source: Source) -> bool:
        marked = config.keys() & {"draft_vocab_size", "speculators_model_type", "eagle_config"}
        if marked or "eagle" in str(config.get("architectures")).lower():
            return True
        # SafeAILab's may look like any Llama, but for having one layer and no tokenizer.
        return config.get("num_hidden_layers") == 1 and not source.has_tokenizer

    @staticmethod
    def rename(name: str) -> str:
        return re.sub(r"^layers\.0\.", "midlayer.", name.removeprefix("model."))

    @classmethod
    def read(cls, config: Mapping[str, Any], tensors: HeadTensors, target: Target) -> Self:
        outer = HeadOptions(config)
        outer.only("speculators_model_type", "eagle3")
        if "fc.weight" in tensors and not any(name.endswith("hidden_norm.weight") for name in tensors.names):
            raise StartupError("it has no tensor midlayer.hidden_norm.weight: EAGLE-1 and EAGLE-2 are not implemented")
        layer = HeadOptions(nested) if (nested := outer.take("transformer_layer_config", dict, {})) else outer
        hidden_size, heads = layer.size("hidden_size"), layer.size("num_attention_heads")
        HeadOptions({"hidden_size": outer.size("target_hidden_size", hidden_size)}).like_target(
            "hidden_size", target.config.hidden_size
        )
        layer.like_target("vocab_size", target.config.vocab_size)
        layer.only("num_hidden_layers", 1)
        layer.only("hidden_act", "silu")
        layer.only("logit_scale", 1)
        layer.only("norm_type", "rms")
        layer.only("use_rotary_pos_emb", True)
        head_dim = layer.size("head_dim", (alias := layer.take("attention_head_dim", int, 0)) or hidden_size // heads)
        if alias not in (0, head_dim):
            raise StartupError(f"its attention_head_dim is {alias}, but its head_dim is {head_dim}")
        eagle = HeadOptions(outer.take("eagle_config", dict, {}))
        for options in (outer, eagle):
            _check_modelopt_options(options)
        if nested:  # elsewhere the layer is a Llama's, and the type is only the target's
            layer.only("model_type", "llama", "qwen3")
        flags = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
        head = cls(
            layers=_layers(outer, eagle, target.config.layer_count),
            target_size=target.config.hidden_size,
            vocab_size=target.config.vocab_size,
            draft_vocab_size=outer.size("draft_vocab_size", target.config.vocab_size),
            hidden_size=hidden_size,
            intermediate_size=layer.size("intermediate_size"),
            heads=heads,
            kv_heads=layer.size("num_key_value_heads", heads),
            head_dim=head_dim,
            norm_eps=layer.take("rms_norm_eps", float, 1e-6),
            rope=_rope(layer),
            window=_window(layer),
            qk_norm=f"{_ATTENTION}.q_norm.weight" in tensors,
            **{flag: outer.take(flag, bool, False) for flag in flags},
        )
        for options in (layer, outer, eagle):
            options.finish(*_INERT)
        head._check(tensors)
        return head

    @property
    def kv_bytes_per_token(self) -> int:
        return self.kv_heads * self.head_dim * 2 * 2

    def shapes(self) -> Shapes:
        hidden, inner, features = self.hidden_size, self.intermediate_size, len(self.layers) * self.target_size
        norms = {f"midlayer.{name}": hidden for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        norms |= {"norm": hidden} | ({"input_norm": features} if self.norm_before_fc else {})
        norms |= {f"fc_norm.{i}": self.target_size for i in range(len(self.layers)) if self.fc_norm}
        norms |= {f"{_ATTENTION}.{name}_norm": self.head_dim for name in "qk" if self.qk_norm}
        return {
            **dense("fc", hidden, features),
            **dense(f"{_ATTENTION}.q_proj", self.heads * self.head_dim, 2 * hidden),
            **dense(f"{_ATTENTION}.k_proj", self.kv_heads * self.head_dim, 2 * hidden),
            **dense(f"{_ATTENTION}.v_proj", self.kv_heads * self.head_dim, 2 * hidden),
            **dense(f"{_ATTENTION}.o_proj", hidden, self.heads * self.head_dim),
            **dense(f"{_MLP}.gate_proj", inner, hidden),
            **dense(f"{_MLP}.up_proj", inner, hidden),
            **dense(f"{_MLP}.down_proj", hidden, inner),
            **dense("lm_head", self.draft_vocab_size, hidden),
            **{f"{name}.weight": (width,) for name, width in norms.items()},
        }

    def target_ids(self, tensors: HeadTensors) -> Tensor:
        """The target's id for each id of the draft vocabulary. `d2t` holds the differences."""
        ids = torch.arange(self.draft_vocab_size)
        if self.draft_vocab_size == self.vocab_size and "d2t" not in tensors:
            return ids
        return ids + tensors.stored("d2t", len(ids)).long()

    def _check(self, tensors: HeadTensors) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise StartupError("its num_key_value_heads must divide its num_attention_heads, and its head_dim be even")
        shapes = self.shapes()
        biases = {name.replace(".weight", ".bias"): shape[:1] for name, shape in shapes.items() if len(shape) == 2}
        for fused in ("fc", "[qkv]_proj", "o_proj", "(gate|up)_proj", "down_proj"):
            group = {name: shape for name, shape in biases.items() if re.search(rf"\b{fused}\.", name)}
            shapes |= group if any(name in tensors for name in group) else {}
        if "embed_tokens.weight" in tensors or self.hidden_size != self.target_size:
            shapes["embed_tokens.weight"] = (self.vocab_size, self.hidden_size)
        tensors.check(shapes, ignored=["d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight"])
        ids = self.target_ids(tensors)
        if ids.min() < 0 or ids.max() >= self.vocab_size or len(ids.unique()) < len(ids):
            raise StartupError(f"its d2t does not lead to distinct ids of the target's {self.vocab_size}")
        if "t2d" in tensors and self.draft_vocab_size < self.vocab_size:
            marked = tensors.stored("t2d", self.vocab_size).bool()
            if marked.any() and not marked[ids].all():
                raise StartupError("its d2t leads to ids that its t2d leaves out of the draft vocabulary")


def _check_modelopt_options(options: HeadOptions) -> None:
    """NVIDIA's exporter describes the layer with switches. These values give the one that is implemented."""
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        options.only(key, True)
    options.only("use_mtp_layernorm", False)
    options.only("parallel_draft_step", 1)
    options.take("parallel_draft_heads_num_layers", int, 0)  # it only affects parallel steps after the first
    options.take("next_layer_regular", bool, True)  # it only affects layers after the first


def _layers(options: HeadOptions, nested: HeadOptions, count: int) -> tuple[int, ...]:
    """At the top of a config the ids count layers' inputs. In `eagle_config` they count outputs."""
    key = "eagle_aux_hidden_state_layer_ids"
    inputs, outputs = options.take(key, list, []), nested.take(key, list, [])
    if not all(type(layer) is int for layer in inputs + outputs):
        raise StartupError(f"its {key} must be a list of integers")
    if inputs and outputs and inputs not in (outputs, [layer + 1 for layer in outputs]):
        raise StartupError(f"its {key} are {inputs} at the top of its config, but {outputs} in eagle_config")
    layers = tuple(inputs or [layer + 1 for layer in outputs] or usual_layers(count))
    if max(layers) == count:
        raise StartupError(f"it reads the output of the target's last layer ({key}), which is not implemented")
    if not all(0 <= layer < count for layer in layers):
        raise StartupError(f"it was made for another target: it reads layers {list(layers)} ({key}) of {count}")
    return layers


def _window(options: HeadOptions) -> int | None:
    size = options.take("sliding_window", int, 0)
    switched_on = options.take("use_sliding_window", bool, size > 0)
    kinds = options.take("layer_types", list, ["sliding_attention" if switched_on else "full_attention"])
    if kinds != ["full_attention"] and (kinds != ["sliding_attention"] or size < 2):
        raise StartupError(f"its layer_types {kinds} with a sliding_window of {size} are not implemented")
    return None if kinds == ["full_attention"] else size


def _rope(options: HeadOptions) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_theta": options.take("rope_theta", float, 1e4)}
    rope |= options.take("rope_scaling", dict, {}) | options.take("rope_parameters", dict, {})
    rope = {"rope_type": rope.get("type", "default")} | rope
    if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1 or "mrope_section" in rope:
        raise StartupError(f"its rope settings are not implemented: {rope}")
    try:
        rotary_table(rope, 2, 1)
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"its rope settings are incomplete ({error}): {rope}") from None
    return rope
