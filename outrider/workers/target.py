"""The target worker: one forward pass verifies every tree and prefills every chunk of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.decoding.pipeline import Failure, LogitsPipeline, Pick, Site
from outrider.decoding.tree import DraftTree
from outrider.kernels.layout import Span
from outrider.models.interface import Model
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import HiddenStates, ResetReply, Verdict, VerifyReply, VerifyRequest, VerifyTask
from outrider.workers.features import pack_states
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
        return self.sequence.end == len(self.sequence.history.tokens)

    def span(self) -> Span:
        sequence = self.sequence
        return Span(sequence.pages, sequence.start, self.root - self.first, self.tree.masks, private=sequence.private)

    def sites(self) -> dict[int, Site]:
        """The rows to draw at."""
        nodes = [*range(len(self.tree.paths))] if self.decodes and not self.task.candidates else []
        nodes += [self.first + r.row - self.root for r in self.task.readouts if not r.HasField("token")]
        history = self.sequence.history
        return {
            self.root + node: Site(history, self.tree.paths[node]) if self.decodes and node >= 0 else self._inside(node)
            for node in nodes
        }

    def reads(self) -> list[int]:
        """The rows whose logits are needed for something else."""
        return [*[self.root] * self.decodes, *(self.first + readout.row for readout in self.task.readouts)]

    def _inside(self, offset: int) -> Site:
        """A row that known tokens follow has only its noise and its filters: the history has moved on."""
        return Site(self.sequence.history.bare(self.sequence.end + offset))


class TargetWorker:
    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self.model = model
        self.pipeline = LogitsPipeline(model.kernels, vocabulary)
        self.sequences = SequenceTable(model, self.pipeline)

    @property
    def progress(self) -> int:
        return self.model.layers_computed

    def describe(self) -> ResetReply:
        return self.model.describe()

    def verify(self, request: VerifyRequest) -> VerifyReply:
        with self.sequences.apply(request.call, [task.sequence for task in request.tasks]) as sequences:
            batch: list[_Rows] = []
            tokens: list[int] = []
            for task, sequence in zip(request.tasks, sequences, strict=True):
                tree = DraftTree(tuple(task.tree.tokens), tuple(task.tree.parents), task.tree.scratch)
                batch.append(_Rows(task, sequence, tree, len(tokens)))
                tokens += [*sequence.unseen, *tree.tokens]
            if not batch:
                return VerifyReply()

            sites = {row: site for rows in batch for row, site in rows.sites().items()}
            wanted = list(dict.fromkeys([*sites, *(row for rows in batch for row in rows.reads())]))
            layers = [layer for task in request.tasks for layer in task.features.layers]
            logits, hidden_states = self.model.forward(tokens, [rows.span() for rows in batch], wanted, layers)
            picks = dict(zip(sites, self.pipeline.draw(logits[: len(sites)], list(sites.values())), strict=True))
            logits_at = dict(zip(wanted, logits, strict=True))

            verdicts = [self._judge(rows, picks, logits_at) for rows in batch]
            for rows, verdict in zip(batch, verdicts, strict=True):
                for readout in rows.task.readouts:
                    row = rows.first + readout.row
                    token = readout.token if readout.HasField("token") else picks[row].token
                    verdict.readings.append(self.pipeline.read(logits_at[row], token, readout.top_n))
                if rows.task.features.layers:
                    verdict.hidden_states.CopyFrom(_accepted_states(rows, verdict, hidden_states))
            return VerifyReply(verdicts=verdicts)

    def _judge(self, rows: _Rows, picks: Mapping[int, Pick], logits_at: Mapping[int, Tensor]) -> Verdict:
        history = rows.sequence.history
        if not rows.decodes:
            return Verdict()
        if rows.task.candidates:
            ranked = self.pipeline.rank(logits_at[rows.root], history, rows.task.candidates)
            if isinstance(ranked, Failure):
                return Verdict(error=ranked.message, error_code=ranked.code)
            alternatives = self.pipeline.read(logits_at[rows.root], 0, history.settings.logprobs)
            return Verdict(candidates=ranked, logprobs=[alternatives])

        at_node = [picks[rows.root + node] for node in range(len(rows.tree.paths))]
        draws = [pick.token for pick in at_node]
        verdict = Verdict(path=rows.tree.accept(draws), scratch_draws=draws[rows.tree.candidates :])
        for node in [0, *verdict.path]:
            token, _, failure = at_node[node]
            if failure:
                verdict.error, verdict.error_code = failure
                del verdict.path[len(verdict.tokens) :]
                break
            verdict.tokens.append(token)
            if history.settings.HasField("logprobs"):
                top_n = history.settings.logprobs
                verdict.logprobs.append(self.pipeline.read(logits_at[rows.root + node], token, top_n))
        return verdict


def _accepted_states(rows: _Rows, verdict: Verdict, by_layer: Mapping[int, Tensor]) -> HiddenStates:
    kept = [*range(rows.first, rows.root + 1), *(rows.root + node for node in verdict.path)]
    skipped = len(kept) - 1 if rows.task.features.newest_only else 0
    states = torch.stack([by_layer[layer][kept[skipped:]] for layer in rows.task.features.layers], dim=1)
    return pack_states(states, rows.sequence.start + skipped)
