"""Drafting chains with a small model that shares the target's tokenizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.interface import Draw
from outrider.kernels.layout import Span
from outrider.models.transformer import Transformer
from outrider.wire.worker_pb2 import Proposal, Tree
from outrider.workers.draft import DraftJob


@dataclass
class _Chain:
    job: DraftJob
    unseen: list[int]  # the tokens that the next step computes
    tokens: list[int] = field(default_factory=list)
    bands: list[int] = field(default_factory=list)
    chance: float = 1.0  # that the target accepts all of it

    @property
    def end(self) -> int:
        return self.job.sequence.end + len(self.tokens)

    def extend(self, draw: Draw, hit_rates: Sequence[float]) -> bool:
        """Add a token, and say whether another is worth drafting."""
        confidence = 0.0 if math.isnan(draw.confidence) else draw.confidence
        band = min(int(confidence * len(hit_rates)), len(hit_rates) - 1)
        self.unseen = [draw.token]
        self.tokens.append(draw.token)
        self.bands.append(band)
        self.chance *= hit_rates[band]
        task, depth = self.job.task, len(self.tokens)
        return depth < task.max_len and (depth > len(task.floors) or self.chance >= task.floors[depth - 1])

    def proposal(self) -> Proposal:
        tree = Tree(tokens=self.tokens, parents=range(len(self.tokens)))
        return Proposal(tree=tree, bands=self.bands, stored=max(0, len(self.tokens) - 1))


class ModelDrafter:
    """Draws through the target's pipeline with the target's noise, so that it tends to draw the same tokens."""

    def __init__(self, model: Transformer, vocab_size: int) -> None:
        self.model = model
        self._pipeline = LogitsPipeline(model.kernels, vocab_size)

    def propose(self, jobs: Sequence[DraftJob], hit_rates: Sequence[float]) -> list[Proposal]:
        chains = [_Chain(job, job.sequence.tokens[job.sequence.start : job.sequence.end]) for job in jobs]
        growing = chains
        while growing:
            growing = [chain for chain, draw in self._step(growing) if chain.extend(draw, hit_rates)]
        return [chain.proposal() for chain in chains]

    def _step(self, chains: Sequence[_Chain]) -> list[tuple[_Chain, Draw]]:
        """One pass over every chain's unseen tokens, and a draw for each that is not only catching up."""
        tokens = [token for chain in chains for token in chain.unseen]
        spans = [Span(chain.job.sequence.pages, chain.end - len(chain.unseen), len(chain.unseen)) for chain in chains]
        ends = accumulate(len(chain.unseen) for chain in chains)
        drawing = {end - 1: chain for end, chain in zip(ends, chains, strict=True) if chain.job.task.max_len}
        logits = self.model.forward(tokens, spans, list(drawing)).logits
        draws = self._pipeline.draw(logits, [chain.job.sequence.site(chain.end - 1) for chain in drawing.values()])
        return list(zip(drawing.values(), draws, strict=True))
