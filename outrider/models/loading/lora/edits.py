"""The changes that an adapter makes to a tensor. Each is made in place, and rounds once, to the tensor's own type."""

from typing import NamedTuple

import torch
from torch import Tensor


class Replace(NamedTuple):
    values: Tensor

    def apply(self, tensor: Tensor) -> None:
        tensor.copy_(self.values)


class ReplaceRows(NamedTuple):
    rows: tuple[int, ...]
    values: Tensor

    def apply(self, tensor: Tensor) -> None:
        tensor[list(self.rows)] = self.values.to(tensor.dtype)


class Add(NamedTuple):
    values: Tensor
    scale: float

    def apply(self, tensor: Tensor) -> None:
        tensor.copy_(tensor.float() + self.scale * self.values.float())


class AddProduct(NamedTuple):
    """LoRA proper. With a `magnitude` it is DoRA, which then gives each output's vector of weights that length."""

    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]
    scale: float
    magnitude: Tensor | None = None  # [outputs]
    input_axis: int = 1  # an embedding's inputs are its rows

    def apply(self, tensor: Tensor) -> None:
        merged = tensor.float().addmm_(self.left.float(), self.right.float(), alpha=self.scale)
        if self.magnitude is not None:
            lengths = torch.linalg.vector_norm(merged, dim=self.input_axis)
            merged *= (self.magnitude.float() / lengths).unsqueeze(self.input_axis)
        tensor.copy_(merged)


Edit = Replace | ReplaceRows | Add | AddProduct
