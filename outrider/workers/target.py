"""The target worker: one forward pass verifies every tree and prefills every chunk of a batch.

Sampling, acceptance and log probabilities are queued on the device behind the pass, so the host waits only once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.decoding.forced import forced
from outrider.decoding.pipeline import Deferred, DrawnToken, Failure, LogitsPipeline, RowContext
from outrider.decoding.tree import DraftTree
from outrider.kernels import transfer
from outrider.kernels.interface import Guesses
from outrider.kernels.layout import Span
from outrider.models.interface import Model
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import (
    ExpertCounts,
    HiddenStates,
    Reading,
    ResetReply,
    Verdict,
    VerifyReply,
    VerifyRequest,
    VerifyTask,
)
from outrider.workers.description import describe
from outrider.workers.features import pack_states
from outrider.workers.sequences import CachedSequence, SequenceTable

# How many rows' log probabilities are computed at once. A CPU is fastest while they stay in its cache.
_CPU_READ_ROWS = 4
_GPU_READ_ROWS = 48


@dataclass(frozen=True)
class _Rows:
    """One task's rows of the pass: the tokens that it computes, the last of which is the root, then the nodes."""

    task: VerifyTask
    sequence: CachedSequence
    tree: DraftTree
    first: int  # the index of its first row in the pass

    @property
    def root(self) -> int:
        return self.first + self.sequence.end - self.sequence.start - 1

    @property
    def decodes(self) -> bool:
        return self.sequence.end == len(self.sequence.history.tokens)

    @property
    def draws(self) -> bool:
        return self.decodes and not self.task.candidates

    def guesses(self, root: int) -> Guesses:
        count = self.tree.candidates - 1
        return Guesses(root, self.tree.tokens[:count], self.tree.parents[:count])

    def span(self) -> Span:
        return self.sequence.span(self.tree.masks)

    def sites(self) -> dict[int, RowContext]:
        """The rows at which a token is drawn: the tree's nodes in order, then those that readouts ask for."""
        nodes = [*range(len(self.tree.paths))] if self.draws else []
        nodes += [self.first + r.row - self.root for r in self.task.readouts if not r.HasField("token")]
        return {self.root + node: self._site(node) for node in nodes}

    def reads(self) -> list[int]:
        """The rows whose logits are needed for beam candidates or log probabilities."""
        rows = [self.first + readout.row for readout in self.task.readouts]
        return [self.root, *rows] if self.decodes else rows

    def _site(self, offset: int) -> RowContext:
        """`offset` counts from the root. A row inside the known tokens is drawn without penalties or a grammar,
        because their state has already moved past it."""
        if self.decodes and offset >= 0:
            return RowContext(self.sequence.history, self.tree.paths[offset])
        return RowContext(self.sequence.history.unconstrained_prefix(self.sequence.end + offset))


@dataclass(frozen=True)
class _Pass:
    """A forward pass's results, still on the device."""

    index: Mapping[int, int]  # for each wanted row of the pass, its row in `logits` and, if it has one, in `drawn`
    logits: Tensor
    drawn: Tensor
    hidden_states: Mapping[int, Tensor]


class TargetWorker:
    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self.model = model
        self._vocabulary = vocabulary
        self.pipeline = LogitsPipeline(model.kernels, vocabulary)
        self.sequences = SequenceTable(model, self.pipeline)

    @property
    def progress(self) -> int:
        return self.model.progress

    def describe(self) -> ResetReply:
        reply = describe(self.model)
        if experts := self.model.abilities().experts:
            reply.experts.CopyFrom(ExpertCounts(**experts._asdict()))
        return reply

    def verify(self, request: VerifyRequest) -> VerifyReply:
        with self.sequences.apply(request.call, [task.sequence for task in request.tasks]) as sequences:
            batch: list[_Rows] = []
            tokens: list[int] = []
            for task, sequence in zip(request.tasks, sequences, strict=True):
                tree = DraftTree(tuple(task.tree.tokens), tuple(task.tree.parents), task.tree.scratch)
                batch.append(_Rows(task, sequence, tree, len(tokens)))
                tokens += [*sequence.unseen, *tree.tokens]
            return self._run(batch, tokens) if batch else VerifyReply()

    def _run(self, batch: Sequence[_Rows], tokens: Sequence[int]) -> VerifyReply:
        sites = {row: site for rows in batch for row, site in rows.sites().items()}
        wanted = list(dict.fromkeys([*sites, *(row for rows in batch for row in rows.reads())]))
        layers = [layer for rows in batch for layer in rows.task.features.layers]
        logits, hidden_states, experts = self.model.forward(tokens, [rows.span() for rows in batch], wanted, layers)
        drawn, picks = self.pipeline.draw(logits[: len(sites)], list(sites.values()))
        result = _Pass({row: index for index, row in enumerate(wanted)}, logits, drawn, hidden_states)

        walking = [rows for rows in batch if rows.draws]
        trees = [rows.guesses(result.index[rows.root]) for rows in walking]
        paths = self.model.kernels.accept(drawn, trees, max((rows.tree.depth for rows in walking), default=0))
        path_of = {rows.first: path[: rows.tree.depth + 1] for rows, path in zip(walking, paths, strict=True)}
        pending = [self._queue_extras(rows, path_of.get(rows.first), result) for rows in batch]
        paths = transfer.download(paths)
        experts = None if experts is None else transfer.download(experts)

        transfer.wait(logits.device)
        picked, walked = picks(), iter(paths.tolist())
        verdicts = []
        for rows, complete in zip(batch, pending, strict=True):
            at_node = picked[result.index[rows.root] :][: len(rows.tree.paths)] if rows.draws else []
            verdicts.append(_verdict(rows.tree, at_node, next(walked)) if rows.draws else Verdict())
            complete(verdicts[-1])
        return VerifyReply(verdicts=verdicts, experts_read=0 if experts is None else int(experts))

    def _queue_extras(self, rows: _Rows, path: Tensor | None, result: _Pass) -> Callable[[Verdict], None]:
        """Queue the log probabilities, beam candidates and hidden states that a task asks for. Returns a function
        that adds them to the verdict once the device has finished."""
        task, settings, pipeline = rows.task, rows.sequence.history.settings, self.pipeline
        readings = self._readings(rows, result) if task.readouts else None
        states = _states(rows, path, result.hidden_states) if task.features.layers else None
        logprobs = ranked = None
        if path is not None and settings.HasField("logprobs"):
            along = result.index[rows.root] + path
            logprobs = pipeline.token_logprobs(
                result.logits[along], result.drawn[along], [settings.logprobs] * len(path)
            )
        elif rows.decodes and task.candidates:
            logits = result.logits[result.index[rows.root], None]
            ranked = pipeline.beam_candidates(logits, rows.sequence.history, task.candidates)
            logprobs = pipeline.token_logprobs(logits, result.drawn.new_zeros(1), [settings.logprobs])

        def complete(verdict: Verdict) -> None:
            candidates = ranked() if ranked else []
            if isinstance(candidates, Failure):
                verdict.error, verdict.error_code = candidates
            else:
                verdict.candidates.extend(candidates)
            if logprobs:
                verdict.logprobs.extend(logprobs()[: 1 if ranked else len(verdict.tokens)])
            if readings:
                verdict.readings.extend(readings())
            if rows.sequence.history.guide:
                verdict.forced.extend(forced(rows.sequence.history, verdict.tokens, self._vocabulary))
            if states:
                verdict.hidden_states.CopyFrom(states(len(verdict.path)))

        return complete

    def _readings(self, rows: _Rows, result: _Pass) -> Deferred[list[Reading]]:
        readouts, device = rows.task.readouts, result.logits.device
        indices = [result.index[rows.first + readout.row] for readout in readouts]
        tokens = transfer.upload([readout.token for readout in readouts], device)
        for place, readout in enumerate(readouts):
            if not readout.HasField("token"):
                tokens[place] = result.drawn[indices[place]]
        on_device, top_ns = transfer.upload(indices, device), [readout.top_n for readout in readouts]
        step = _CPU_READ_ROWS if device.type == "cpu" else _GPU_READ_ROWS
        slices = [slice(start, start + step) for start in range(0, len(indices), step)]
        parts = [
            self.pipeline.token_logprobs(result.logits[on_device[part]], tokens[part], top_ns[part]) for part in slices
        ]
        return lambda: [reading for part in parts for reading in part()]


def _verdict(tree: DraftTree, at_node: Sequence[DrawnToken], walked: Sequence[int]) -> Verdict:
    """`walked` is the accepted path from the root, padded by repeating its last node."""
    root, *path = dict.fromkeys(walked)
    verdict = Verdict(path=path, scratch_draws=[pick.token for pick in at_node[tree.candidates :]])
    for node in [root, *path]:
        token, _, failure = at_node[node]
        if failure:
            verdict.error, verdict.error_code = failure
            del verdict.path[len(verdict.tokens) :]
            break
        verdict.tokens.append(token)
    return verdict


def _states(rows: _Rows, path: Tensor | None, by_layer: Mapping[int, Tensor]) -> Callable[[int], HiddenStates]:
    """Start downloading the hidden states of the computed tokens and of the padded path. Returns a function that
    packs them, given how many nodes were accepted."""
    features = rows.task.features
    first = rows.root if features.newest_only else rows.first
    computed, position = rows.root + 1 - first, rows.sequence.start + first - rows.first
    layers = [by_layer[layer] for layer in features.layers]
    kept = torch.arange(first, rows.root + 1, device=layers[0].device)
    kept = kept if path is None else torch.cat([kept, rows.root + path[1:]])
    states = transfer.download(torch.stack([layer[kept] for layer in layers], dim=1))

    def cut(accepted: int) -> HiddenStates:
        skipped = computed + accepted - 1 if features.newest_only else 0
        return pack_states(states[skipped : computed + accepted], position + skipped)

    return cut
