"""Where the rows of one forward pass sit in the paged KV cache, and what each of them sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from outrider.kernels.transfer import upload
from outrider.pages import PAGE_SIZE, Private, slot_of


class Span(NamedTuple):
    """One sequence's rows. They fill consecutive cache entries from `start`: first `plain` rows, each
    of which sees all that precedes it, then the nodes of a tree."""

    pages: Sequence[int]
    start: int
    plain: int
    tree_masks: Sequence[int] = ()  # bit j of a node's mask: it sees node j
    stored: int = 0  # nodes of the tree that an earlier pass has put just before `start`
    private: Private | None = None  # for a model that keeps no pages

    @property
    def rows(self) -> int:
        return self.plain + len(self.tree_masks)


@dataclass(frozen=True)
class RowLayout:
    """All tensors are int32. Row r sees the first `contexts[r]` entries of its sequence, and entry
    `contexts[r] + j` for each bit j of `masks[r]`."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    contexts: Tensor  # [rows]
    masks: Tensor  # [rows, words], as wide as this pass's largest tree needs
    row_starts: Tensor  # [sequences + 1]
    page_tables: Tensor  # [sequences, pages], padded with zeros
    spans: Sequence[Span]
    last_page: int
    last_position: int

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> "RowLayout":
        positions: list[int] = []
        slots: list[int] = []
        contexts: list[int] = []
        masks: list[int] = []
        row_starts = [0]
        tables = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
        for table, (pages, start, plain, tree_masks, stored, _) in zip(tables, spans, strict=True):
            root, end = start + plain - stored, start + plain + len(tree_masks)
            if end > len(pages) * PAGE_SIZE:
                raise ValueError(f"{len(pages)} pages cannot hold {end} entries")
            table[: len(pages)] = pages
            positions += [*range(start, root), *(root + mask.bit_count() - 1 for mask in tree_masks)]
            slots += [slot_of(pages, entry) for entry in range(start, end)]
            contexts += [*range(start + 1, root + 1), *[root] * len(tree_masks)]
            masks += [*[0] * plain, *tree_masks]
            row_starts.append(len(slots))

        words = (max(span.stored + len(span.tree_masks) for span in spans) + 31) // 32
        packed = np.frombuffer(bytearray().join(mask.to_bytes(4 * words, "little") for mask in masks), np.int32)

        def tensor(values: ArrayLike) -> Tensor:
            return upload(values, device, np.int32)

        return cls(
            positions=tensor(positions),
            slots=tensor(slots),
            contexts=tensor(contexts),
            masks=tensor(packed.reshape(len(masks), words)),
            row_starts=tensor(row_starts),
            page_tables=tensor(tables),
            spans=spans,
            last_page=int(tables.max()),
            last_position=max(positions),
        )

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The sizes and addresses that native code takes, gathered once for all layers."""
        tensors = (self.positions, self.slots, self.contexts, self.masks, self.row_starts, self.page_tables)
        sizes = (len(self.slots), len(self.spans), self.masks.shape[1], self.page_tables.shape[1])
        return (*sizes, *(tensor.data_ptr() for tensor in tensors))
