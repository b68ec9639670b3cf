"""Where the rows of one forward pass sit in the caches, and what each of them sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from outrider.kernels.transfer import upload
from outrider.pages import PAGE_SIZE, CacheGroup, Private, slot_of


class StateUse(NamedTuple):
    """How a pass uses a sequence's recurrent state. A span that starts at 0 starts from an empty state."""

    slot: int = 0
    accepted: Sequence[int] = ()  # the nodes of the slot's last tree that now precede the span, from its root down
    checkpoint_slot: int | None = None  # receives a copy of the state, without the tree's nodes,
    checkpoint_at: int = 0  # when that has seen this many tokens, the last of them an accepted node or a plain row


class Span(NamedTuple):
    """One sequence's rows. They fill consecutive cache entries from `start`: first `plain` rows, each
    of which sees all that precedes it, then the nodes of a tree."""

    pages: Sequence[int]  # its page table in the first cache group
    start: int
    plain: int
    tree_masks: Sequence[int] = ()  # bit j of a node's mask: it sees node j
    stored: int = 0  # nodes of the tree that an earlier pass has put just before `start`
    private: Private | None = None  # for a model that keeps no pages
    more_pages: Sequence[Sequence[int]] = ()  # its tables in the other groups with pages, if they are not the same
    state: StateUse = StateUse()

    def page_table(self, group: int) -> Sequence[int]:
        return self.more_pages[group - 1] if group and self.more_pages else self.pages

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
    def of(cls, spans: Sequence[Span], device: torch.device, group: int = 0) -> "RowLayout":
        positions: list[int] = []
        slots: list[int] = []
        contexts: list[int] = []
        row_starts = [0]
        tables = np.zeros((len(spans), max(len(span.page_table(group)) for span in spans)), np.int32)
        for table, span in zip(tables, spans, strict=True):
            pages, start, tree_masks = span.page_table(group), span.start, span.tree_masks
            root, end = start + span.plain - span.stored, start + span.rows
            if end > len(pages) * PAGE_SIZE:
                raise ValueError(f"{len(pages)} pages cannot hold {end} entries")
            table[: len(pages)] = pages
            positions += [*range(start, root), *(root + mask.bit_count() - 1 for mask in tree_masks)]
            slots += [slot_of(pages, entry) for entry in range(start, end)]
            contexts += [*range(start + 1, root + 1), *[root] * len(tree_masks)]
            row_starts.append(len(slots))

        def tensor(values: ArrayLike) -> Tensor:
            return upload(values, device, np.int32)

        return cls(
            positions=tensor(positions),
            slots=tensor(slots),
            contexts=tensor(contexts),
            masks=tensor(_packed_masks(spans)),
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


@dataclass(frozen=True)
class StateLayout:
    """The batch as recurrent layers see it. All tensors are int32.

    A row whose mask is empty is a plain row. Any other is the node of its highest bit, and the bits are its path.
    """

    masks: Tensor  # [rows, words]
    row_starts: Tensor  # [sequences + 1]
    slots: Tensor  # [sequences]
    is_new: Tensor  # [sequences]: 1 if the state starts empty
    accepted: Tensor  # [sequences, the group's max_nodes]
    accepted_counts: Tensor  # [sequences]
    checkpoint_slots: Tensor  # [sequences]
    checkpoint_steps: Tensor  # [sequences]: after how many accepted nodes and plain rows; 0 for no checkpoint
    spans: Sequence[Span]

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device, group: CacheGroup) -> "StateLayout":
        uses = [span.state for span in spans]
        written = [use.slot for use in uses] + [use.checkpoint_slot for use in uses if use.checkpoint_slot is not None]
        if len(set(written)) < len(written) or not all(0 <= slot < group.size for slot in written):
            raise ValueError(f"the states {written} must differ, and be below {group.size}")
        accepted = np.zeros((len(spans), group.max_nodes), np.int32)
        for nodes, span in zip(accepted, spans, strict=True):
            if max(span.stored + len(span.tree_masks) - 1, *span.state.accepted, 0) >= group.max_nodes:
                raise ValueError(f"a tree on recurrent layers can have at most {group.max_nodes} nodes")
            nodes[: len(span.state.accepted)] = span.state.accepted

        def tensor(values: ArrayLike) -> Tensor:
            return upload(values, device, np.int32)

        return cls(
            masks=tensor(_packed_masks(spans)),
            row_starts=tensor(np.cumsum([0, *(span.rows for span in spans)])),
            slots=tensor([use.slot for use in uses]),
            is_new=tensor([span.start == 0 for span in spans]),
            accepted=tensor(accepted),
            accepted_counts=tensor([len(use.accepted) for use in uses]),
            checkpoint_slots=tensor([use.checkpoint_slot or 0 for use in uses]),
            checkpoint_steps=tensor([_checkpoint_step(span) for span in spans]),
            spans=spans,
        )

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The sizes and addresses that native code takes, gathered once for all layers."""
        tensors = [self.masks, self.row_starts, self.slots, self.is_new, self.accepted, self.accepted_counts]
        tensors += [self.checkpoint_slots, self.checkpoint_steps]
        sizes = (len(self.masks), len(self.slots), self.masks.shape[1], self.accepted.shape[1])
        return (*sizes, *(tensor.data_ptr() for tensor in tensors))


Layout = RowLayout | StateLayout


def layouts_of(spans: Sequence[Span], groups: Sequence[CacheGroup], device: torch.device) -> list[Layout]:
    """One for each of a model's cache groups, of which a recurrent one comes last."""
    return [
        StateLayout.of(spans, device, group) if group.kind == "recurrent" else RowLayout.of(spans, device, index)
        for index, group in enumerate(groups)
    ]


def _packed_masks(spans: Sequence[Span]) -> NDArray[np.int32]:
    words = (max(span.stored + len(span.tree_masks) for span in spans) + 31) // 32
    masks = [mask for span in spans for mask in (*[0] * span.plain, *span.tree_masks)]
    packed = np.frombuffer(bytearray().join(mask.to_bytes(4 * words, "little") for mask in masks), np.int32)
    return packed.reshape(len(masks), words)


def _checkpoint_step(span: Span) -> int:
    if span.state.checkpoint_slot is None:
        return 0
    seen = span.start - len(span.state.accepted)
    if not seen < span.state.checkpoint_at <= span.start + span.plain or span.stored:
        raise ValueError(f"this pass does not take the state past token {span.state.checkpoint_at}")
    return span.state.checkpoint_at - seen
