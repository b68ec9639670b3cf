"""A model's step on padded, static buffers, which is what a CUDA graph can replay.

There is a bucket for each padded count of requests and of rows. Padding rows belong to no sequence: they store no KV,
and no other row reads them.
"""

import bisect
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.kernels.interface import StepSpec
from outrider.kernels.layout import RowLayout, Span
from outrider.kernels.transfer import staged
from outrider.pages import pages_for

_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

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


class Bucket:
    def __init__(self, spec: StepSpec, page_tables: Tensor, rows: int) -> None:
        self._spec, self._device = spec, page_tables.device
        self.x = torch.zeros((rows, spec.width), dtype=spec.dtype, device=self._device)
        zeros = page_tables.new_zeros
        self.layout = RowLayout(
            *(zeros(rows), zeros(rows) - 1, zeros(rows), zeros((rows, -(-rows // 32))), zeros(len(page_tables) + 1)),
            *(page_tables, (), 0, 0),
        )
        self.run: Callable[[], Outputs] = self.compute

    def compute(self) -> Outputs:
        return self._spec.compute(self.x, [self.layout] * len(self._spec.groups), self._spec.taps)

    def fill(self, x: Tensor, spans: Sequence[Span]) -> None:
        given = RowLayout.of(spans, torch.device("cpu"))
        for name, filler in {"positions": 0, "slots": -1, "contexts": 0, "masks": 0, "row_starts": len(x)}.items():
            buffer, values = getattr(self.layout, name), getattr(given, name)
            padded = np.full(buffer.shape, filler, np.int32)
            padded[tuple(map(slice, values.shape))] = values.numpy()
            buffer.copy_(staged(padded, np.int32, self._device), non_blocking=True)
        tables = staged(given.page_tables, np.int32, self._device).to(self._device, non_blocking=True)
        self.layout.page_tables[: len(spans), : tables.shape[1]] = tables
        self.x[: len(x)] = x

    def capture(self, context: CaptureContext) -> None:
        """`compute` must have run before, so that nothing is left to compile."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the device.
        capturing = torch.cuda.graph(graph, context.pool, context.stream, capture_error_mode="thread_local")
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.cuda.stream(torch.cuda.current_stream()), capturing:  # a failure would leave its own stream set
                outputs = self.compute()
        finally:
            gc.enable()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        self.run = replay


class StaticStep:
    """Runs whatever fits no bucket, as a round with prefill does not, on buffers of its own."""

    def __init__(self, spec: StepSpec, limits: StepLimits, device: torch.device) -> None:
        self._spec, self._limits = spec, limits
        self._requests = [2**power for power in range((min(limits.requests, _ROWS[-1]) - 1).bit_length() + 1)]
        shape = (self._requests[-1], pages_for(spec.max_len + limits.rows_per_request) + 1)
        self._tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self.buckets = {
            key: Bucket(spec, self._tables[: key[0]], key[1]) for key in sorted(self._keys(), key=_largest_first)
        }

    def __call__(self, x: Tensor, spans: Sequence[Span], taps: Collection[int]) -> Outputs:
        if not (bucket := self.bucket_for(spans, taps)):
            return self._spec.eagerly(x, spans, taps)
        bucket.fill(x, spans)
        return {tap: output[: len(x)].clone() for tap, output in bucket.run().items()}  # graphs share their memory

    def bucket_for(self, spans: Sequence[Span], taps: Collection[int]) -> Bucket | None:
        if any(
            span.plain > self._limits.plain_rows or len(span.pages) > self._tables.shape[1] for span in spans
        ) or not set(taps) <= set(self._spec.taps):
            return None
        nodes = max(span.stored + len(span.tree_masks) for span in spans)
        rows = max(sum(span.rows for span in spans), nodes if nodes > 32 else 0)  # a bucket's masks are as wide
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
