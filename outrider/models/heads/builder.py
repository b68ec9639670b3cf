"""Turning a head's named tensors into a back end's operations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.operations import Linear
from outrider.kernels.reference.linear import copy_norm, rms_norm
from outrider.kernels.weights import WeightFormat
from outrider.models.blocks.loader import Loader, RmsNorm, Tensors


@dataclass(frozen=True)
class HeadBuilder:
    tensors: Tensors
    kernels: Kernels
    format: WeightFormat

    def linear(self, name: str, outputs: int, inputs: int, norm: RmsNorm | None = None) -> Linear:
        """It has a bias if there is a tensor for one."""
        load = Loader(self.tensors, inputs, self.format)
        return self.kernels.linear(load.linear([load.projection(name, outputs, inputs)], norm=norm))

    def rms_norm(self, norm: RmsNorm, width: int) -> Callable[[Tensor], Tensor]:
        """For a norm that is not fused into the next matrix."""
        return partial(rms_norm, norm=copy_norm(Loader(self.tensors, width).norm(norm, width), self.kernels.device))
