"""Where the rows of one forward pass sit in the caches, and what each of them sees."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels import transfer
from outrider.kernels.transfer import Ints
from outrider.pages import PAGE_SIZE, CacheGroup, Private

_CACHED_BATCHES = 64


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
    last_page: int  # at least the highest in the tables
    last_position: int  # likewise

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> "RowLayout":
        [layout], _ = upload_layouts(spans, [CacheGroup("full")], device)
        assert isinstance(layout, RowLayout)
        return layout

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The sizes and addresses that native code takes, gathered once for all layers."""
        tensors = (self.positions, self.slots, self.contexts, self.masks, self.row_starts, self.page_tables)
        sizes = (len(self.slots), len(self.page_tables), self.masks.shape[1], self.page_tables.shape[1])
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
        [layout], _ = upload_layouts(spans, [group], device)
        assert isinstance(layout, StateLayout)
        return layout

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The sizes and addresses that native code takes, gathered once for all layers."""
        tensors = [self.masks, self.row_starts, self.slots, self.is_new, self.accepted, self.accepted_counts]
        tensors += [self.checkpoint_slots, self.checkpoint_steps]
        sizes = (len(self.masks), len(self.slots), self.masks.shape[1], self.accepted.shape[1])
        return (*sizes, *(tensor.data_ptr() for tensor in tensors))


Layout = RowLayout | StateLayout


Arrays = Mapping[str, NDArray[Any]]
"""A layout on the host: its tensors' values, by their names."""


class _Rows(NamedTuple):
    """What the batch's rows are, wherever in its cache each sequence starts."""

    spans: NDArray[np.intp]  # [rows]
    offsets: Ints  # [3 (entry, position, context), rows], from the span's start
    masks: Ints
    row_starts: Ints


def arrays_of(spans: Sequence[Span], groups: Sequence[CacheGroup]) -> list[Arrays]:
    """One for each of a model's cache groups, of which a recurrent one comes last."""
    rows = _rows_of(tuple([(span.plain, span.stored, tuple(span.tree_masks)) for span in spans]))
    starts = np.array([span.start for span in spans], np.int32)
    entries, positions, contexts = starts[rows.spans] + rows.offsets
    page_indices, in_page = np.divmod(entries, PAGE_SIZE)
    shared = {"masks": rows.masks, "row_starts": rows.row_starts}
    found: list[Arrays] = []
    for index, group in enumerate(groups):
        if group.kind == "recurrent":
            found.append(shared | _state_arrays(spans, group))
            continue
        tables = padded_tables([span.page_table(index) for span in spans] if index else [s.pages for s in spans], -1)
        if page_indices.max() >= tables.shape[1] or (pages := tables[rows.spans, page_indices]).min() < 0:
            raise ValueError("a sequence's pages cannot hold its entries")
        placed = {"positions": positions, "slots": pages * PAGE_SIZE + in_page, "contexts": contexts}
        found.append(shared | placed | {"page_tables": np.maximum(tables, 0)})
    return found


def upload_layouts(
    spans: Sequence[Span], groups: Sequence[CacheGroup], device: torch.device, extras: Sequence[NDArray[Any]] = ()
) -> tuple[list[Layout], list[Tensor]]:
    """Each group's layout and the `extras`, in one transfer."""
    by_group = arrays_of(spans, groups)
    uploaded = iter(transfer.upload_packed([*(a for arrays in by_group for a in arrays.values()), *extras], device))
    layouts: list[Layout] = []
    for group, arrays in zip(groups, by_group, strict=True):
        tensors = dict(zip(arrays, uploaded, strict=False))
        if group.kind == "recurrent":
            layouts.append(StateLayout(**tensors, spans=spans))
        else:
            last_page, last_position = int(arrays["page_tables"].max()), int(arrays["positions"].max())
            layouts.append(RowLayout(**tensors, last_page=last_page, last_position=last_position))
    return layouts, list(uploaded)


def padded_tables(tables: Sequence[Sequence[int]], padding: int, least_width: int = 0) -> Ints:
    """[sequences, pages]. Tables that are already an `array` are only copied."""
    width = max(least_width, *map(len, tables))
    filler = array("i", [padding]) * width
    parts = [part for t in tables for part in (t if isinstance(t, array) else array("i", t), filler[len(t) :])]
    return np.frombuffer(b"".join(parts), np.int32).reshape(len(tables), width)


@lru_cache(_CACHED_BATCHES)
def _rows_of(spans: tuple[tuple[int, int, tuple[int, ...]], ...]) -> _Rows:
    """Each span is given by its `plain`, `stored` and `tree_masks`."""
    plain, stored, nodes = np.array([(plain, stored, len(masks)) for plain, stored, masks in spans]).T
    masks = list(itertools.chain.from_iterable(masks for _, _, masks in spans))
    row_starts = np.concatenate([[0], (plain + nodes).cumsum()])
    span_of = np.repeat(np.arange(len(spans)), plain + nodes)
    entries = np.arange(len(span_of)) - row_starts[span_of]
    is_node = entries >= plain[span_of]
    contexts = np.where(is_node, (plain - stored)[span_of], entries + 1)
    positions = contexts - 1
    positions[is_node] += np.fromiter(map(int.bit_count, masks), np.intp, len(masks))

    words = (int((stored + nodes).max()) + 31) // 32
    packed = np.zeros((len(span_of), words), np.int32)
    as_bytes = b"".join(map(methodcaller("to_bytes", 4 * words, "little"), masks))
    packed[is_node] = np.frombuffer(as_bytes, np.int32).reshape(len(masks), words)
    return _Rows(span_of, np.array([entries, positions, contexts], np.int32), packed, row_starts.astype(np.int32))


def _state_arrays(spans: Sequence[Span], group: CacheGroup) -> dict[str, NDArray[Any]]:
    uses = [span.state for span in spans]
    written = [use.slot for use in uses] + [use.checkpoint_slot for use in uses if use.checkpoint_slot is not None]
    if len(set(written)) < len(written) or not all(0 <= slot < group.size for slot in written):
        raise ValueError(f"the states {written} must differ, and be below {group.size}")
    if any(max(s.stored + len(s.tree_masks) - 1, *s.state.accepted, 0) >= group.max_nodes for s in spans):
        raise ValueError(f"a tree on recurrent layers can have at most {group.max_nodes} nodes")
    return {
        "slots": np.array([use.slot for use in uses]),
        "is_new": np.array([span.start == 0 for span in spans]),
        "accepted": padded_tables([use.accepted for use in uses], 0, group.max_nodes),
        "accepted_counts": np.array([len(use.accepted) for use in uses]),
        "checkpoint_slots": np.array([use.checkpoint_slot or 0 for use in uses]),
        "checkpoint_steps": np.array([_checkpoint_step(span) for span in spans]),
    }


def _checkpoint_step(span: Span) -> int:
    if span.state.checkpoint_slot is None:
        return 0
    seen = span.start - len(span.state.accepted)
    if not seen < span.state.checkpoint_at <= span.start + span.plain or span.stored:
        raise ValueError(f"this pass does not take the state past token {span.state.checkpoint_at}")
    return span.state.checkpoint_at - seen
