"""One forward pass of the target over all the chunks and trees of a call, with its draws and accepted paths.

Everything is queued on the device, and nothing here waits. The pass has one upload, and its results join one download.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.decoding.history import History
from outrider.decoding.pipeline import NOT_FINITE, Failure, LogitsPipeline, RowContext
from outrider.kernels import transfer
from outrider.kernels.sampling import SampledRows
from outrider.kernels.transfer import Downloads
from outrider.models.interface import Model, Moves
from outrider.wire.trees import Trees
from outrider.workers.sequences import CachedSequence, Walk


class VerifyPass:
    """A sequence's rows are the tokens that it computes, the last of which is its root, and then its tree's nodes.

    Only some of those get a row of logits. First come the trees of the sequences that draw, so that a row of `trees`
    is also a row of `logits`. Then come the rows that were asked for besides.
    """

    def __init__(
        self,
        pipeline: LogitsPipeline,
        sequences: Sequence[CachedSequence],
        trees: Trees,
        not_drawing: Collection[int],
    ) -> None:
        """`trees` has one for each sequence. Those that are `not_drawing` are chunks of prefill, or beams."""
        self._pipeline, self.sequences, self._all_trees = pipeline, sequences, trees
        self.downloads = Downloads(pipeline.kernels.device)
        self.drawing = [index for index in range(len(sequences)) if index not in not_drawing]
        self.tree_of = dict(zip(self.drawing, itertools.count()))
        self.trees = trees
        if not_drawing:
            sizes, scratch = ([values[index] for index in self.drawing] for values in (trees.sizes, trees.scratch))
            self.trees = Trees(sizes, scratch, trees.data)
        self._plain = [sequence.end - sequence.start - 1 for sequence in sequences]
        self.roots = trees.shape.roots + np.array(list(itertools.accumulate(self._plain)))  # in the pass
        self._more_rows: dict[int, int] = {}  # by a row of the pass, its row of logits
        self._more_draws: list[tuple[int, RowContext, int]] = []  # each with its row of the pass, and its noise key

    def draw_inside(self, index: int, row: int, history: History) -> int:
        """Ask for a draw at a row that is before a sequence's root. Returns its row of logits. Call it first."""
        sequence = self.sequences[index]
        past = history.truncated(sequence.start + row + 1)
        self._more_draws.append((self.first_row(index) + row, RowContext(past), past.noise_key(())))
        return len(self.trees.tokens) + len(self._more_draws) - 1

    def logits_row(self, index: int, row: int) -> int:
        """Ask for the logits after one of a sequence's rows. Returns their row."""
        if index in self.tree_of and row >= self._plain[index]:
            return int(self.trees.shape.roots[self.tree_of[index]]) + row - self._plain[index]
        following = len(self.trees.tokens) + len(self._more_draws) + len(self._more_rows)
        return self._more_rows.setdefault(self.first_row(index) + row, following)

    def first_row(self, index: int) -> int:
        return int(self.roots[index]) - self._plain[index]

    def queue(self, model: Model, moves: Moves, taps: Sequence[int]) -> None:
        """The device is idle until this has run, so all that can wait is left to `queue_draws`."""
        pipeline, shape = self._pipeline, self.trees.shape
        histories = [self.sequences[index].history for index in self.drawing]
        spans = [each.span(masks) for each, masks in zip(self.sequences, self._all_trees.shape.masks, strict=True)]
        wanted = self.roots[self.drawing][shape.tree_of] + shape.numbers
        if more := [*(row for row, _, _ in self._more_draws), *self._more_rows]:
            wanted = np.concatenate([wanted, more])
        self._is_dense = not any(self._plain) and len(self.drawing) == len(spans)

        sampled = [*histories, *(context.history for _, context, _ in self._more_draws)]
        uncounted = pipeline.uncounted(sampled)
        extras = [*self._sampled_rows(histories), self.trees.tokens, shape.links, shape.bounds]
        extras += [wanted] if taps and not self._is_dense else []
        output = model.forward(self._tokens(), spans, wanted, taps, moves, [*extras, *uncounted])
        pipeline.count(output.extras[len(extras) :])
        slots, keys, paths, *self._uploaded_trees = output.extras[:6]
        self._wanted = output.extras[6 : len(extras)]
        filters = max([each.sampling.filters for each in sampled], default=0)
        self._rows = SampledRows(pipeline.table, slots, keys, paths, filters)
        self.logits, self.hidden_states = output.logits, output.hidden_states
        self._experts = None if output.experts_read is None else self.downloads.add(output.experts_read)

    def queue_draws(self, path_length: int = 0) -> None:
        """Draw at every node, and walk the trees. Paths are padded to at least `path_length`."""
        pipeline, rows, (tokens, links, bounds) = self._pipeline, self._rows, self._uploaded_trees
        logits = self.logits[: rows.slots.shape[0]] if self._more_rows else self.logits
        draws, self._failures = pipeline.draw(logits, rows, self._contexts())
        self.drawn = draws.tokens.view(-1)
        length = max(path_length, max(self.trees.shape.guess_depths, default=0) + 1)
        self.paths = pipeline.kernels.accept(self.drawn, tokens, links, bounds, length)
        """[trees, length]: the rows of logits along each accepted path, the last one repeated."""
        self._results = [self.downloads.add(each) for each in (self.paths, self.drawn, draws.confidences.view(-1))]

    def paths_of(self, indices: Collection[int]) -> Tensor:
        """The rows of `paths` for some of the sequences that draw, which must be in their order in the pass."""
        if len(indices) == len(self.drawing):
            return self.paths
        return self.paths[transfer.upload([self.tree_of[index] for index in indices], self.paths.device)]

    def states_at(self, rows: Tensor, layers: Sequence[int]) -> Tensor:
        """[rows, layers * hidden], for rows of logits."""
        rows = rows if self._is_dense else self._wanted[0].index_select(0, rows)
        return _side_by_side([self.hidden_states[layer].index_select(0, rows) for layer in layers])

    def prompt_states(self, index: int, layers: Sequence[int]) -> Tensor | None:
        """The same for a sequence's rows that come before its tree's, if it has any."""
        first, end = self.first_row(index), int(self.roots[index]) + (index not in self.tree_of)
        return torch.cat([self.hidden_states[layer][first:end] for layer in layers], 1) if end > first else None

    # The rest is for after `downloads.wait`.

    @property
    def experts_read(self) -> int:
        return int(self._experts()) if self._experts else 0

    def walks(self) -> tuple[list[Walk], dict[int, Failure]]:
        """For each tree, its tokens and the nodes at which they were drawn. A failure ends a walk before its token."""
        paths, drawn, confidences = (result() for result in self._results)
        is_new = np.ones(paths.shape, bool)
        np.not_equal(paths[:, 1:], paths[:, :-1], out=is_new[:, 1:])
        rows = paths[is_new]
        tokens, nodes = drawn[rows].tolist(), self.trees.shape.numbers[rows].tolist()
        bounds = itertools.pairwise([0, *itertools.accumulate(is_new.sum(1).tolist())])
        walks = [Walk(tokens[start:end], nodes[start:end]) for start, end in bounds]

        failures: dict[int, Failure] = {}
        is_broken = np.isnan(confidences)
        if self._failures:
            is_broken[list(self._failures)] = True
        for row in rows[is_broken[rows]].tolist():
            tree, kept = int(self.trees.shape.tree_of[row]), int(self.trees.shape.depths[row])
            failures.setdefault(tree, self._failures.get(row, NOT_FINITE))
            walks[tree] = Walk(walks[tree].tokens[:kept], walks[tree].nodes[:kept])
        return walks, failures

    def scratch_draws(self, tree: int) -> list[int]:
        end = self.trees.shape.bounds[tree + 1]
        draws: list[int] = self._results[1]()[end - self.trees.scratch[tree] : end].tolist()
        return draws

    def _tokens(self) -> NDArray[np.int32]:
        trees = self._all_trees
        tokens = trees.tokens.copy()
        tokens[trees.shape.roots] = [sequence.history.tokens[sequence.end - 1] for sequence in self.sequences]
        if any(self._plain):
            before = list(itertools.chain.from_iterable(sequence.unseen[:-1] for sequence in self.sequences))
            tokens = np.insert(tokens, np.repeat(trees.shape.roots, self._plain), before)
        return tokens

    def _sampled_rows(self, histories: Sequence[History]) -> list[NDArray[Any]]:
        """The arrays of a `SampledRows`."""
        shape, table, levels = self.trees.shape, self._pipeline.table, self.trees.shape.deepest + 1
        slots = np.array(table.slots([history.sampling for history in histories]))[shape.tree_of]
        by_depth = np.frombuffer(b"".join([history.noise_keys(levels) for history in histories]), np.uint64)
        keys = by_depth[shape.tree_of * levels + shape.depths]
        has_penalties = table.edited and any(history.sampling.counts is not None for history in histories)
        paths = self.trees.tokens[shape.lineages] if has_penalties else np.empty((len(slots), 0), np.int32)
        if more := self._more_draws:
            slots = np.concatenate([slots, table.slots([context.history.sampling for _, context, _ in more])])
            keys = np.concatenate([keys, np.array([key for _, _, key in more], np.uint64)])
            paths = np.pad(paths, [(0, len(more)), (0, 0)], constant_values=-1)
        return [slots, keys.view(np.int32).reshape(-1, 2), paths]

    def _contexts(self) -> Mapping[int, RowContext]:
        contexts = {len(self.trees.tokens) + place: each for place, (_, each, _) in enumerate(self._more_draws)}
        for tree, history in enumerate([self.sequences[index].history for index in self.drawing]):
            if history.has_masks or history.is_classic:
                rows = itertools.count(int(self.trees.shape.roots[tree]))
                contexts.update(zip(rows, (RowContext(history, p) for p in self.trees[tree].paths()), strict=False))
        return contexts


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
