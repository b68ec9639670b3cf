"""Drafting with a small model that shares the target's tokenizer."""

from collections.abc import Mapping

from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.layout import Span
from outrider.models.interface import Model
from outrider.wire.worker_pb2 import CACHE_KIND_CHECKPOINTED, CACHE_KIND_PRIVATE, ResetReply
from outrider.workers.description import describe
from outrider.workers.drafters.growth import GrowingDrafter, Step
from outrider.workers.drafters.interface import Draft


class ModelDrafter(GrowingDrafter):
    model: Model

    def __init__(self, model: Model, pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self.model = model

    def describe(self, reply: ResetReply) -> None:
        reply.CopyFrom(describe(self.model))
        if reply.cache == CACHE_KIND_CHECKPOINTED:  # nobody counts a drafter's replays, so its model sees to them
            reply.cache = CACHE_KIND_PRIVATE

    def logits(self, steps: Mapping[Draft, Step]) -> Tensor:
        """The first step also computes the tokens that the cache lacks, the last of which is the root."""
        tokens: list[int] = []
        spans, rows = [], []
        for draft, step in steps.items():
            sequence = draft.sequence
            plain = [] if step.earlier else sequence.unseen[:-1]
            start = sequence.end - 1 + len(step.earlier) - len(plain)
            masks = step.masks(draft, step.fresh)
            spans.append(Span(sequence.pages, start, len(plain), masks, len(step.earlier), sequence.private))
            rows += [len(tokens) + len(plain) + step.fresh.index(node) for node in step.frontier]
            tokens += [*plain, *(node.path[-1] if node.path else sequence.unseen[-1] for node in step.fresh)]
            draft.stored = [*step.earlier, *step.fresh][1:]
        return self.model.forward(tokens, spans, rows).logits
