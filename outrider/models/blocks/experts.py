"""A mixture of experts, and the ways in which checkpoints store one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from outrider.errors import StartupError
from outrider.kernels.operations import SILU, ExpertsSpec, Gating, LinearSpec
from outrider.kernels.program import HIDDEN, Instruction
from outrider.kernels.weights import WeightFormat
from outrider.models.blocks.base import LAYOUT, Block, Instructions, with_residual
from outrider.models.blocks.loader import Loader, Projection, RmsNorm
from outrider.models.blocks.mlp import MlpWeights


class ExpertStorage(Protocol):
    @property
    def router(self) -> str:
        """The name of the router's projection."""

    def is_in(self, load: Loader) -> bool: ...

    def read(self, load: Loader, count: int, width: int) -> Iterator[MlpWeights]: ...


@dataclass(frozen=True)
class SeparateExperts:
    """Three matrices for each expert."""

    router: str = "mlp.gate"
    name: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def is_in(self, load: Loader) -> bool:
        return load.has(f"{self.name}.0.{self.projections[0]}.weight")

    def read(self, load: Loader, count: int, width: int) -> Iterator[MlpWeights]:
        for expert in range(count):
            gate, up, down = (f"{self.name}.{expert}.{projection}" for projection in self.projections)
            yield MlpWeights(
                load.projection(gate, width, load.hidden_size),
                load.projection(up, width, load.hidden_size),
                load.projection(down, load.hidden_size, width),
            )


@dataclass(frozen=True)
class StackedExperts:
    """Two tensors for all experts: [experts, gate and then up, hidden], and [experts, hidden, width]."""

    router: str = "mlp.gate"
    gate_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"

    def is_in(self, load: Loader) -> bool:
        return load.has(self.gate_up)

    def read(self, load: Loader, count: int, width: int) -> Iterator[MlpWeights]:
        gate_ups = load.tensor(self.gate_up, count, 2 * width, load.hidden_size)
        downs = load.tensor(self.down, count, load.hidden_size, width)
        for gate_up, down in zip(gate_ups, downs, strict=True):
            yield MlpWeights(Projection(gate_up[:width]), Projection(gate_up[width:]), Projection(down))


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(Block):
    """Every rank has a slice of every expert, so that the ranks' work is even whatever the router chooses."""

    norm: RmsNorm
    count: int
    top_k: int
    width: int  # of one expert
    storages: tuple[ExpertStorage, ...] = (SeparateExperts(), StackedExperts())  # a checkpoint uses one of them
    renormalize: bool = True
    gating: Gating = SILU
    router_bias: bool = False
    output_scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise StartupError(f"its config.json has each token use {self.top_k} of {self.count} experts")

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        storage = next((storage for storage in self.storages if storage.is_in(load)), self.storages[0])
        mlps = [weights.specs(load, None, self.gating) for weights in storage.read(load, self.count, self.width)]
        norm = load.norm(self.norm, load.hidden_size)
        experts = ExpertsSpec(
            gate_up=[replace(gate_up, norm=norm) for gate_up, _ in mlps],
            down=[down for _, down in mlps],
            top_k=self.top_k,
            renormalize=self.renormalize,
            scales=self.scales(load),
            counter=torch.zeros((), dtype=torch.int32),  # the model puts in one that all its layers share
        )
        return [
            Instruction(self.router(load, storage.router), (HIDDEN,), "scores"),
            Instruction(experts, with_residual((HIDDEN, "scores", LAYOUT), residual), output),
        ]

    def router(self, load: Loader, name: str) -> LinearSpec:
        """It is never quantised: it is small, and its rounding errors would change which experts run."""
        projection = load.projection(name, self.count, load.hidden_size, self.router_bias)
        return load.linear([projection], norm=self.norm, format=WeightFormat.DENSE)

    def scales(self, load: Loader) -> Tensor:
        return torch.full((self.count,), self.output_scale, dtype=torch.float32)
