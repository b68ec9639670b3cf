"""The native model: a decoder-only transformer whose options cover every supported architecture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels.interface import Attention, AttentionSpec, Kernels, Linear, LinearSpec, Norm
from outrider.kernels.layout import RowLayout, Span
from outrider.models.config import ModelConfig
from outrider.models.rotary import rotary_table
from outrider.models.weights import Weights
from outrider.pages import Window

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


@dataclass(frozen=True)
class _Builder:
    """Builds the layers in order, passing a sequence's first token through each as it is made.

    That token's activations are a hundred times the others': an early layer writes them and a late one takes them
    away again. Rounding to int8 would leave a large remainder, so each matrix is made exact for that one input.
    """

    config: ModelConfig
    weights: Weights
    kernels: Kernels
    int8: bool

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.weights.read(f"{name}.weight", width), self.config.norm_eps)

    def linear(self, x: Tensor, outputs: dict[str, int], norm: str | None = None, gated: bool = False) -> Linear:
        """Several projections of the same input become one matrix."""
        read, inputs = self.weights.read, x.shape[1]
        weight = torch.cat([read(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = [read(f"{name}.bias", size) for name, size in outputs.items() if f"{name}.bias" in self.weights]
        bias, before = torch.cat(biases) if biases else None, self.norm(norm, inputs) if norm else None
        return self.kernels.linear(LinearSpec(weight, bias, before, gated, self.int8, exact_for=x[0]))

    def layer(self, at: str, x: Tensor, attention: AttentionSpec) -> tuple[Layer, Tensor]:
        config = self.config
        if config.qk_norm:
            q_norm, k_norm = (self.norm(f"{at}.self_attn.{name}_norm", config.head_dim) for name in "qk")
            attention = replace(attention, q_norm=q_norm, k_norm=k_norm)
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        widths = {f"{at}.self_attn.{name}_proj": count * config.head_dim for name, count in heads.items()}
        qkv = self.linear(x, widths, f"{at}.input_layernorm")
        attend = self.kernels.attention(attention)
        attended = attend(qkv(x), RowLayout.of([Span([0], 0, 1)], self.kernels.device))
        output = self.linear(attended, {f"{at}.self_attn.o_proj": config.hidden_size})
        x = output(attended, residual=x)
        widths = {f"{at}.mlp.{name}_proj": config.intermediate_size for name in ("gate", "up")}
        gate_up = self.linear(x, widths, f"{at}.post_attention_layernorm", gated=True)
        gated = gate_up(x)
        down = self.linear(gated, {f"{at}.mlp.down_proj": config.hidden_size})
        return Layer(qkv, attend, output, gate_up, down), down(gated, residual=x)


class Transformer:
    """Owns its weights and its pool of KV pages. Which pages a sequence uses is the caller's business."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        *,
        pages: int,
        max_len: int,
        int8: bool = False,
        window: Window | None = None,
    ) -> None:
        self.config, self.kernels, self.pages, self.max_len = config, kernels, pages, max_len
        self.layers_computed = 0
        self._embedding = weights.read(EMBEDDING, config.vocab_size, config.hidden_size).to(kernels.device, copy=True)
        self._dtype = kernels.activation_dtype(self._embedding.dtype)
        rotary = rotary_table(config.rope, config.head_dim, max_len).to(kernels.device)
        shape = AttentionSpec(config.heads, config.kv_heads, config.head_dim, pages, self._embedding.dtype)

        builder, x = _Builder(config, weights, kernels, int8), self._embed([config.first_token])
        self.layers: list[Layer] = []
        for index, options in enumerate(config.layers):
            attention = replace(shape, rotary=rotary if options.rotary else None, window=options.window)
            if window and (options.window or max_len) > window.recent:
                attention = replace(attention, window=window.size, sinks=window.sinks)
            layer, x = builder.layer(f"model.layers.{index}", x, attention)
            self.layers.append(layer)
        head = "model.embed_tokens" if config.tied_embeddings and "lm_head.weight" not in weights else "lm_head"
        self._head = builder.linear(x, {head: config.vocab_size}, "model.norm")

    @torch.inference_mode()
    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], hidden_layers: Sequence[int] = ()
    ) -> Output:
        """Compute a row for each token, laid out as `spans` says, and store its KV."""
        layout = RowLayout.of(spans, self.kernels.device)
        x = self._embed(tokens)
        states = {}
        for index, layer in enumerate(self.layers):
            if index in hidden_layers:
                states[index] = x
            x = layer.output(layer.attention(layer.qkv(x), layout), residual=x)
            x = layer.down(layer.gate_up(x), residual=x)
            self.layers_computed += 1
        if len(self.layers) in hidden_layers:
            states[len(self.layers)] = x
        return Output(self._head(x[self._indices(logit_rows)]), states)

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        if sources:
            slots = self._indices(sources), self._indices(destinations)
            for layer in self.layers:
                layer.attention.copy_slots(*slots)

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        return self._embedding[self._indices(tokens)].to(self._dtype)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.kernels.device)
