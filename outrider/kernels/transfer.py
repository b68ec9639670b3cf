"""Moving data to and from a GPU without waiting for it. On a CPU all of this is immediate.

A transfer costs the host about the same whatever its size, so a pass packs all its inputs into one upload, and all its
results into one download.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

Ints = NDArray[np.int32]

ALIGNMENT = 4
"""In int32. Triton would compile a kernel again for a pointer that is not a multiple of 16 bytes."""

_PADDING = [np.zeros(size, np.int32) for size in range(ALIGNMENT)]


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    tensor = _staged(np.ascontiguousarray(values, dtype), device)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def upload_into(destination: Tensor, values: NDArray[Any] | Tensor) -> None:
    destination.copy_(_staged(values, destination.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result must not be read before the next `wait`."""
    return tensor.contiguous() if tensor.is_cpu else tensor.contiguous().to("cpu", non_blocking=True)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def stopwatch(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Starts timing the device's work. Call the result to stop, and its result after a `wait` for the seconds."""
    if device.type != "cuda":
        started = time.perf_counter()
        return lambda: (time.perf_counter() - started).__float__
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()

    def stop() -> Callable[[], float]:
        end.record()
        return lambda: start.elapsed_time(end) / 1000

    return stop


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def pack(arrays: Sequence[NDArray[Any]]) -> Ints:
    """The arrays one after another, each at an aligned place."""
    parts = [part for array in arrays for part in (array, _PADDING[-array.size % ALIGNMENT])]
    return np.concatenate(parts or _PADDING[:1], axis=None, dtype=np.int32, casting="unsafe")


def unpack(buffer: Tensor, arrays: Sequence[NDArray[Any]], start: int = 0) -> list[Tensor]:
    """A view of `buffer` for each of the arrays that were packed into it. It must begin its own storage."""
    views = []
    for array in arrays:
        shape = array.shape
        views.append(buffer.as_strided(shape, (shape[1], 1) if len(shape) > 1 else (1,), start))
        start += array.size + -array.size % ALIGNMENT
    return views


def upload_packed(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Uploads vectors and matrices of integers in one transfer, as int32."""
    return unpack(upload(pack(arrays), device, np.int32), arrays)


class Downloads:
    """Collects the results that the host needs, and fetches them in one transfer and one wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parts: list[Tensor] = []
        self._size = 0
        self._fetched: Ints | None = None

    def add(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Takes float32 or integers. Returns a function that gives the values, once `wait` has been called."""
        start, shape, is_float = self._size, tensor.shape, tensor.is_floating_point()
        if tensor.dtype is not torch.int32:
            tensor = tensor.view(torch.int32) if is_float else tensor.int()
        self._parts.append(tensor if len(shape) == 1 else tensor.reshape(-1))
        self._size = end = start + shape.numel()

        def values() -> NDArray[Any]:
            assert self._fetched is not None, "the results are still on the device"
            part = self._fetched[start:end].reshape(shape)
            return part.view(np.float32) if is_float else part

        return values

    def wait(self) -> None:
        fetched = download(torch.cat(self._parts)) if self._parts else None
        wait(self._device)
        self._fetched = None if fetched is None else fetched.numpy()


def _staged(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """On the host, ready to be copied. A copy from memory that is not pinned would wait for the device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" and tensor.numel() else tensor
