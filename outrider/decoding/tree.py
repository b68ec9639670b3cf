"""Draft trees, as the target computes them."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class DraftTree:
    """Node 0 is the root, which is the last committed token. Node i + 1 has `tokens[i]` and the parent `parents[i]`."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    scratch: int = 0  # this many nodes at the end are computed, but never accepted

    def __post_init__(self) -> None:
        if len(self.parents) != len(self.tokens) or any(parent > i for i, parent in enumerate(self.parents)):
            raise ValueError("each node of a tree needs one parent, which comes before it")
        if self.scratch > len(self.tokens):
            raise ValueError("a tree has more scratch nodes than nodes")

    @property
    def candidates(self) -> int:
        """The number of nodes, including the root, that an accepted path may pass through."""
        return 1 + len(self.tokens) - self.scratch

    @cached_property
    def masks(self) -> list[int]:
        """For each node, bit j is set if it attends to node j, which is itself or an ancestor."""
        masks = [1]
        for node, parent in enumerate(self.parents, 1):
            masks.append(masks[parent] | 1 << node)
        return masks

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the tokens from the root's child down to it."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[parent], token))
        return paths

    @cached_property
    def depth(self) -> int:
        """The depth of the deepest node that can be accepted."""
        return max(map(len, self.paths[: self.candidates]))
