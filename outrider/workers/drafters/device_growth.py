"""A whole draft as one function of static tensors: every step of the beam search, and the choice of the tree's nodes.

All shapes are fixed by a `DraftSize`, so nothing waits for a value. A node that should not exist is still computed,
with a chance of 0, which keeps it out of the tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels.interface import Draws
from outrider.kernels.layout import Layout, RowLayout
from outrider.kernels.sampling import SampledRows
from outrider.pages import PAGE_SIZE
from outrider.wire import bands
from outrider.workers.drafters.growth import LEAST_ODDS
from outrider.workers.drafters.on_device import DeviceDrafter, DeviceNeeds

WIDEST_BEAM = 4
_MOST_BEAM_ROWS = 256  # each has a row of scores as long as the vocabulary


class DraftSize(NamedTuple):
    sequences: int
    steps: int
    width: int  # how many children are drawn for a node

    @property
    def reads(self) -> int:
        """How many tokens the first step reads for each sequence: as many as a draft of this depth can commit."""
        return self.steps + 1

    @property
    def beam(self) -> int:
        """How many nodes each later step extends."""
        return max(1, min(self.width, WIDEST_BEAM, _MOST_BEAM_ROWS // self.sequences))


class DraftInputs(NamedTuple):
    """All are int32. The first five have a row for each sequence."""

    settings: Tensor  # [5]: its sampling slot, its first entry, its most steps, its width, and 1 if it is repeatable
    path: Tensor  # [reads]: numbers that rise while there are tokens to read, and then repeat
    tokens: Tensor  # [reads], the last one repeated likewise
    keys: Tensor  # [2 * (reads + steps)]: those of the noise of the next output tokens
    hit_rates: Tensor  # [2 (learned, prior), bands], as the bits of float32


class DeviceGrowth:
    def __init__(
        self,
        drafter: DeviceDrafter,
        pipeline: LogitsPipeline,
        needs: DeviceNeeds,
        size: DraftSize,
        inputs: DraftInputs,
        states: Tensor,
        page_tables: Tensor,
        *,
        max_nodes: int,
        reads_new_output: bool,
    ) -> None:
        """`states` is [sequences * reads, feature width], and `page_tables` is [groups, sequences, pages].

        With `reads_new_output`, the tokens that it reads come straight from the verify pass. So the host has counted
        them neither for the penalties nor in the noise keys.
        """
        self._drafter, self._pipeline, self._needs, self._size = drafter, pipeline, needs, size
        self.inputs, self.states, self._tables = inputs, states, page_tables
        self._max_nodes, self._reads_new_output = max_nodes, reads_new_output
        device = page_tables.device
        self._count = torch.arange(size.sequences * size.reads + size.width + max_nodes + 2, device=device).int()
        self._edges = [torch.tensor(scale.edges, device=device) for scale in (bands.FAVOURITE, bands.RUNNER_UP)]
        nodes = np.arange((size.steps - 1) * size.beam)
        bits = np.zeros((len(nodes), -(-len(nodes) // 32)), np.uint32)
        bits[nodes, nodes // 32] = 1 << nodes % 32
        self._bits = torch.from_numpy(bits.view(np.int32)).to(device)  # each extended node's own, in a tree mask

    @torch.inference_mode()
    def compute(self) -> Tensor:
        """[sequences, nodes, 3]: the likeliest nodes first, as in `wire/trees.py`. Three times -1 is no node."""
        (sequences, steps, width), beam, reads = self._size, self._size.beam, self._size.reads
        inputs, count = self.inputs, self._count
        slots, starts, most_steps, widths, is_repeatable = (column[:, None] for column in inputs.settings.unbind(1))
        rates = inputs.hit_rates.view(torch.float32)[is_repeatable[:, 0]]
        lengths = 1 + (inputs.path[:, 1:] != inputs.path[:, :-1]).sum(1, keepdim=True, dtype=torch.int32)

        entries = starts + count[:reads]
        layouts = self._layouts(entries, entries, entries + 1, self._bits.new_empty((sequences, reads, 0)))
        roots = count[:sequences] * reads + lengths[:, 0] - 1
        outputs = self._drafter.read(inputs.tokens.view(-1), self.states, layouts, roots)

        new_output = lengths if self._reads_new_output else torch.zeros_like(lengths)
        keys = inputs.keys.view(sequences, -1, 2).take_along_dim((new_output + count[:steps]).long()[..., None], 1)
        context = starts + lengths  # the entries up to the root
        # Of each node of the beam: its chance, its number among all candidates, its tokens and its mask.
        chances, numbers = rates.new_ones((sequences, 1)), lengths.new_zeros((sequences, 1), dtype=torch.int64)
        paths = torch.where(count[:reads] < new_output, inputs.tokens, -1)[:, None]
        masks = self._bits.new_zeros((sequences, 1, self._bits.shape[1]))
        levels: list[Sequence[Tensor]] = []  # each step's candidates: their chances, tokens, parents and bands
        for step in range(steps):
            draws = self._draw(self._drafter.predict(outputs, step), slots, keys[:, step], paths)
            is_allowed = (step < most_steps) & (count[:width] < widths)
            tokens, child_chances, child_bands = self._children(draws, chances, rates, is_allowed[:, None])
            first_number = 1 + sum(level[0].shape[1] for level in levels)
            levels.append((child_chances, tokens, numbers.repeat_interleave(width, 1), child_bands))
            if step == steps - 1:
                break

            if width == 1:
                chances, numbers = child_chances, torch.full_like(numbers, first_number)
            else:
                chances, best = (part[:, :beam] for part in child_chances.sort(dim=1, descending=True, stable=True))
                chances, numbers, tokens = (
                    chances * (count[:beam] < widths),
                    first_number + best,
                    tokens.gather(1, best),
                )
                kept = (outputs.view(sequences, -1, outputs.shape[1]), paths, masks)
                outputs, paths, masks = (each.take_along_dim(best[..., None] // width, 1) for each in kept)
            paths = torch.cat([paths, tokens[..., None]], 2)
            masks = masks | self._bits[step * beam : (step + 1) * beam]
            layouts = self._layouts(context + step * beam + count[:beam], context + step, context, masks)
            outputs = self._drafter.advance(tokens.reshape(-1), outputs.view(sequences * beam, -1), layouts)
        return self._likeliest(*(torch.cat(parts, 1) for parts in zip(*levels, strict=True)))

    def _draw(self, logits: Tensor, slots: Tensor, keys: Tensor, paths: Tensor) -> Draws:
        """With the target's settings and noise. The host's masks are left out, which can only cost a guess."""
        pipeline, nodes = self._pipeline, paths.shape[1]
        slots, keys = (each.repeat_interleave(nodes, 0) for each in (slots[:, 0], keys))
        rows = SampledRows(pipeline.table, slots, keys, paths.flatten(0, 1).contiguous())
        scores = pipeline.kernels.process(logits, rows, pipeline.vocab_size, self._drafter.columns)
        return pipeline.kernels.draw(scores, rows, self._size.width)

    def _children(self, draws: Draws, chances: Tensor, rates: Tensor, is_allowed: Tensor) -> Sequence[Tensor]:
        """The tokens, chances and bands of the beam's children, each [sequences, nodes * width]."""
        confidences, chances = draws.confidences.view(*chances.shape, -1), chances[..., None]
        found = bands.FAVOURITE.first + torch.bucketize(confidences, self._edges[0], right=True)
        is_allowed = is_allowed & (confidences > 0)
        if self._size.width > 1:
            is_favourite = self._count[: self._size.width] == 0
            as_runner_up = bands.RUNNER_UP.first + torch.bucketize(confidences, self._edges[1], right=True)
            found = torch.where(is_favourite, found, as_runner_up)
            is_allowed = is_allowed & (is_favourite | (confidences * chances >= LEAST_ODDS * confidences[..., :1]))
        found = found.flatten(1)
        chances = chances * is_allowed * rates.gather(1, found).view(confidences.shape)
        return draws.tokens.view(found.shape), chances.flatten(1), found

    def _likeliest(self, chances: Tensor, tokens: Tensor, parents: Tensor, found: Tensor) -> Tensor:
        """No node is likelier than its parent, which is an earlier candidate, so a stable sort keeps parents first."""
        chances, order = (part[:, : self._max_nodes] for part in chances.sort(dim=1, descending=True, stable=True))
        places = self._count[1 : order.shape[1] + 1].expand_as(order)
        renumbered = tokens.new_zeros((len(tokens), 1 + tokens.shape[1])).scatter_(1, order + 1, places)
        tokens, parents, found = (each.gather(1, order) for each in (tokens, parents, found))
        nodes = torch.stack([tokens, renumbered.gather(1, parents), found.int()], 2)
        return torch.where(chances[..., None] > 0, nodes, -1)  # padding sequences race, which must not show

    def _layouts(self, entries: Tensor, positions: Tensor, contexts: Tensor, masks: Tensor) -> list[Layout]:
        """For a pass with the same number of rows in each sequence. `entries` is [sequences, rows]."""
        if not self._needs.groups:
            return []
        positions, contexts = (each.expand_as(entries).contiguous().view(-1) for each in (positions, contexts))
        row_starts = self._count[: len(entries) + 1] * entries.shape[1]
        page_indices, in_page = (entries // PAGE_SIZE).long(), entries % PAGE_SIZE
        return [
            RowLayout(
                positions=positions,
                slots=(tables.gather(1, page_indices) * PAGE_SIZE + in_page).view(-1),
                contexts=contexts,
                masks=masks.flatten(0, 1),
                row_starts=row_starts,
                page_tables=tables,
                last_page=group.size - 1,
                last_position=self._needs.positions - 1,
            )
            for group, tables in zip(self._needs.groups, self._tables, strict=True)
        ]
