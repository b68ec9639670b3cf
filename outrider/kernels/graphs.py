"""Capturing a function of static tensors as a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from outrider.errors import StartupError, first_line

T = TypeVar("T")

# Before this, a capture that fails leaves torch's allocators believing that it is still under way, and a later
# allocation can crash the process (https://github.com/pytorch/pytorch/pull/180395).
_SURVIVES_FAILED_CAPTURE = "2.13"  # torch.__version__ compares as a version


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


def capture(compute: Callable[[], T], context: CaptureContext) -> Callable[[], T]:
    """Returns a function that replays `compute`, which must have run before, so that nothing is left to compile.

    A failure ends the start if this process could not safely go on without graphs.
    """
    try:
        return _capture(compute, context)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or torch.__version__ >= _SURVIVES_FAILED_CAPTURE:
            raise
        raise StartupError(
            f"capturing a CUDA graph failed ({first_line(error)}), which torch {torch.__version__} cannot recover "
            "from: start with --enforce-eager, or install torch 2.13 or later"
        ) from error


def _capture(compute: Callable[[], T], context: CaptureContext) -> Callable[[], T]:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may go on using the device.
    capturing = torch.cuda.graph(graph, context.pool, context.stream, capture_error_mode="thread_local")
    gc.disable()  # freeing an old graph would spoil the capture
    try:
        # The outer context restores the stream, which a failed capture would not.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            outputs = compute()
    finally:
        gc.enable()

    def replay() -> T:
        graph.replay()
        return outputs

    return replay
