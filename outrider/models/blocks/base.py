"""What a block is, and the blocks that combine others."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from outrider.kernels.operations import AddNormSpec, GateSpec
from outrider.kernels.program import HIDDEN, Instruction
from outrider.kernels.weights import WeightFormat
from outrider.models.blocks.loader import Loader, RmsNorm

Instructions = list[Instruction[object]]

LAYOUT = "layout"
"""Stands for the batch's description, until an instruction has been assigned to a cache group."""


class Block(ABC):
    """A function of the residual stream. It holds only sizes and names, so it can be sent to a worker."""

    @abstractmethod
    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        """They compute `output` = block(HIDDEN) + `residual`. Their operations are specs, not yet built."""


def with_residual(inputs: tuple[str, ...], residual: str | None) -> tuple[str, ...]:
    return inputs if residual is None else (*inputs, residual)


@dataclass(frozen=True)
class Normed(Block):
    """Another block, whose result is normed before it is added to the residual."""

    block: Block
    norm: RmsNorm
    scale_name: str | None = None  # a tensor of one element, which multiplies the sum

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        result = f"{output} before its norm"
        scale = float(load.tensor(self.scale_name, 1)) if self.scale_name else 1.0
        add_norm = AddNormSpec(load.norm(self.norm, load.hidden_size), scale)
        inner = self.block.instructions(load, result, None)
        return [*inner, Instruction(add_norm, with_residual((result,), residual), output)]


@dataclass(frozen=True)
class Gated(Block):
    """Another block, whose result is multiplied by the sigmoid of one number for each row."""

    block: Block
    gate_name: str
    norm: RmsNorm  # of the gate's input

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        result, width = f"{output} before its gate", load.hidden_size
        gate = load.linear([load.projection(self.gate_name, 1, width)], norm=self.norm, format=WeightFormat.DENSE)
        return [
            *self.block.instructions(load, result, None),
            Instruction(gate, (HIDDEN,), "gate"),
            Instruction(GateSpec(width, gate_width=1), with_residual((result, "gate"), residual), output),
        ]


@dataclass(frozen=True)
class SideBySide(Block):
    """The sum of two blocks that read the same input."""

    first: Block
    second: Block

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        partial = f"{output} so far"
        return [*self.first.instructions(load, partial, residual), *self.second.instructions(load, output, partial)]
