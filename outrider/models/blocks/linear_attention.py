"""Linear attention by the gated delta rule, which keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from outrider.kernels.operations import DeltaNetSpec
from outrider.kernels.program import HIDDEN, Instruction
from outrider.kernels.weights import Split
from outrider.models.blocks.base import LAYOUT, Block, Instructions, with_residual
from outrider.models.blocks.loader import Loader, Projection, RmsNorm


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Block):
    norm: RmsNorm
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        own, hidden, values = load.within("linear_attn"), load.hidden_size, self.value_heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + values
        by_value_head = partial(load.part.heads, count=self.value_heads, kind="linear value heads")
        projections = [
            *map(Projection, self._own_channels(load, own.tensor("in_proj_qkv.weight", channels, hidden))),
            own.projection("in_proj_z", values, hidden).outputs(by_value_head),
            own.projection("in_proj_b", self.value_heads, hidden).outputs(by_value_head),
            own.projection("in_proj_a", self.value_heads, hidden).outputs(by_value_head),
        ]
        delta_net = DeltaNetSpec(
            key_heads=max(1, self.key_heads // load.part.ranks),
            value_heads=self.value_heads // load.part.ranks,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            convolution=torch.cat(self._own_channels(load, own.tensor("conv1d.weight", channels, 1, self.taps)[:, 0])),
            decay_rates=by_value_head(own.tensor("A_log", self.value_heads)).float().exp(),
            decay_bias=by_value_head(own.tensor("dt_bias", self.value_heads)),
            norm=own.norm(RmsNorm("norm", self.norm.eps), self.value_dim),
            slots=0,  # its cache group decides these two
            max_nodes=0,
        )
        out_proj = load.linear([own.projection("out_proj", hidden, values).inputs(by_value_head)], Split.INPUTS)
        return [
            Instruction(load.linear(projections, Split.OUTPUTS, norm=self.norm), (HIDDEN,), "projected"),
            Instruction(delta_net, ("projected", LAYOUT), "attended"),
            Instruction(out_proj, with_residual(("attended",), residual), output),
        ]

    def _own_channels(self, load: Loader, channels: Tensor) -> list[Tensor]:
        """This rank's queries, keys and values."""
        keys = self.key_heads * self.key_dim
        q, k, v = channels.tensor_split([keys, 2 * keys])
        by_key_head = partial(load.part.shared_heads, count=self.key_heads, kind="linear key heads")
        return [by_key_head(q), by_key_head(k), load.part.heads(v, self.value_heads, "linear value heads")]
