"""A model's step on padded, static buffers, which is what a CUDA graph can replay.

There is a bucket for each padded count of requests and of rows. Padding rows and padding sequences have the slot -1.
They store no KV, touch no recurrent state and use no expert, and no other row reads them.
"""

import bisect
import gc
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.kernels.interface import StepSpec
from outrider.kernels.layout import Layout, RowLayout, Span, StateLayout, layouts_of
from outrider.kernels.transfer import staged, upload
from outrider.pages import CacheGroup, pages_for

_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_ALIGNMENT = 4  # in int32: Triton would compile a kernel again for a pointer that is not a multiple of 16 bytes

Outputs = dict[int, Tensor]


class StepLimits(NamedTuple):
    requests: int
    rows_per_request: int
    plain_rows: int = 0  # a span with more is a prefill


class CaptureContext(NamedTuple):
    """What the graphs of one model share, and those of two models must not.

    cuBLAS has a workspace for each stream, and destroying a graph frees that of the stream on which it was captured,
    even if other graphs still use it (https://github.com/pytorch/pytorch/issues/193402).
    """

    pool: Any
    stream: torch.cuda.Stream

    @classmethod
    def on(cls, device: torch.device) -> "CaptureContext":
        return cls(torch.cuda.graph_pool_handle(), torch.cuda.Stream(device))


class _Field(NamedTuple):
    """A tensor of a static layout."""

    shape: tuple[int, ...]
    padding: int = 0


def _fields_of(group: CacheGroup, requests: int, rows: int) -> dict[str, _Field]:
    """All but the page tables, which are large, and which the buckets share."""
    fields = {"masks": _Field((rows, -(-rows // 32))), "row_starts": _Field((requests + 1,))}
    if group.kind != "recurrent":
        return fields | {"slots": _Field((rows,), -1), "positions": _Field((rows,)), "contexts": _Field((rows,))}
    for name in ("is_new", "accepted_counts", "checkpoint_slots", "checkpoint_steps"):
        fields[name] = _Field((requests,))
    return fields | {"slots": _Field((requests,), -1), "accepted": _Field((requests, group.max_nodes))}


class _StaticLayout:
    """One cache group's layout. Its small tensors are views of one buffer, so that a single copy fills them."""

    def __init__(self, group: CacheGroup, requests: int, rows: int, page_tables: Tensor) -> None:
        self._fields = _fields_of(group, requests, rows)
        self._places: dict[str, slice] = {}
        size = 0
        for name, field in self._fields.items():
            self._places[name] = slice(size, size + math.prod(field.shape))
            size += -(-math.prod(field.shape) // _ALIGNMENT) * _ALIGNMENT
        self._padding = np.zeros(size, np.int32)
        for name, field in self._fields.items():
            self._padding[self._places[name]] = field.padding
        self._buffer = torch.tensor(self._padding, device=page_tables.device)

        views = {name: self._buffer[self._places[name]].view(field.shape) for name, field in self._fields.items()}
        self.layout: Layout
        if group.kind == "recurrent":
            self.layout = StateLayout(**views, spans=())
        else:
            self.layout = RowLayout(**views, page_tables=page_tables[:requests], spans=(), last_page=0, last_position=0)

    def fill(self, given: Layout) -> None:
        """`given` is on the host."""
        device, padded = self._buffer.device, self._padding.copy()
        padded[self._places["row_starts"]] = len(given.masks)  # the padding sequences are empty, and come last
        for name, field in self._fields.items():
            values = getattr(given, name).numpy()
            corner = tuple(slice(size) for size in values.shape)
            padded[self._places[name]].reshape(field.shape)[corner] = values
        self._buffer.copy_(staged(padded, np.int32, device), non_blocking=True)
        if isinstance(given, RowLayout) and isinstance(self.layout, RowLayout):
            sequences, pages = given.page_tables.shape
            self.layout.page_tables[:sequences, :pages] = upload(given.page_tables, device, np.int32)


class Bucket:
    def __init__(self, spec: StepSpec, requests: int, rows: int, page_tables: Tensor) -> None:
        """`page_tables` is [groups, requests or more, pages]. Until it is filled, a bucket holds only padding."""
        self._spec, self.requests = spec, requests
        self.x = torch.zeros((rows, spec.width), dtype=spec.dtype, device=page_tables.device)
        self._layouts = [
            _StaticLayout(group, requests, rows, tables) for group, tables in zip(spec.groups, page_tables, strict=True)
        ]
        self.run: Callable[[], Outputs] = self.compute

    def compute(self) -> Outputs:
        return self._spec.compute(self.x, [static.layout for static in self._layouts], self._spec.taps)

    def fill(self, x: Tensor, spans: Sequence[Span]) -> None:
        for static, given in zip(self._layouts, layouts_of(spans, self._spec.groups, torch.device("cpu")), strict=True):
            static.fill(given)
        self.x[: len(x)] = x

    def capture(self, context: CaptureContext) -> None:
        """`compute` must have run before, so that nothing is left to compile."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the device.
        capturing = torch.cuda.graph(graph, context.pool, context.stream, capture_error_mode="thread_local")
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            # The outer context restores the stream, which a failed capture would not.
            with torch.cuda.stream(torch.cuda.current_stream()), capturing:
                outputs = self.compute()
        finally:
            gc.enable()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        self.run = replay


class StaticStep:
    """A pass that fits no bucket, such as one with a prefill, runs eagerly."""

    def __init__(self, spec: StepSpec, limits: StepLimits, device: torch.device) -> None:
        self._spec, self._limits = spec, limits
        self._requests = [2**power for power in range((min(limits.requests, _ROWS[-1]) - 1).bit_length() + 1)]
        self._most_pages = -(-(pages_for(spec.max_len + limits.rows_per_request) + 1) // _ALIGNMENT) * _ALIGNMENT
        tables = torch.zeros((len(spec.groups), self._requests[-1], self._most_pages), dtype=torch.int32, device=device)
        self.buckets = {
            (requests, rows): Bucket(spec, requests, rows, tables)
            for requests, rows in sorted(self._keys(), key=_largest_first)
        }

    def __call__(self, x: Tensor, spans: Sequence[Span], taps: Collection[int]) -> Outputs:
        if not (bucket := self.bucket_for(spans, taps)):
            return self._spec.eagerly(x, spans, taps)
        bucket.fill(x, spans)
        return {tap: output[: len(x)].clone() for tap, output in bucket.run().items()}  # graphs share their memory

    def bucket_for(self, spans: Sequence[Span], taps: Collection[int]) -> Bucket | None:
        is_prefill = any(span.plain > self._limits.plain_rows for span in spans)
        pages = max(len(table) for span in spans for table in (span.pages, *span.more_pages))
        if is_prefill or pages > self._most_pages or not set(taps) <= set(self._spec.taps):
            return None
        rows = sum(span.rows for span in spans)
        nodes = max(span.stored + len(span.tree_masks) for span in spans)
        if nodes > 32:  # a bucket's masks have a bit for each of its rows, in words of 32
            rows = max(rows, nodes)
        return self.buckets.get((_padded(len(spans), self._requests), _padded(rows, _ROWS)))

    def _keys(self) -> Iterator[tuple[int, int]]:
        for requests in self._requests:
            most = _padded(requests * (self._limits.rows_per_request + self._limits.plain_rows), _ROWS) or _ROWS[-1]
            yield from ((requests, rows) for rows in _ROWS if requests // 2 < rows <= most)


def _padded(size: int, sizes: Sequence[int]) -> int:
    """0 if it is larger than all."""
    index = bisect.bisect_left(sizes, size)
    return sizes[index] if index < len(sizes) else 0


def _largest_first(key: tuple[int, int]) -> int:
    """So that later graphs can reuse the memory of earlier ones."""
    return -key[1]
