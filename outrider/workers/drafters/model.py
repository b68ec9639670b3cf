"""Drafting chains with a small model that shares the target's tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from outrider.decoding.pipeline import LogitsPipeline, Pick, Site
from outrider.kernels.layout import Span
from outrider.models.transformer import Transformer
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Proposal, ProposeReply, Tree
from outrider.workers.draft import DraftJob


@dataclass
class _Chain:
    job: DraftJob
    hit_rates: Sequence[float]
    unseen: list[int]  # the tokens that the next step computes
    tokens: list[int] = field(default_factory=list)
    bands: list[int] = field(default_factory=list)
    chance: float = 1.0  # that the target accepts all of it

    def span(self) -> Span:
        end = self.job.sequence.end + len(self.tokens)
        return Span(self.job.sequence.pages, end - len(self.unseen), len(self.unseen))

    def extend(self, pick: Pick) -> bool:
        """Add a token, and say whether another step is worth taking."""
        task, bands = self.job.task, len(self.hit_rates) - 1
        self.unseen = []
        if pick.failure:
            return False
        self._add(pick.token, min(int(pick.confidence * bands), bands - 1))
        self.add_forced(task.max_len)
        depth = len(self.tokens)
        return depth < task.max_len and (depth > len(task.floors) or self.chance >= task.floors[depth - 1])

    def add_forced(self, up_to: int) -> None:
        """Text that a constraint forces needs no step of its own."""
        history = self.job.sequence.history
        if self.job.task.shortcut and history.guide and up_to > len(self.tokens) and history.walk_to(self.tokens):
            for token in history.guide.forced_tokens()[: up_to - len(self.tokens)]:
                self._add(token, len(self.hit_rates) - 1)

    def proposal(self) -> Proposal:
        tree = Tree(tokens=self.tokens, parents=range(len(self.tokens)))
        return Proposal(tree=tree, bands=self.bands, stored=max(0, len(self.tokens) - len(self.unseen)))

    def _add(self, token: int, band: int) -> None:
        self.unseen.append(token)
        self.tokens.append(token)
        self.bands.append(band)
        self.chance *= self.hit_rates[band]


class ModelDrafter:
    """Draws through the target's pipeline with the target's noise, so that it tends to draw the same tokens."""

    def __init__(self, model: Transformer, vocabulary: Vocabulary) -> None:
        self.model = model
        self.pipeline = LogitsPipeline(model.kernels, vocabulary)

    def propose(self, jobs: Sequence[DraftJob], hit_rates: Sequence[float]) -> ProposeReply:
        chains = [_Chain(job, hit_rates, job.sequence.unseen) for job in jobs]
        for chain in chains:
            chain.add_forced(chain.job.task.max_len - 1)  # the first step has to catch up anyway, and so draws one
        growing, steps = chains, 0
        while growing:
            growing = [chain for chain, pick in self._step(growing) if chain.extend(pick)]
            steps += 1
        return ProposeReply(proposals=[chain.proposal() for chain in chains], steps=steps)

    def _step(self, chains: Sequence[_Chain]) -> list[tuple[_Chain, Pick]]:
        """One pass over every chain's unseen tokens, and a draw for each that is not only catching up."""
        tokens = [token for chain in chains for token in chain.unseen]
        ends = accumulate(len(chain.unseen) for chain in chains)
        drawing = {end - 1: chain for end, chain in zip(ends, chains, strict=True) if chain.job.task.max_len}
        logits = self.model.forward(tokens, [chain.span() for chain in chains], list(drawing)).logits
        picks = self.pipeline.draw(logits, [Site(c.job.sequence.history, c.tokens) for c in drawing.values()])
        return list(zip(drawing.values(), picks, strict=True))
