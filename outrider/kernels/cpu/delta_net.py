"""Linear attention, and its states in the form that csrc/delta_net.h reads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels import _native
from outrider.kernels.cpu.native import PANEL, NativeOperation, address, float_copy, round_up
from outrider.kernels.layout import Layout, StateLayout
from outrider.kernels.operations import DeltaNetSpec


class StateLimits(NamedTuple):
    """The states and nodes that a layout may name."""

    slots: int
    max_nodes: int

    def check(self, layout: Layout) -> None:
        if not isinstance(layout, StateLayout):
            raise TypeError("linear attention needs the layout of a recurrent cache group")
        for span in layout.spans:
            use = span.state
            if not all(0 <= slot < self.slots for slot in (use.slot, use.checkpoint_slot or 0)):
                raise ValueError(f"state {use.slot} or checkpoint {use.checkpoint_slot} is out of range")
            nodes = range(span.stored, span.stored + len(span.tree_masks))
            if not all(0 <= node < self.max_nodes for node in (*use.accepted, *nodes)):
                raise ValueError(f"a node is out of range: a tree can have at most {self.max_nodes}")
            if any(mask >> node != 1 for node, mask in zip(nodes, span.tree_masks, strict=True)):
                raise ValueError("the highest bit of a node's mask must be its own")


class CpuDeltaNet(NativeOperation):
    parameters = ("x", "layout")
    pools: Sequence[Tensor]

    def __init__(self, spec: DeltaNetSpec, instruction_set: int) -> None:
        taps = spec.convolution.shape[-1]
        if spec.value_heads % spec.key_heads:
            raise ValueError(f"{spec.value_heads} value heads cannot share {spec.key_heads} key heads")
        if taps < 1:
            raise ValueError("the convolution has no taps")
        self.limits = StateLimits(spec.slots, spec.max_nodes)
        self._convolution = float_copy(spec.convolution.T, taps, spec.channels)
        self._decay_rates = float_copy(spec.decay_rates, spec.value_heads)
        self._decay_bias = float_copy(spec.decay_bias, spec.value_heads)
        self._norm = float_copy(spec.norm.weight, spec.value_dim)

        head = (round_up(spec.value_dim, PANEL) // PANEL, round_up(spec.key_dim, PANEL), PANEL)
        memories = torch.empty((spec.slots, spec.value_heads, *head), dtype=torch.float32)
        recent = torch.empty((spec.slots, taps - 1, spec.channels), dtype=torch.float32)
        nodes = torch.empty((spec.slots, spec.max_nodes, spec.inputs), dtype=torch.float32)
        self.pools = (memories, recent, nodes)
        description = _native.describe(
            "delta_net",
            memories=address(memories),
            recent=address(recent),
            nodes=address(nodes),
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            taps=taps,
            max_nodes=spec.max_nodes,
            convolution=address(self._convolution),
            decay_rates=address(self._decay_rates),
            decay_bias=address(self._decay_bias),
            norm=address(self._norm),
            eps=spec.norm.eps,
        )
        super().__init__(instruction_set, description, {"x": spec.inputs}, spec.outputs)

    def __call__(self, x: Tensor, layout: StateLayout) -> Tensor:
        self.limits.check(layout)
        return self._run(x, layout=layout)
