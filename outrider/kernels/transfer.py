"""Moving data to and from a GPU without waiting for it. On a CPU all of this is immediate."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def staged(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """On the host, ready to be copied. A copy from memory that is not pinned would wait for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" and tensor.numel() else tensor


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    tensor = staged(values, dtype, device)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result must not be read before the next `wait`."""
    return tensor.contiguous() if tensor.is_cpu else tensor.contiguous().to("cpu", non_blocking=True)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
