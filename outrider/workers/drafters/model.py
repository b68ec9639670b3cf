"""Drafting with a small model that shares the target's tokenizer."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline, RowContext
from outrider.kernels.layout import Layout
from outrider.models.interface import Model
from outrider.models.transformer import Transformer
from outrider.wire.worker_pb2 import CACHE_KIND_CHECKPOINTED, CACHE_KIND_PAGED, CACHE_KIND_PRIVATE, ResetReply
from outrider.workers.description import describe
from outrider.workers.drafters import ahead
from outrider.workers.drafters.growth import Step
from outrider.workers.drafters.interface import Draft, DrafterContext
from outrider.workers.drafters.on_device import DeviceDrafter, DeviceNeeds, Unread
from outrider.workers.sequences import CachedSequence


class ModelDrafter(DeviceDrafter):
    model: Model

    def __init__(self, model: Model, pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self.model = model
        if model.vocab_size < pipeline.vocab_size:  # it never guesses the added tokens that it lacks
            columns = torch.arange(pipeline.vocab_size, device=model.kernels.device)
            self.columns = columns.masked_fill(columns >= model.vocab_size, -1)

    @classmethod
    def create(cls, context: DrafterContext) -> "ModelDrafter":
        return cls(context.load_model(), context.pipeline)

    def describe(self, reply: ResetReply) -> None:
        reply.CopyFrom(describe(self.model))
        # A recurrent state keeps the inputs of one tree's nodes, and drafting ahead grows many trees.
        reply.drafts_ahead = reply.cache == CACHE_KIND_PAGED and not any(group.recurrent for group in reply.groups)
        if reply.cache == CACHE_KIND_CHECKPOINTED:  # a draft model replays by itself, so the coordinator need not
            reply.cache = CACHE_KIND_PRIVATE

    def foresee(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Run the trees that are being verified through the draft model, to guess the target's token at each node."""
        trees = {draft: ahead.nodes_of(draft) for draft in drafts}
        logits = self.logits({draft: Step(nodes, [], nodes) for draft, nodes in trees.items()})
        sites = [RowContext(draft.history, node.path) for draft, nodes in trees.items() for node in nodes]
        picks = iter(self._pipeline.guess(logits, sites, ahead.PICKS, self.columns))
        return [b for d, nodes in trees.items() for b in ahead.branches(d, {node: next(picks) for node in nodes})]

    def logits(self, steps: Mapping[Draft, Step]) -> Tensor:
        """A call's first step also computes the tokens that the cache lacks, the last of which is the root."""
        tokens: list[int] = []
        spans, rows = [], {}
        for sequence, drafts in itertools.groupby(steps, key=lambda draft: draft.sequence):
            masks, stored = sequence.nodes, len(sequence.nodes)
            if not stored:
                tokens += sequence.unseen[:-1]
            for draft in drafts:
                step = steps[draft]
                for node in step.fresh:
                    path, rows[node] = draft.assumed_prefix + node.path, len(tokens)
                    masks[path] = masks.get(path[:-1], 0) | 1 << len(masks)
                    tokens.append(path[-1] if path else sequence.unseen[-1])
                draft.stored = [*step.earlier, *step.fresh][1:]
            spans.append(sequence.span(list(masks.values())[stored:], stored))
        wanted = [rows[node] for step in steps.values() for node in step.frontier]
        return self.model.forward(self._known(tokens), spans, wanted).logits

    def device_needs(self) -> DeviceNeeds | None:
        """A recurrent state cannot skip the rows that are only padding."""
        model = self.model
        if isinstance(model, Transformer) and all(group.kind != "recurrent" for group in model.groups):
            return DeviceNeeds(model.groups, model.max_len)
        return None

    def read(self, tokens: Tensor, states: Tensor, layouts: Sequence[Layout], roots: Tensor) -> Tensor:
        return self.advance(tokens, states, layouts)[roots]

    def advance(self, tokens: Tensor, parents: Tensor, layouts: Sequence[Layout]) -> Tensor:
        assert isinstance(self.model, Transformer)
        return self.model.compute(
            tokens if self.columns is None else tokens * (tokens < self.model.vocab_size), layouts
        )

    def predict(self, outputs: Tensor, depth: int) -> Tensor:
        assert isinstance(self.model, Transformer)
        return self.model.logits(outputs)

    def take_unread(self, sequences: Sequence[CachedSequence], most: int) -> list[Unread]:
        if behind := [sequence for sequence in sequences if sequence.end - sequence.start > most]:
            tokens = [token for sequence in behind for token in sequence.unseen[:-1]]
            self.model.forward(self._known(tokens), [sequence.span(()) for sequence in behind], [])
            for sequence in behind:
                sequence.start = sequence.end - 1
        return [Unread(sequence.unseen) for sequence in sequences]

    def first_entry(self, sequence: CachedSequence, entries: int) -> int:
        return sequence.start

    def _known(self, tokens: list[int]) -> list[int]:
        """It reads the added tokens that it lacks as token 0, which can only cost a few guesses."""
        return tokens if self.columns is None else [token if token < self.model.vocab_size else 0 for token in tokens]
