"""The device, marks and helpers of tests that run Triton kernels, on a GPU or under the interpreter."""

import pytest
import torch

from outrider.kernels.gpu import TritonKernels

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
slow_without_gpu = needs_gpu if HAS_GPU else pytest.mark.slow
# The interpreter cannot multiply bfloat16.
DTYPES = [
    torch.float32,
    pytest.param(torch.float16, marks=slow_without_gpu),
    pytest.param(torch.bfloat16, marks=needs_gpu),
]


class AtPrecision(TritonKernels):
    def __init__(self, dtype, deterministic=False):
        super().__init__(DEVICE, deterministic)
        self.dtype = dtype

    def activation_dtype(self, checkpoint):
        return self.dtype


def assert_near(actual, expected):
    tolerance = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}[actual.dtype]
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=tolerance)
