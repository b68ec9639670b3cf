"""The target worker: one forward pass verifies every tree and prefills every chunk of a batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline, Site
from outrider.decoding.tree import DraftTree
from outrider.kernels.interface import Draw
from outrider.kernels.layout import Span
from outrider.models.transformer import Transformer
from outrider.wire.worker_pb2 import HiddenStates, Verdict, VerifyReply, VerifyRequest, VerifyTask
from outrider.workers.sequences import CachedSequence, SequenceTable


@dataclass(frozen=True)
class _Rows:
    """One task's rows of the pass: the tokens that it computes, the last of which is the root, then the nodes."""

    task: VerifyTask
    sequence: CachedSequence
    tree: DraftTree
    first: int  # the first one's index in the pass

    @property
    def root(self) -> int:
        return self.first + self.sequence.end - self.sequence.start - 1

    @property
    def decodes(self) -> bool:
        return self.sequence.end == len(self.sequence.tokens)

    def span(self) -> Span:
        return Span(self.sequence.pages, self.sequence.start, self.root - self.first, self.tree.masks)

    def sites(self) -> dict[int, Site]:
        """The rows that need logits."""
        rows = [*range(self.root, self.root + self.tree.candidates)] if self.decodes else []
        rows += [self.first + readout.row for readout in self.task.readouts]
        offsets = {row: self.tree.depths[row - self.root] if row > self.root else row - self.root for row in rows}
        return {row: self.sequence.site(self.sequence.end - 1 + offset) for row, offset in offsets.items()}


class TargetWorker:
    def __init__(self, model: Transformer, vocab_size: int) -> None:
        self.model = model
        self.sequences = SequenceTable(model)
        self._pipeline = LogitsPipeline(model.kernels, vocab_size)

    def verify(self, request: VerifyRequest) -> VerifyReply:
        with self.sequences.apply(request.call, [task.sequence for task in request.tasks]) as sequences:
            batch: list[_Rows] = []
            tokens: list[int] = []
            for task, sequence in zip(request.tasks, sequences, strict=True):
                tree = DraftTree(tuple(task.tree.tokens), tuple(task.tree.parents), task.tree.scratch)
                batch.append(_Rows(task, sequence, tree, len(tokens)))
                tokens += [*sequence.tokens[sequence.start : sequence.end], *tree.tokens]
            if not batch:
                return VerifyReply()

            sites = {row: site for rows in batch for row, site in rows.sites().items()}
            layers = [layer for task in request.tasks for layer in task.hidden_layers]
            logits, hidden_states = self.model.forward(tokens, [rows.span() for rows in batch], list(sites), layers)
            draws = dict(zip(sites, self._pipeline.draw(logits, list(sites.values())), strict=True))
            index_of = {row: index for index, row in enumerate(sites)}

            verdicts = [_judge(rows, draws) for rows in batch]
            for rows, verdict in zip(batch, verdicts, strict=True):
                for readout in rows.task.readouts:
                    row = rows.first + readout.row
                    token = readout.token if readout.HasField("token") else draws[row].token
                    verdict.readings.append(self._pipeline.read(logits[index_of[row]], token, readout.top_n))
                if rows.task.hidden_layers:
                    verdict.hidden_states.CopyFrom(_accepted_states(rows, verdict, hidden_states))
            return VerifyReply(verdicts=verdicts)


def _judge(rows: _Rows, draws: Mapping[int, Draw]) -> Verdict:
    if not rows.decodes:
        return Verdict()
    at_node = [draws[rows.root + node] for node in range(rows.tree.candidates)]
    path = rows.tree.accept([draw.token for draw in at_node])
    tokens: list[int] = []
    for node in (0, *path):
        if math.isnan(at_node[node].confidence):
            return Verdict(path=path[: len(tokens)], tokens=tokens, error="the model's logits are not finite")
        tokens.append(at_node[node].token)
    return Verdict(path=path, tokens=tokens)


def _accepted_states(rows: _Rows, verdict: Verdict, by_layer: Mapping[int, Tensor]) -> HiddenStates:
    kept = [*range(rows.first, rows.root + 1), *(rows.root + node for node in verdict.path)]
    states = torch.stack([by_layer[layer][kept] for layer in rows.task.hidden_layers], dim=1).cpu()
    dtype = str(states.dtype).removeprefix("torch.")
    return HiddenStates(
        first_position=rows.sequence.start, dtype=dtype, data=states.view(torch.uint8).numpy().tobytes()
    )
