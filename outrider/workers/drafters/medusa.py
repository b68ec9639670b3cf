"""Drafting with Medusa heads, one for each depth."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from outrider.config import EngineConfig
from outrider.decoding.pipeline import LogitsPipeline
from outrider.errors import StartupError
from outrider.kernels.layout import Layout
from outrider.models.heads import Head
from outrider.models.heads.medusa import MedusaConfig, MedusaHeads
from outrider.shapes import Choices
from outrider.workers.drafters.growth import Step
from outrider.workers.drafters.head import LastStateDrafter
from outrider.workers.drafters.interface import Draft, DrafterContext, Node
from outrider.workers.drafters.on_device import DeviceDrafter, DeviceNeeds


class MedusaDrafter(LastStateDrafter, DeviceDrafter):
    """Trees follow the heads' confidence, unless `choices` fixes their shape."""

    layout = MedusaConfig

    def __init__(self, heads: MedusaHeads, pipeline: LogitsPipeline, choices: Choices = ()) -> None:
        super().__init__(heads.config.layers, pipeline)
        self.max_depth = heads.config.heads
        self._heads = heads
        self._ranks: dict[tuple[int, ...] | None, list[int]] = {}  # by the ranks of a node, those of its children
        for choice in choices:
            self._ranks.setdefault(choice[:-1], []).append(choice[-1])

    @classmethod
    def check_flags(cls, head: Head[MedusaConfig], flags: EngineConfig) -> None:
        depth = max(map(len, flags.choices), default=0)
        if depth > head.config.heads:
            raise StartupError(f"--medusa-choices is {depth} deep, but {flags.draft} has {head.config.heads} heads")

    @classmethod
    def load(cls, head: Head[MedusaConfig], context: DrafterContext) -> "MedusaDrafter":
        tensors = head.tensors()
        heads = MedusaHeads(head.config, tensors, head.target, context.builder(tensors))
        return cls(heads, context.pipeline, context.flags.choices)

    def choose(self, draft: Draft, best: Mapping[Node, float], computed: Sequence[Node], count: int) -> list[Node]:
        if not self._ranks:
            return super().choose(draft, best, computed, count)
        return [node for node in best if node.ranks in self._ranks and count == len(node.path) < draft.task.max_len]

    def branches(self, draft: Draft, node: Node, chance: float) -> tuple[Sequence[int], float]:
        return (self._ranks[node.ranks], 0) if self._ranks else super().branches(draft, node, chance)

    def logits(self, steps: Mapping[Draft, Step]) -> Tensor:
        """A draft's nodes of one depth share their logits, which are computed once. Penalties and masks may differ."""
        wanted = [(len(node.path), draft) for draft, step in steps.items() for node in step.frontier]
        rows: dict[tuple[int, Draft], Tensor] = {}
        for depth in {depth for depth, _ in wanted}:
            keys = [key for key in dict.fromkeys(wanted) if key[0] == depth]
            states = torch.stack([self.state(draft) for _, draft in keys])
            rows.update(zip(keys, self._heads.logits(depth, states), strict=True))
        return torch.stack([rows[key] for key in wanted])

    def device_needs(self) -> DeviceNeeds | None:
        """A tree of a fixed shape is grown by the host."""
        return (
            None if self._ranks else DeviceNeeds(feature_width=self._heads.config.hidden_size, dtype=self._heads.dtype)
        )

    def read(self, tokens: Tensor, states: Tensor, layouts: Sequence[Layout], roots: Tensor) -> Tensor:
        return states[roots]

    def advance(self, tokens: Tensor, parents: Tensor, layouts: Sequence[Layout]) -> Tensor:
        return parents

    def predict(self, outputs: Tensor, depth: int) -> Tensor:
        return self._heads.logits(min(depth, self.max_depth - 1), outputs)  # a deeper step is only padding
