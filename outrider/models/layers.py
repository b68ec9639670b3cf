"""Turning a checkpoint's named tensors into a back end's operations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import SILU, Attention, AttentionSpec, Linear, LinearSpec, Norm
from outrider.kernels.reference.linear import rms_norm
from outrider.kernels.weights import Weight, WeightFormat


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class Layer(NamedTuple):
    """`kernels/csrc/layers.c` is its twin, for short passes on a CPU."""

    qkv: Linear
    attention: Attention
    output: Linear
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, residual: Tensor, layout: RowLayout) -> Tensor:
        x = self.output(self.attention(self.qkv(x), layout), residual=residual)
        return self.down(self.gate_up(x), residual=x)


@dataclass(frozen=True)
class Builder:
    """Where a method takes `x`, that is the width of the input, or else one row of input for int8 to be exact on."""

    weights: Tensors
    kernels: Kernels
    int8: bool
    norm_eps: float = 0.0

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.weights.read(f"{name}.weight", width), self.norm_eps)

    def rms_norm(self, name: str, width: int) -> Callable[[Tensor], Tensor]:
        """For a norm that is not fused into the next matrix."""
        weight = self.norm(name, width).weight.to(self.kernels.device, torch.float32, copy=True)
        return partial(rms_norm, norm=Norm(weight, self.norm_eps))

    def linear(self, x: Tensor | int, outputs: dict[str, int], norm: str | None = None, gated: bool = False) -> Linear:
        """Several projections of the same input become one matrix."""
        read, (inputs, exact_for) = self.weights.read, (x, None) if isinstance(x, int) else (x.shape[1], x[0])
        parts = [read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]  # the kernels copy it anyway
        biases = {name: read(f"{name}.bias", size) for name, size in outputs.items() if f"{name}.bias" in self.weights}
        bias = None
        if biases:
            bias = torch.cat([biases.get(name, weight.new_zeros(size)) for name, size in outputs.items()])
        before = self.norm(norm, inputs) if norm else None
        return self.kernels.linear(
            LinearSpec(
                Weight(weight, WeightFormat.INT8 if self.int8 else WeightFormat.DENSE),
                bias,
                before,
                SILU if gated else None,
                exact_for=exact_for,
            )
        )

    def qkv(self, x: Tensor | int, at: str, attention: AttentionSpec, norm: str | None = None) -> Linear:
        heads = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads}
        return self.linear(x, {f"{at}.{name}_proj": count * attention.head_dim for name, count in heads.items()}, norm)

    def gate_up(self, x: Tensor | int, at: str, width: int) -> Linear:
        widths = {f"{at}.mlp.{name}_proj": width for name in ("gate", "up")}
        return self.linear(x, widths, f"{at}.post_attention_layernorm", gated=True)

    def with_qk_norm(self, attention: AttentionSpec, at: str) -> AttentionSpec:
        q_norm, k_norm = (self.norm(f"{at}.{name}_norm", attention.head_dim) for name in "qk")
        return replace(attention, q_norm=q_norm, k_norm=k_norm)
