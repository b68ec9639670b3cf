"""Drafting with a small model that shares the target's tokenizer."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline, RowContext
from outrider.models.interface import Model
from outrider.wire.worker_pb2 import CACHE_KIND_CHECKPOINTED, CACHE_KIND_PAGED, CACHE_KIND_PRIVATE, ResetReply
from outrider.workers.description import describe
from outrider.workers.drafters import ahead
from outrider.workers.drafters.growth import GrowingDrafter, Step
from outrider.workers.drafters.interface import Draft, DrafterContext


class ModelDrafter(GrowingDrafter):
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
        if self.columns is not None:  # and it reads them as token 0, which can only cost a few guesses
            tokens = [token if token < self.model.vocab_size else 0 for token in tokens]
        return self.model.forward(tokens, spans, wanted).logits
