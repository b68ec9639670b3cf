"""One interface to the arithmetic of a model, and the back ends that implement it."""

import importlib.util

import torch

from outrider.kernels.interface import Kernels
from outrider.kernels.reference import ReferenceKernels


def select_kernels(device: torch.device, threads: int) -> Kernels:
    """The fastest back end that is installed for a device."""
    if device.type == "cpu" and importlib.util.find_spec("outrider.kernels._native"):
        from outrider.kernels.cpu import CpuKernels

        return CpuKernels(threads)
    return ReferenceKernels(device)
