"""A model's step on padded, static buffers, which is what a CUDA graph can replay.

There is a bucket for each padded count of requests and of rows. Padding rows and padding sequences have the slot -1.
They store no KV, touch no recurrent state and use no expert, and no other row reads them.
"""

import bisect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels import transfer
from outrider.kernels.interface import StagedPass, Step, StepSpec
from outrider.kernels.layout import Layout, RowLayout, Span, StateLayout, arrays_of
from outrider.pages import CacheGroup, pages_for

_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_MOST_REQUESTS = 512
_INTS_PER_ROW = 128  # room in the buffer for a row's layouts and extras

Outputs = dict[int, Tensor]


class StepLimits(NamedTuple):
    requests: int
    rows_per_request: int
    plain_rows: int = 0  # a span with more is a prefill
    tree_nodes: int = 0  # the most that a span's masks cover, if that is more than `rows_per_request`

    @property
    def request_buckets(self) -> list[int]:
        return [2**power for power in range((min(self.requests, _MOST_REQUESTS) - 1).bit_length() + 1)]


class _Field(NamedTuple):
    """A tensor of a static layout."""

    shape: tuple[int, ...]
    padding: int = 0


def _fields_of(group: CacheGroup, requests: int, rows: int, words: int) -> dict[str, _Field]:
    """All but the page tables, which are large, and of which only the part in use is uploaded."""
    fields = {"masks": _Field((rows, words)), "row_starts": _Field((requests + 1,))}
    if group.kind != "recurrent":
        return fields | {"slots": _Field((rows,), -1), "positions": _Field((rows,)), "contexts": _Field((rows,))}
    for name in ("is_new", "accepted_counts", "checkpoint_slots", "checkpoint_steps"):
        fields[name] = _Field((requests,))
    return fields | {"slots": _Field((requests,), -1), "accepted": _Field((requests, group.max_nodes))}


class _Buffers:
    """The device memory that all the buckets of a step share."""

    def __init__(self, spec: StepSpec, requests: int, rows: int, pages: int, device: torch.device) -> None:
        self.x = torch.zeros((rows, spec.width), dtype=spec.dtype, device=device)
        self.page_tables = torch.zeros((len(spec.groups), requests, pages), dtype=torch.int32, device=device)
        states = sum(requests * group.max_nodes for group in spec.groups)
        size = self.page_tables.numel() + states + _INTS_PER_ROW * (rows + requests) * len(spec.groups)
        self.packed = torch.zeros(size, dtype=torch.int32, device=device)  # where each upload lands
        self.outputs: Outputs = {}  # or else each graph would keep its own for good


class Bucket:
    def __init__(self, spec: StepSpec, requests: int, rows: int, nodes: int, buffers: _Buffers) -> None:
        """A span's masks may cover up to `nodes`. Call `fill` or `clear` before it runs."""
        self._spec, self._buffers, self.requests = spec, buffers, requests
        self.x, words = buffers.x[:rows], -(-min(rows, nodes) // 32)
        self.most_nodes = 32 * words
        fields = [_fields_of(group, requests, rows, words) for group in spec.groups]
        blanks = [np.full(field.shape, field.padding) for by_name in fields for field in by_name.values()]
        self._blank = transfer.pack(blanks)
        self._padded = self._blank.copy()
        self._host: list[dict[str, NDArray[np.int32]]] = []  # for each group, views of `_padded`
        self.layouts: list[Layout] = []
        views = iter(transfer.unpack(buffers.packed, blanks))
        for group, by_name, tables in zip(spec.groups, fields, buffers.page_tables, strict=True):
            tensors = dict(zip(by_name, views, strict=False))
            self._host.append({name: self._on_host(tensor) for name, tensor in tensors.items()})
            if group.kind == "recurrent":
                self.layouts.append(StateLayout(**tensors, spans=()))
            else:
                self.layouts.append(RowLayout(**tensors, page_tables=tables[:requests], last_page=0, last_position=0))
        self.run: Callable[[], Outputs] = self.compute

    def compute(self) -> Outputs:
        shared, outputs = self._buffers.outputs, self._spec.compute(self.x, self.layouts, self._spec.taps)
        for tap, output in outputs.items():
            if tap not in shared:
                shared[tap] = output.new_empty((len(self._buffers.x), output.shape[1]))
        return {tap: shared[tap][: len(output)].copy_(output) for tap, output in outputs.items()}

    def clear(self) -> None:
        """Make all of it padding."""
        transfer.upload_into(self._buffers.packed[: len(self._blank)], self._blank)

    def fill(self, spans: Sequence[Span], extras: Sequence[NDArray[Any]] = ()) -> list[Tensor]:
        """Uploads the layouts, and returns the `extras` on the device."""
        self._padded[:] = self._blank
        tables = []
        for host, arrays in zip(self._host, arrays_of(spans, self._spec.groups), strict=True):
            host["row_starts"][:] = len(arrays["masks"])  # the padding sequences are empty, and come last
            for name, values in arrays.items():
                if name == "page_tables":
                    tables.append(values)
                elif values.ndim == 1:
                    host[name][: len(values)] = values
                else:
                    host[name][: len(values), : values.shape[1]] = values

        rest, start, buffer = [*tables, *extras], len(self._padded), self._buffers.packed
        packed = transfer.pack([self._padded, *rest])
        if extras and len(packed) > len(buffer):
            self.fill(spans)
            return transfer.upload_packed(extras, buffer.device)
        transfer.upload_into(buffer[: len(packed)], packed)
        uploaded = transfer.unpack(buffer, rest, start)
        for group, table in enumerate(uploaded[: len(tables)]):
            self._buffers.page_tables[group, : len(spans), : table.shape[1]] = table
        return uploaded[len(tables) :]

    def _on_host(self, view: Tensor) -> NDArray[np.int32]:
        start = view.storage_offset()
        return self._padded[start : start + math.prod(view.shape)].reshape(view.shape)


class StaticStep(Step):
    """A pass that fits no bucket, such as one with a prefill, runs eagerly."""

    def __init__(self, spec: StepSpec, limits: StepLimits, device: torch.device) -> None:
        super().__init__(spec, device)
        self._limits, self._requests = limits, limits.request_buckets
        self._most_pages = transfer.aligned(pages_for(spec.max_len + limits.rows_per_request) + 1)
        keys = sorted(self._keys(), key=_largest_first)
        buffers = _Buffers(spec, self._requests[-1], keys[0][1], self._most_pages, device)
        nodes = max(limits.rows_per_request, limits.tree_nodes)
        self.buckets = {(requests, rows): Bucket(spec, requests, rows, nodes, buffers) for requests, rows in keys}

    def stage(self, spans: Sequence[Span], taps: Collection[int], extras: Sequence[NDArray[Any]] = ()) -> StagedPass:
        if not (bucket := self.bucket_for(spans, taps)):
            return super().stage(spans, taps, extras)

        def run(x: Tensor) -> Outputs:
            rows = x.shape[0]
            bucket.x[:rows] = x
            return {tap: output[:rows] for tap, output in bucket.run().items()}

        return StagedPass(run, bucket.fill(spans, extras))

    def bucket_for(self, spans: Sequence[Span], taps: Collection[int]) -> Bucket | None:
        tables, _, plain, masks, stored, _, more_tables, _ = zip(*spans, strict=True)
        pages = max(map(len, [*tables, *(table for more in more_tables for table in more)]))
        if max(plain) > self._limits.plain_rows or pages > self._most_pages or not set(taps) <= set(self.spec.taps):
            return None
        rows, nodes = sum(plain) + sum(map(len, masks)), max(map(int.__add__, stored, map(len, masks)))
        if nodes > 32:  # a bucket's masks have at most a bit for each of its rows, in words of 32
            rows = max(rows, nodes)
        bucket = self.buckets.get((padded(len(spans), self._requests), padded(rows, _ROWS)))
        return bucket if bucket and nodes <= bucket.most_nodes else None

    def _keys(self) -> Iterator[tuple[int, int]]:
        for requests in self._requests:
            most = padded(requests * (self._limits.rows_per_request + self._limits.plain_rows), _ROWS) or _ROWS[-1]
            yield from ((requests, rows) for rows in _ROWS if requests // 2 < rows <= most)


def padded(size: int, sizes: Sequence[int]) -> int:
    """The least of `sizes` that is no smaller, or 0 if there is none."""
    index = bisect.bisect_left(sizes, size)
    return sizes[index] if index < len(sizes) else 0


def _largest_first(key: tuple[int, int]) -> int:
    """So that later graphs can reuse the memory of earlier ones."""
    return -key[1]
