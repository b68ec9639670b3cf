"""EAGLE-3 as a trainable module, unrolled so that it learns to go on from its own outputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from outrider.kernels.reference.attention import rotate
from outrider.models.heads.eagle import usual_layers
from outrider.models.rotary import rotary_table
from outrider.training.corpus import Batch
from outrider.training.heads import Export, HeadSpec, TrainableHead

_EPS = 1e-6
_ROPE_THETA = 10000.0


class _Layer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.head_dim = 128 if hidden >= 2048 else min(64, hidden // 4 * 2)
        self.heads = hidden // self.head_dim
        self.kv_heads = next(self.heads // group for group in (4, 3, 2, 1) if self.heads % group == 0)
        self.inner = 3 * hidden
        dense, queries, keys = partial(nn.Linear, bias=False), self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.self_attn = nn.ModuleDict({name: dense(2 * hidden, width) for name, width in projections.items()})
        self.self_attn["o_proj"] = dense(queries, hidden)
        self.mlp = nn.ModuleDict({name: dense(hidden, self.inner) for name in ("gate_proj", "up_proj")})
        self.mlp["down_proj"] = dense(self.inner, hidden)
        self.input_layernorm = nn.RMSNorm(hidden, _EPS)
        self.hidden_norm = nn.RMSNorm(hidden, _EPS)
        self.post_attention_layernorm = nn.RMSNorm(hidden, _EPS)

    def forward(self, embedded: Tensor, features: Tensor, rotary: Tensor, past: list[tuple[Tensor, Tensor]]) -> Tensor:
        """One depth for all positions. A row sees the first depth up to its own position, and then its own chain."""
        x = torch.cat([self.input_layernorm(embedded), self.hidden_norm(features)], dim=-1)
        q, k, v = (self.self_attn[f"{n}_proj"](x).unflatten(2, (-1, self.head_dim)).transpose(1, 2) for n in "qkv")
        past.append((rotate(k, rotary.to(k)), v))
        own = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        causal = torch.ones_like(own).tril()
        visible = torch.cat([causal] + [own] * (len(past) - 1), dim=1)
        keys, values = (torch.cat(parts, dim=2) for parts in zip(*past, strict=True))
        attended = functional.scaled_dot_product_attention(
            rotate(q, rotary.to(q)), keys, values, visible, enable_gqa=True
        )
        x = features + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        output: Tensor = x + self.mlp["down_proj"](gated)
        return output


class Eagle(TrainableHead):
    LEARNING_RATE = 2e-3

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        hidden = spec.hidden_size
        self.fc = nn.Linear(len(spec.layers) * hidden, hidden, bias=False)
        self.midlayer = _Layer(hidden)
        self.norm = nn.RMSNorm(hidden, _EPS)
        self.lm_head = spec.output_layer(hidden)
        self._scales = spec.scales[:-1].flatten()  # they differ a thousandfold; export folds them into fc

    @staticmethod
    def layers(layer_count: int) -> tuple[int, ...]:
        return tuple(min(max(layer, 0), layer_count - 1) for layer in usual_layers(layer_count))

    def forward(self, batch: Batch, wanted: Tensor) -> list[Tensor]:
        length, rope = batch.tokens.shape[1], {"rope_type": "default", "rope_theta": _ROPE_THETA}
        rotary = rotary_table(rope, self.midlayer.head_dim, length + self.spec.depth)
        features = self.fc(batch.states[:, :, :-1].flatten(2) / self._scales).float()
        past: list[tuple[Tensor, Tensor]] = []
        logits = []
        for depth in range(self.spec.depth):
            features = self.midlayer(self.embedded(batch.ahead(depth + 1)), features, rotary[depth:][:length], past)
            logits.append(self.lm_head(self.norm(features[wanted])))
        return logits

    def export(self) -> Export:
        spec, layer = self.spec, self.midlayer
        config: dict[str, Any] = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "vocab_size": spec.vocab_size,
            "draft_vocab_size": len(spec.vocabulary),
            "hidden_size": spec.hidden_size,
            "intermediate_size": layer.inner,
            "num_hidden_layers": 1,
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": _EPS,
            "rope_theta": _ROPE_THETA,
            "tie_word_embeddings": False,
        }
        if spec.layers != usual_layers(spec.layer_count):
            config["eagle_aux_hidden_state_layer_ids"] = list(spec.layers)
        ids = spec.vocabulary.cpu()
        return config, self.state_dict() | {
            "fc.weight": self.fc.weight / self._scales,
            "lm_head.weight": self.lm_head.weight[:-1],
            "d2t": ids - torch.arange(len(ids)),
            "t2d": torch.zeros(spec.vocab_size, dtype=torch.bool).index_fill_(0, ids, True),
        }
