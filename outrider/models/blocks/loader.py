"""How a block reads its tensors: by name and shape, and sliced for this rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from outrider.kernels.operations import Gating, LinearSpec, Norm
from outrider.kernels.weights import Split, Weight, WeightFormat
from outrider.models.parallel.slicing import RankSlice
from outrider.models.rotary import Rotary

_CPU = torch.device("cpu")


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


@dataclass(frozen=True)
class RmsNorm:
    name: str | None  # None for a norm without weights
    eps: float
    offset: float = 0.0  # Gemma 3 and Qwen3.5 multiply by 1 + weight


class Projection(NamedTuple):
    """A checkpoint's matrix and its bias."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def outputs(self, choose: Callable[[Tensor], Tensor]) -> "Projection":
        """`choose` picks along the first axis."""
        return Projection(choose(self.weight), None if self.bias is None else choose(self.bias))

    def inputs(self, choose: Callable[..., Tensor]) -> "Projection":
        """`choose` picks along the `axis` that it is given."""
        return Projection(choose(self.weight, axis=1), self.bias)


@dataclass(frozen=True)
class Loader:
    tensors: Tensors
    hidden_size: int
    format: WeightFormat = WeightFormat.DENSE
    dtype: torch.dtype = torch.float32  # that of most of the model's weights
    cast_matrices: bool = False  # to that type, for a back end that multiplies only tensors of one type
    part: RankSlice = field(default_factory=RankSlice)
    max_len: int = 0
    device: torch.device = _CPU
    model_prefix: str = ""  # of the names of the language model's tensors
    prefix: str = ""  # within the model, such as a layer's
    _rotary_tables: dict[str, Tensor] = field(default_factory=dict)

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def at_top(self) -> Self:
        """For the tensors that belong to the model, and to no layer."""
        return replace(self, prefix="")

    def stored_name(self, name: str) -> str:
        return f"{self.model_prefix}{self.prefix}{name}"

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.tensors.read(self.stored_name(name), *shape)

    def skip(self, name: str) -> None:
        """Say that checkpoints may have this tensor, and that it plays no part in the model."""

    def norm(self, norm: RmsNorm, width: int) -> Norm:
        weight = torch.ones(width) if norm.name is None else self.tensor(f"{norm.name}.weight", width)
        return Norm(weight.float() + norm.offset if norm.offset else weight, norm.eps)

    def rotary(self, rotary: Rotary) -> Tensor:
        """Layers with the same settings share one table."""
        if (key := repr(rotary)) not in self._rotary_tables:
            self._rotary_tables[key] = rotary.table(self.max_len).to(self.device)
        return self._rotary_tables[key]

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        """With `bias`, the checkpoint must have one."""
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.tensor(f"{name}.bias", outputs) if bias or self.has(f"{name}.bias") else None)

    def linear(
        self,
        projections: Sequence[Projection],
        split: Split = Split.WHOLE,
        *,
        norm: RmsNorm | None = None,
        gating: Gating | None = None,
        scale: float = 1.0,
        format: WeightFormat | None = None,
    ) -> LinearSpec:
        """Several projections of the same input become one matrix. They have been sliced as `split` says."""
        values, bias = self.concatenate([weight for weight, _ in projections]), None
        if any(projection.bias is not None for projection in projections):
            bias = torch.cat([weight.new_zeros(len(weight)) if part is None else part for weight, part in projections])
        if self.cast_matrices:
            values = values.to(self.dtype)
        before = self.norm(norm, values.shape[1]) if norm else None
        return LinearSpec(Weight(values, format or self.format, split), bias, before, gating, scale)

    def concatenate(self, matrices: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]  # a back end copies it anyway
