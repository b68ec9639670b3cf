"""ReDrafter: the target's last hidden state stays fixed, beside a recurrent state that reads the drafted tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from outrider.models.heads.builder import HeadBuilder
from outrider.models.heads.files import HeadOptions, HeadTensors, Shapes, Target, dense
from outrider.models.heads.medusa import ResidualStack
from outrider.models.loading.hub import Source


@dataclass(frozen=True)
class RedrafterConfig:
    FILES: ClassVar[tuple[str, ...]] = ("model.safetensors", "pytorch_model.bin")
    kv_bytes_per_token: ClassVar = 0

    layers: tuple[int]  # the target's last hidden state
    hidden_size: int
    vocab_size: int
    exit_dim: int
    blocks: int
    rnn: bool

    @staticmethod
    def recognises(config: Mapping[str, Any], source: Source) -> bool:
        return "exit_dim" in config or "num_draft_layers" in config

    @staticmethod
    def rename(name: str) -> str:
        return name

    @classmethod
    def read(cls, config: Mapping[str, Any], tensors: HeadTensors, target: Target) -> Self:
        options = HeadOptions(config)
        options.like_target("hidden_size", target.config.hidden_size)
        options.like_target("vocab_size", target.config.vocab_size)
        head = cls(
            layers=(target.config.layer_count,),
            hidden_size=target.config.hidden_size,
            vocab_size=target.config.vocab_size,
            exit_dim=options.size("exit_dim"),
            blocks=options.take("num_draft_layers", int),
            rnn=options.take("rnn", bool, False),
        )
        options.finish("num_lookback_tokens", "tie_word_embeddings")
        tensors.check(head.shapes())
        return head

    def shapes(self) -> Shapes:
        hidden, width = self.hidden_size, self.exit_dim
        shapes = dense(f"lm_head.{self.blocks}", self.vocab_size, width)
        for block in range(self.blocks):
            shapes |= dense(f"lm_head.{block}.linear", width, width, bias=True)
        if width != 2 * hidden:
            shapes |= dense("input_proj", width, 2 * hidden, bias=True)
        if self.rnn:
            shapes |= dense("rnn_u", hidden, hidden, bias=True) | dense("rnn_w", hidden, hidden)
        return shapes


class RedrafterHead:
    def __init__(self, config: RedrafterConfig, tensors: HeadTensors, target: Target, build: HeadBuilder) -> None:
        self.config = config
        hidden, width, device = config.hidden_size, config.exit_dim, build.kernels.device
        self.first_state = torch.zeros(hidden, dtype=build.kernels.activation_dtype(tensors.dtype), device=device)
        self._embedding = target.embedding().to(device, copy=True)
        self._rnn = [build.linear(name, hidden, hidden) for name in ("rnn_w", "rnn_u") if config.rnn]
        self._project = build.linear("input_proj", width, 2 * hidden) if width != 2 * hidden else None
        output = build.linear(f"lm_head.{config.blocks}", config.vocab_size, width)
        self._stack = ResidualStack(build, "lm_head", config.blocks, width, output)

    def advance(self, states: Tensor, tokens: Tensor) -> Tensor:
        embedded = self._embedding[tokens].to(states.dtype)
        if not self._rnn:
            return embedded + states
        of_token, of_state = self._rnn
        return functional.silu(of_token(embedded, residual=of_state(states)))

    def logits(self, hidden: Tensor, states: Tensor) -> Tensor:
        x = torch.cat([hidden.to(states), states], dim=1)
        return self._stack(self._project(x) if self._project else x)
