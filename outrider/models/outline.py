"""Going through a model's blocks without reading any weights, to learn which tensors and operations it has."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from outrider.kernels.weights import WeightFormat
from outrider.models.blocks.loader import Loader
from outrider.models.parallel.slicing import RankSlice


def _placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Of any size, in one element's memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


class Placeholders:
    """Stands in for a checkpoint that has these `names`, and notes the shape of each tensor that is asked for."""

    def __init__(self, names: Container[str], dtype: torch.dtype) -> None:
        self._names, self._dtype = names, dtype
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._names and not name.endswith(".bias")  # only a config can call for a bias

    def read(self, name: str, *shape: int) -> Tensor:
        self.shapes[name] = shape
        return _placeholder(shape, self._dtype)


@dataclass(frozen=True)
class OutlineLoader(Loader):
    tensors: Placeholders
    skipped: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls,
        hidden_size: int,
        *,
        names: Container[str] = (),
        ranks: int = 1,
        format: WeightFormat = WeightFormat.DENSE,
        dtype: torch.dtype = torch.float16,
    ) -> "OutlineLoader":
        return cls(Placeholders(names, dtype), hidden_size, format, dtype, part=RankSlice(0, ranks))

    def skip(self, name: str) -> None:
        self.skipped.add(self.stored_name(name))

    def concatenate(self, matrices: Sequence[Tensor]) -> Tensor:
        return _placeholder((sum(map(len, matrices)), matrices[0].shape[1]), self.dtype)
