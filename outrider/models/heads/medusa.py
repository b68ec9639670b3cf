"""Medusa: head k reads the target's last hidden state, and guesses the token k + 1 places after the root."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.nn import functional

from outrider.kernels.operations import Linear, LinearSpec
from outrider.kernels.weights import Weight
from outrider.models.heads.builder import HeadBuilder
from outrider.models.heads.files import HeadOptions, HeadTensors, Shapes, Target, dense
from outrider.models.loading.hub import Source


@dataclass(frozen=True)
class MedusaConfig:
    FILES: ClassVar[tuple[str, ...]] = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
    kv_bytes_per_token: ClassVar = 0

    layers: tuple[int]  # the target's last hidden state
    hidden_size: int
    vocab_size: int
    heads: int
    blocks: int
    shares_output: bool = False  # the files of version 2 use the target's output matrix

    @staticmethod
    def recognises(config: Mapping[str, Any], source: Source) -> bool:
        return "medusa_num_heads" in config or "medusa_num_layers" in config

    @staticmethod
    def rename(name: str) -> str:
        return re.sub(r"^medusa_heads?\.", "", name)

    @classmethod
    def read(cls, config: Mapping[str, Any], tensors: HeadTensors, target: Target) -> Self:
        """Published configs miscount their heads, so the tensors decide."""
        options = HeadOptions(config)
        options.like_target("hidden_size", target.config.hidden_size)
        options.like_target("vocab_size", target.config.vocab_size)
        options.only("version", "1", "2", 1, 2)
        options.finish("medusa_num_heads", "medusa_num_layers")
        found = [re.match(r"(\d{1,2})\.(\d{1,2})\.(linear\.)?", name) for name in tensors.names]
        head = cls(
            layers=(target.config.layer_count,),
            hidden_size=target.config.hidden_size,
            vocab_size=target.config.vocab_size,
            heads=1 + max((int(match[1]) for match in found if match), default=0),
            blocks=max((int(match[2]) + (1 if match[3] else 0) for match in found if match), default=1),
            shares_output=str(config.get("version")) == "2" and all(match and match[3] for match in found),
        )
        tensors.check(head.shapes())
        return head

    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for head, block in itertools.product(range(self.heads), range(self.blocks)):
            shapes |= dense(f"{head}.{block}.linear", self.hidden_size, self.hidden_size, bias=True)
        for head in range(0 if self.shares_output else self.heads):
            shapes |= dense(f"{head}.{self.blocks}", self.vocab_size, self.hidden_size)
        return shapes


class ResidualStack:
    """Residual SiLU blocks `{at}.{i}.linear`, and then `output`."""

    def __init__(self, build: HeadBuilder, at: str, blocks: int, width: int, output: Linear) -> None:
        self._blocks = [build.linear(f"{at}.{block}.linear", width, width) for block in range(blocks)]
        self._output = output

    def __call__(self, x: Tensor) -> Tensor:
        for block in self._blocks:
            x = x + functional.silu(block(x))
        return self._output(x)


class MedusaHeads:
    def __init__(self, config: MedusaConfig, tensors: HeadTensors, target: Target, build: HeadBuilder) -> None:
        self.config = config
        self._device, self.dtype = build.kernels.device, build.kernels.activation_dtype(tensors.dtype)
        outputs: Sequence[Linear]
        if config.shares_output:
            shared = build.kernels.linear(LinearSpec(Weight(target.output_matrix().to(tensors.dtype), build.format)))
            outputs = [shared] * config.heads
        else:
            names = [f"{head}.{config.blocks}" for head in range(config.heads)]
            outputs = [build.linear(name, config.vocab_size, config.hidden_size) for name in names]
        self._heads = [
            ResidualStack(build, str(head), config.blocks, config.hidden_size, output)
            for head, output in enumerate(outputs)
        ]

    def logits(self, head: int, states: Tensor) -> Tensor:
        return self._heads[head](states.to(self._device, self.dtype))
