"""A model's layers as a list of instructions over named values, which Python or a back end can interpret."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from outrider.kernels.layout import Layout

T = TypeVar("T")

INPUT = "input"
"""The rows that a pass is given."""

HIDDEN = "hidden"
"""The residual stream, which is the result of a pass."""


def layout_name(group: int) -> str:
    """The value that describes the batch to the layers of one cache group."""
    return f"layout {group}"


class Instruction(NamedTuple, Generic[T]):
    """output = operation(*inputs). A name may be written again, with another width, even by one that reads it."""

    operation: T  # at first a spec, and then what a back end has built from it
    inputs: tuple[str, ...]
    output: str


Operation = Callable[..., Tensor]


def first_values(x: Tensor, layouts: Sequence[Layout]) -> dict[str, Any]:
    return {INPUT: x, **{layout_name(group): layout for group, layout in enumerate(layouts)}}


def run(instructions: Iterable[Instruction[Operation]], values: MutableMapping[str, Any]) -> None:
    for operation, inputs, output in instructions:
        values[output] = operation(*[values[name] for name in inputs])
