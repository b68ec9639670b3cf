"""Tensor parallelism: each rank builds a narrower model from its own slices of the weights.

Blocks split their heads and their inner widths, and the embedding and the output head split the vocabulary. A matrix
that is split by its inputs gives partial sums. The ranks add those up at once, whatever the model does with them next.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.operations import ExpertsSpec, LinearSpec
from outrider.kernels.program import Instruction
from outrider.kernels.weights import Split
from outrider.models.blocks.base import Instructions
from outrider.models.blocks.loader import Tensors
from outrider.models.config import ModelConfig
from outrider.models.interface import Abilities
from outrider.models.parallel.ranks import Ranks
from outrider.models.parallel.slicing import RankSlice
from outrider.models.transformer import Transformer


class Shard(Transformer):
    """All ranks must make the same calls in the same order, from construction on."""

    def __init__(self, config: ModelConfig, weights: Tensors, kernels: Kernels, ranks: Ranks, **options: Any) -> None:
        self._ranks, self._part = ranks, RankSlice(ranks.rank, ranks.size)
        super().__init__(config, weights, kernels, **options)
        self._reports = ranks.exchange([kernels.name, *kernels.warnings])

    def abilities(self) -> Abilities:
        """Of the group: any rank's kernels may have fallen back."""
        runs_on = "; ".join(dict.fromkeys(name for name, *_ in self._reports))
        warnings = [f"rank {rank}: {text}" for rank, (_, *texts) in enumerate(self._reports) if rank for text in texts]
        own = super().abilities()
        return own._replace(runs_on=runs_on, warnings=[*own.warnings, *warnings], rank_pids=self._ranks.pids)

    def _embed(self, tokens: Tensor) -> Tensor:
        width = len(self._embeddings[0])
        is_ours = tokens // width == self._ranks.rank
        return self._ranks.sum(super()._embed(tokens % width) * is_ours[:, None])

    def _logits(self, x: Tensor) -> Tensor:
        part = super()._logits(x)
        return torch.cat(self._ranks.gather(part), dim=1) if len(x) else part.repeat(1, self._ranks.size)

    def _across_ranks(self, instructions: Instructions) -> Iterator[Instruction[object]]:
        for instruction in instructions:
            if addend := _without_bias_and_residual(instruction):
                yield instruction if self._ranks.rank == 0 else addend
                yield Instruction(self._ranks.sum, (instruction.output,), instruction.output)
            else:
                yield instruction

    def _agree(self, holds: bool) -> bool:
        return self._ranks.agree(holds)


def _without_bias_and_residual(instruction: Instruction[object]) -> Instruction[object] | None:
    """If it gives a partial sum: what every rank but the first runs, since those two must be added only once."""
    spec, inputs, output = instruction
    if isinstance(spec, LinearSpec) and spec.weight.split is Split.INPUTS:
        return Instruction(replace(spec, bias=None), inputs[:1], output)
    if isinstance(spec, ExpertsSpec) and spec.down[0].weight.split is Split.INPUTS:
        return Instruction(replace(spec, down=[replace(down, bias=None) for down in spec.down]), inputs[:3], output)
    return None
