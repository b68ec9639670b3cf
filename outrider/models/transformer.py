"""The native model: a decoder-only transformer whose options cover every supported architecture."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from outrider.kernels.interface import Kernels, StepSpec
from outrider.kernels.layout import Layout, RowLayout, Span
from outrider.kernels.operations import AttentionSpec
from outrider.kernels.program import Instruction
from outrider.kernels.transfer import upload
from outrider.models.config import ModelConfig
from outrider.models.interface import Abilities, Output
from outrider.models.layers import Builder, Layer, Tensors
from outrider.models.rotary import rotary_table
from outrider.pages import CacheGroup, Window

EMBEDDING = "model.embed_tokens.weight"


def _layer(config: ModelConfig, build: Builder, at: str, x: Tensor, attention: AttentionSpec) -> tuple[Layer, Tensor]:
    """Layers are built in order, and a sequence's first token, `x`, is passed through each as it is made.

    That token's activations are a hundred times the others': an early layer writes them and a late one takes them
    away again. Rounding to int8 would leave a large remainder, so each matrix is made exact for that one input.
    """
    if config.qk_norm:
        attention = build.with_qk_norm(attention, f"{at}.self_attn")
    qkv = build.qkv(x, f"{at}.self_attn", attention, f"{at}.input_layernorm")
    attend = build.kernels.attention(attention)
    attended = attend(qkv(x), RowLayout.of([Span([0], 0, 1)], build.kernels.device))
    output = build.linear(attended, {f"{at}.self_attn.o_proj": config.hidden_size})
    x = output(attended, residual=x)
    gate_up = build.gate_up(x, at, config.intermediate_size)
    gated = gate_up(x)
    down = build.linear(gated, {f"{at}.mlp.down_proj": config.hidden_size})
    return Layer(qkv, attend, output, gate_up, down), down(gated, residual=x)


class Transformer:
    """Owns its weights and its pool of KV pages. Which pages a sequence uses is the caller's business."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Tensors,
        kernels: Kernels,
        *,
        pages: int,
        max_len: int,
        int8: bool = False,
        window: Window | None = None,
        taps: Collection[int] = (),
        warnings: Sequence[str] = (),
    ) -> None:
        """`taps` are the layers whose hidden states will usually be asked for."""
        self.config, self.kernels, self.pages, self.max_len = config, kernels, pages, max_len
        self.progress = 0
        self._warnings = warnings
        self._embedding = weights.read(EMBEDDING, config.vocab_size, config.hidden_size).to(kernels.device, copy=True)
        self._dtype = kernels.activation_dtype(self._embedding.dtype)
        rotary = rotary_table(config.rope, config.head_dim, max_len).to(kernels.device)
        shape = AttentionSpec(config.heads, config.kv_heads, config.head_dim, pages, self._embedding.dtype)

        builder, x = Builder(weights, kernels, int8, config.norm_eps), self._embed([config.first_token])
        self.layers: list[Layer] = []
        for index, options in enumerate(config.layers):
            attention = replace(shape, rotary=rotary if options.rotary else None, window=options.window)
            if window and (options.window or max_len) > window.recent:
                attention = replace(attention, window=window.size, sinks=window.sinks)
            layer, x = _layer(config, builder, f"model.layers.{index}", x, attention)
            self.layers.append(layer)
        head = "model.embed_tokens" if config.tied_embeddings and "lm_head.weight" not in weights else "lm_head"
        self._head = builder.linear(x, {head: config.vocab_size}, "model.norm")
        self._final_norm = builder.rms_norm("model.norm", config.hidden_size)
        self._move = kernels.mover([layer.attention for layer in self.layers])
        step = StepSpec(
            self._compute,
            config.hidden_size,
            self._dtype,
            [CacheGroup("full", pages)],
            max_len,
            taps,
            layers=[[Instruction(operation, (), "") for operation in layer] for layer in self.layers],
        )
        self._step = kernels.step(step)

    def abilities(self) -> Abilities:
        return Abilities(self.pages, self.max_len, warnings=self._warnings)

    @torch.inference_mode()
    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], taps: Sequence[int] = ()
    ) -> Output:
        """Compute a row for each token, laid out as `spans` says, and store its KV."""
        last = len(self.layers)
        states = self._step(self._embed(tokens), spans, taps)
        self.progress += 1  # a graph counts none, nor does a native pass
        logits = self._logits(states[last][self._indices(logit_rows)])
        return Output(logits, {i: self._final_norm(states[i]) if i == last else states[i] for i in set(taps)})

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        if sources:
            self._move(self._indices(sources), self._indices(destinations))

    def _compute(self, x: Tensor, layouts: Sequence[Layout], taps: Collection[int]) -> dict[int, Tensor]:
        states = {}
        for index, layer in enumerate(self.layers):
            if index in taps:
                states[index] = x
            x = layer(x, x, cast(RowLayout, layouts[0]))
            self.progress += 1
        return states | {len(self.layers): x}

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        return self._embedding[self._indices(tokens)].to(self._dtype)

    def _logits(self, x: Tensor) -> Tensor:
        return self._head(x)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload(values, self.kernels.device)
