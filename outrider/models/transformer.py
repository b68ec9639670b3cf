"""The native model: a decoder-only transformer whose options cover every supported architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels.interface import Attention, AttentionSpec, Kernels, Linear, LinearSpec, Norm
from outrider.kernels.layout import RowLayout, Span
from outrider.models.config import ModelConfig
from outrider.models.rotary import rotary_table
from outrider.models.weights import Weights

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    attention: Attention
    output: Linear
    gate_up: Linear
    down: Linear


class Output(NamedTuple):
    logits: Tensor  # [rows asked for, vocab]
    hidden_states: dict[int, Tensor]  # for each layer asked for, its input: [rows, hidden]


class Transformer:
    """Owns its weights and its pool of KV pages. Which pages a sequence uses is the caller's business."""

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, *, pages: int, max_len: int, int8: bool = False
    ) -> None:
        self.config, self.kernels, self.pages, self.max_len = config, kernels, pages, max_len
        hidden, dtype = config.hidden_size, weights.dtype(EMBEDDING)
        q_width, kv_width, mlp = (
            config.heads * config.head_dim,
            config.kv_heads * config.head_dim,
            config.intermediate_size,
        )
        rotary = rotary_table(config.rope, config.head_dim, max_len).to(kernels.device)

        def norm(name: str, width: int = hidden) -> Norm:
            return Norm(weights.read(f"{name}.weight", width), config.norm_eps)

        def linear(outputs: dict[str, int], inputs: int, norm: Norm | None = None, gated: bool = False) -> Linear:
            """Several projections of the same input become one matrix."""
            weight = torch.cat([weights.read(f"{name}.weight", size, inputs) for name, size in outputs.items()])
            biases = [weights.read(f"{name}.bias", size) for name, size in outputs.items() if f"{name}.bias" in weights]
            return kernels.linear(LinearSpec(weight, torch.cat(biases) if biases else None, norm, gated, int8))

        def layer(index: int) -> Layer:
            at, options = f"model.layers.{index}", config.layers[index]
            attention = AttentionSpec(
                *(config.heads, config.kv_heads, config.head_dim, pages, dtype),
                rotary=rotary if options.rotary else None,
                window=options.window,
                q_norm=norm(f"{at}.self_attn.q_norm", config.head_dim) if config.qk_norm else None,
                k_norm=norm(f"{at}.self_attn.k_norm", config.head_dim) if config.qk_norm else None,
            )
            qkv = {f"{at}.self_attn.{x}_proj": size for x, size in (("q", q_width), ("k", kv_width), ("v", kv_width))}
            gate_up = {f"{at}.mlp.gate_proj": mlp, f"{at}.mlp.up_proj": mlp}
            return Layer(
                qkv=linear(qkv, hidden, norm(f"{at}.input_layernorm")),
                attention=kernels.attention(attention),
                output=linear({f"{at}.self_attn.o_proj": hidden}, q_width),
                gate_up=linear(gate_up, hidden, norm(f"{at}.post_attention_layernorm"), gated=True),
                down=linear({f"{at}.mlp.down_proj": hidden}, mlp),
            )

        self._dtype = kernels.activation_dtype(dtype)
        self._embedding = weights.read(EMBEDDING, config.vocab_size, hidden).to(kernels.device, copy=True)
        self.layers = [layer(index) for index in range(len(config.layers))]
        head = "model.embed_tokens" if config.tied_embeddings and "lm_head.weight" not in weights else "lm_head"
        self._head = linear({head: config.vocab_size}, hidden, norm("model.norm"))

    @torch.inference_mode()
    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], hidden_layers: Sequence[int] = ()
    ) -> Output:
        """Compute a row for each token, laid out as `spans` says, and store its KV."""
        layout = RowLayout.of(spans, self.kernels.device)
        x = self._embedding[self._indices(tokens)].to(self._dtype)
        states = {}
        for index, layer in enumerate(self.layers):
            if index in hidden_layers:
                states[index] = x
            x = layer.output(layer.attention(layer.qkv(x), layout), residual=x)
            x = layer.down(layer.gate_up(x), residual=x)
        if len(self.layers) in hidden_layers:
            states[len(self.layers)] = x
        return Output(self._head(x[self._indices(logit_rows)]), states)

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        if sources:
            slots = self._indices(sources), self._indices(destinations)
            for layer in self.layers:
                layer.attention.copy_slots(*slots)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.kernels.device)
