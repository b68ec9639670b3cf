"""Which part of a tensor one rank of a tensor-parallel group holds."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from outrider.errors import StartupError


class RankSlice(NamedTuple):
    """The default is the whole model. Each method returns a view, unless it has to pad."""

    rank: int = 0
    ranks: int = 1

    def heads(self, tensor: Tensor, count: int, kind: str, axis: int = 0) -> Tensor:
        """The axis holds `count` heads, which are dealt out evenly. `kind` names them in the error."""
        if count % self.ranks:
            raise StartupError(f"--tensor-parallel-size {self.ranks} does not divide the model's {count} {kind}")
        return tensor.chunk(self.ranks, axis)[self.rank]

    def shared_heads(self, tensor: Tensor, count: int, kind: str) -> Tensor:
        """The same, but where there are fewer heads than ranks, several ranks hold the same one."""
        if self.ranks % count:
            return self.heads(tensor, count, kind)
        return tensor.chunk(count)[self.rank * count // self.ranks]

    def width(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """An axis of any length. The last ranks' parts are padded with zeros."""
        whole = tensor.shape[axis]
        each = -(-whole // self.ranks)
        start = min(each * self.rank, whole)
        part = tensor.narrow(axis, start, min(each, whole - start))
        if missing := each - part.shape[axis]:
            return functional.pad(part, [0, 0] * (tensor.dim() - 1 - axis) + [0, missing])
        return part
