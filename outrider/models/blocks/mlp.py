"""The gated MLP."""

from dataclasses import dataclass
from typing import NamedTuple

from outrider.kernels.operations import SILU, Gating, LinearSpec
from outrider.kernels.program import HIDDEN, Instruction
from outrider.kernels.weights import Split
from outrider.models.blocks.base import Block, Instructions, with_residual
from outrider.models.blocks.loader import Loader, Projection, RmsNorm


class MlpWeights(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection

    def specs(self, load: Loader, norm: RmsNorm | None, gating: Gating, scale: float = 1.0) -> list[LinearSpec]:
        """The gate and up projections as one matrix, and then the down projection. Ranks split the inner width."""
        gate_up = [self.gate.outputs(load.part.width), self.up.outputs(load.part.width)]
        return [
            load.linear(gate_up, Split.OUTPUTS, norm=norm, gating=gating),
            load.linear([self.down.inputs(load.part.width)], Split.INPUTS, scale=scale),
        ]


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    norm: RmsNorm
    width: int
    name: str = "mlp"
    gating: Gating = SILU
    bias: bool = False
    output_scale: float = 1.0

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        weights = MlpWeights(
            gate=load.projection(f"{self.name}.gate_proj", self.width, load.hidden_size, self.bias),
            up=load.projection(f"{self.name}.up_proj", self.width, load.hidden_size, self.bias),
            down=load.projection(f"{self.name}.down_proj", load.hidden_size, self.width, self.bias),
        )
        gate_up, down = weights.specs(load, self.norm, self.gating, self.output_scale)
        return [
            Instruction(gate_up, (HIDDEN,), "inner"),
            Instruction(down, with_residual(("inner",), residual), output),
        ]
