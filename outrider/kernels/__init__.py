"""One interface to the arithmetic of a model, and the back ends that implement it."""

import importlib.util

import torch

from outrider.kernels.checked import CheckedKernels
from outrider.kernels.interface import Kernels
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.steps import StepLimits


def select_kernels(
    device: torch.device, threads: int, vocab: int, deterministic: bool = False, graphs: StepLimits | None = None
) -> Kernels:
    """The fastest back end that is installed for a device, and works on it."""
    if device.type == "cpu" and importlib.util.find_spec("outrider.kernels._native"):
        from outrider.kernels.cpu import CpuKernels

        return CpuKernels(threads)
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from outrider.kernels.gpu import TritonKernels

        return CheckedKernels(TritonKernels(device, deterministic), vocab, graphs)
    kernels = ReferenceKernels(device)
    remedy = "install triton" if device.type == "cuda" else "install a C compiler, then reinstall"
    kernels.warnings.append(f"the kernels for {device.type} are not built, so this will be slow: {remedy}")
    return kernels
