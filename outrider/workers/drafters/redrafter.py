"""Drafting with a ReDrafter head: a beam search over a small recurrent network."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.layout import Layout
from outrider.kernels.transfer import upload
from outrider.models.heads import Head
from outrider.models.heads.redrafter import RedrafterConfig, RedrafterHead
from outrider.workers.drafters.growth import Step
from outrider.workers.drafters.head import LastStateDrafter
from outrider.workers.drafters.interface import Draft, DrafterContext
from outrider.workers.drafters.on_device import DeviceDrafter, DeviceNeeds


class _States(dict[tuple[int, ...], Tensor]):
    """This round's recurrent states, by the tokens that they have read, from the root's on."""


class RedrafterDrafter(LastStateDrafter, DeviceDrafter):
    layout = RedrafterConfig

    def __init__(self, head: RedrafterHead, pipeline: LogitsPipeline) -> None:
        super().__init__(head.config.layers, pipeline)
        self._head = head

    @classmethod
    def load(cls, head: Head[RedrafterConfig], context: DrafterContext) -> "RedrafterDrafter":
        tensors = head.tensors()
        return cls(RedrafterHead(head.config, tensors, head.target, context.builder(tensors)), context.pipeline)

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        for draft in drafts:
            states = draft.sequence.private.get(_States)
            states.clear()
            states[()] = self._head.first_state
        return super().catch_up(drafts)

    def logits(self, steps: Mapping[Draft, Step]) -> Tensor:
        def keys(draft: Draft, paths: Sequence[tuple[int, ...]]) -> list[tuple[_States, tuple[int, ...]]]:
            return [(draft.sequence.private.get(_States), (draft.history.tokens[-1], *path)) for path in paths]

        fresh = [key for draft, step in steps.items() for key in keys(draft, [node.path for node in step.fresh])]
        for length in sorted({len(read) for _, read in fresh}):
            level = [(states, read) for states, read in fresh if len(read) == length]
            before = torch.stack([states[read[:-1]] for states, read in level])
            after = self._head.advance(before, upload([read[-1] for _, read in level], before.device))
            for (states, read), state in zip(level, after, strict=True):
                states[read] = state
        wanted = [key for draft, step in steps.items() for key in keys(draft, [node.path for node in step.frontier])]
        hidden = torch.stack([self.state(draft) for draft, step in steps.items() for _ in step.frontier])
        return self._head.logits(hidden, torch.stack([states[read] for states, read in wanted]))

    def device_needs(self) -> DeviceNeeds:
        return DeviceNeeds(feature_width=self._head.config.hidden_size, dtype=self._head.first_state.dtype)

    def read(self, tokens: Tensor, states: Tensor, layouts: Sequence[Layout], roots: Tensor) -> Tensor:
        """An output is the target's hidden state beside the recurrent one."""
        first = self._head.first_state.expand(len(roots), -1)
        return self.advance(tokens[roots], torch.cat([states[roots], first], 1), layouts)

    def advance(self, tokens: Tensor, parents: Tensor, layouts: Sequence[Layout]) -> Tensor:
        hidden, recurrent = parents.chunk(2, 1)
        return torch.cat([hidden, self._head.advance(recurrent.contiguous(), tokens)], 1)

    def predict(self, outputs: Tensor, depth: int) -> Tensor:
        return self._head.logits(*outputs.chunk(2, 1))
