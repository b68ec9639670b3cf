"""A batch of draft trees as flat arrays, for the coordinator and the workers alike. Nothing here loops over nodes.

Node 0 of a tree is its root, the sequence's last token, which is not stored. Every other node is three int32: its
token, the number of its parent, which comes before it, and its band. A tree's *rows* are its root and then its nodes.
"""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.wire.worker_pb2 import PackedTrees, Proposal, Tree

NODE_BYTES = 12
_CACHED_SHAPES = 64

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


class FlatTree(NamedTuple):
    """One tree. The default has only its root, which is plain decoding."""

    nodes: bytes = b""
    scratch: int = 0  # this many nodes at the end are computed, but never accepted

    @classmethod
    def of(cls, tree: Tree, bands: Iterable[int] = ()) -> "FlatTree":
        if len(tree.tokens) != len(tree.parents):
            raise ValueError("each node of a tree needs one parent")
        nodes = zip(tree.tokens, tree.parents, itertools.chain(bands, itertools.repeat(0)), strict=False)
        return cls(array("I", itertools.chain.from_iterable(nodes)).tobytes(), tree.scratch)

    @classmethod
    def proposed(cls, proposal: Proposal) -> "FlatTree":
        return cls.of(proposal.tree, proposal.bands)

    @property
    def size(self) -> int:
        return len(self.nodes) // NODE_BYTES

    def first(self, count: int) -> "FlatTree":
        """The tree of its first nodes."""
        cut = len(self.nodes) // NODE_BYTES - count
        return FlatTree(self.nodes[: count * NODE_BYTES], max(0, self.scratch - cut)) if cut > 0 else self

    def columns(self) -> tuple[list[int], list[int], list[int]]:
        """Its tokens, parents and bands."""
        values = memoryview(self.nodes).cast("I").tolist()
        return values[::3], values[1::3], values[2::3]

    def message(self) -> Tree:
        tokens, parents, _ = self.columns()
        return Tree(tokens=tokens, parents=parents, scratch=self.scratch)

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """The longest path from the root that spells the start of `tokens`."""
        values, path, last = memoryview(self.nodes).cast("I"), list[int](), 0
        for node in range(len(values) // 3 - self.scratch if tokens else 0):
            if values[3 * node + 1] == last and values[3 * node] == tokens[len(path)]:
                path.append(last := node + 1)
                if len(path) == len(tokens):
                    break
        return path

    def paths(self) -> list[tuple[int, ...]]:
        """For each row, the tokens from the root's child down to it. Only requests with a grammar or bans need this."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent, _ in zip(*self.columns(), strict=True):
            paths.append((*paths[parent], token))
        return paths


class Shape:
    """All that follows from the trees' parents alone. Rounds repeat the same few shapes, so they are cached."""

    def __init__(self, sizes: Sequence[int], scratch: Sequence[int], parents: bytes) -> None:
        counts = np.array(sizes, np.intp) + 1
        self.bounds: Indices = np.concatenate([[0], counts.cumsum()])  # tree t has the rows from bounds[t] on
        self.roots = self.bounds[:-1]
        self.tree_of: Indices = np.repeat(np.arange(len(counts)), counts)  # by row, as are the arrays below
        self.numbers = np.arange(len(self.tree_of)) - self.roots[self.tree_of]
        self.node_rows: Indices = self.numbers.nonzero()[0]
        self.guesses = counts - 1 - np.array(scratch, np.intp)  # by tree: how many nodes can be accepted
        self.is_scratch: Flags = self.numbers > self.guesses[self.tree_of]

        self.parents = np.zeros_like(self.numbers)  # as numbers within the tree; a root's is itself
        self.parents[self.node_rows] = np.frombuffer(parents, np.uint32)
        if (self.parents[self.node_rows] >= self.numbers[self.node_rows]).any() or (self.guesses < 0).any():
            raise ValueError("a node's parent must come before it, and a tree cannot have more scratch than nodes")
        self.above: Indices = self.roots[self.tree_of] + self.parents  # the row of the parent

        self._jumps: list[Indices] = []  # [i]: the row that is 2^i levels higher, or else the root's
        jump = self.above
        while self.numbers[jump].any():
            self._jumps.append(jump)
            jump = jump[jump]
        self.depths: Indices = self.along_paths(np.add, np.minimum(self.numbers, 1))
        self.deepest = int(self.depths.max(initial=0))  # of all rows

    def along_paths(self, combine: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """Combines each row's value with its ancestors'. A root's value must be the one that changes nothing."""
        for jump in self._jumps:
            values = combine(values, values[jump])
        return values

    @cached_property
    def guess_depths(self) -> list[int]:
        """By tree, the depth of the deepest node that can be accepted."""
        depths: list[int] = np.maximum.reduceat(self.depths * ~self.is_scratch, self.roots).tolist()
        return depths

    @cached_property
    def has_branches(self) -> bool:
        return bool((self.depths != self.numbers).any())

    @cached_property
    def guess_counts(self) -> list[int]:
        counts: list[int] = self.guesses.tolist()
        return counts

    @cached_property
    def masks(self) -> list[tuple[int, ...]]:
        """By tree and row, with bit j set if the row attends to node j, which is itself or an ancestor."""
        numbers = self.numbers.astype(np.uint64 if self.numbers.max(initial=0) < 64 else object)
        one = numbers.dtype.type(1)
        masks = (self.along_paths(np.bitwise_or, one << numbers) | one).tolist()
        return [tuple(masks[start:end]) for start, end in itertools.pairwise(self.bounds.tolist())]

    @cached_property
    def lineages(self) -> Indices:
        """[rows, deepest]: the row itself and then its ancestors, padded with the root."""
        columns = [np.arange(len(self.above))]
        while len(columns) < self.deepest:
            columns.append(self.above[columns[-1]])
        return np.stack(columns, axis=1)

    @cached_property
    def is_first_child(self) -> Flags:
        first = np.full(len(self.above), -1)
        guessed = self.node_rows[~self.is_scratch[self.node_rows]][::-1]
        first[self.above[guessed]] = guessed  # of repeated indices, the last is the one that stays
        is_first: Flags = first[self.above] == np.arange(len(self.above))
        return is_first

    @cached_property
    def links(self) -> NDArray[np.int32]:
        """By row, the number of the node from which it can be accepted, or else -1."""
        return np.where(self.is_scratch | (self.numbers == 0), -1, self.parents).astype(np.int32)


_shape = lru_cache(_CACHED_SHAPES)(Shape)


class Trees:
    def __init__(self, sizes: Sequence[int], scratch: Sequence[int], data: bytes) -> None:
        if len(data) != NODE_BYTES * sum(sizes) or len(scratch) != len(sizes):
            raise ValueError("the trees' sizes do not match their nodes")
        self.sizes, self.scratch, self.data = tuple(sizes), tuple(scratch), data

    @classmethod
    def join(cls, trees: Sequence[FlatTree]) -> "Trees":
        nodes, scratch = zip(*trees, strict=True) if trees else ((), ())
        return cls([len(each) // NODE_BYTES for each in nodes], scratch, b"".join(nodes))

    @classmethod
    def read(cls, message: PackedTrees) -> "Trees":
        sizes = message.sizes[:]
        return cls(sizes, message.scratch[:] or [0] * len(sizes), message.nodes)

    def write(self, message: PackedTrees) -> None:
        message.sizes.extend(self.sizes)
        message.nodes = self.data
        if any(self.scratch):
            message.scratch.extend(self.scratch)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> FlatTree:
        start = (int(self.shape.roots[index]) - index) * NODE_BYTES
        return FlatTree(self.data[start : start + self.sizes[index] * NODE_BYTES], self.scratch[index])

    def split(self) -> list[FlatTree]:
        data, ends = self.data, itertools.accumulate(self.sizes)
        return [
            FlatTree(data[(end - size) * NODE_BYTES : end * NODE_BYTES], scratch)
            for end, size, scratch in zip(ends, self.sizes, self.scratch, strict=True)
        ]

    @cached_property
    def nodes(self) -> NDArray[np.uint32]:
        """[nodes, 3]."""
        return np.frombuffer(self.data, np.uint32).reshape(-1, 3)

    @cached_property
    def shape(self) -> Shape:
        """Raises ValueError if these are not trees."""
        return _shape(self.sizes, self.scratch, self.nodes[:, 1].tobytes() if self.data else b"")

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        """By row, with -1 for a root."""
        tokens = np.full(len(self.shape.above), -1, np.int32)
        tokens[self.shape.node_rows] = self.nodes[:, 0]
        return tokens

    def select(self, keep: Flags) -> "Trees":
        """The trees of the rows to `keep`, renumbered. That must include each root, and each kept node's parent."""
        if keep.all():
            return self
        shape, kept = self.shape, keep[self.shape.node_rows]
        rows, before = shape.node_rows[kept], keep.cumsum()
        nodes = self.nodes[kept]
        nodes[:, 1] = before[shape.above[rows]] - before[shape.roots[shape.tree_of[rows]]]
        sizes = before[shape.bounds[1:] - 1] - before[shape.roots]
        scratch = self.scratch
        if any(scratch):
            scratch = np.add.reduceat(keep & shape.is_scratch, shape.roots, dtype=np.intp).tolist()
        return Trees(sizes.tolist(), scratch, nodes.tobytes())

    def first(self, counts: Sequence[int]) -> "Trees":
        """Each tree, cut to at most so many nodes."""
        if all(map(int.__le__, self.sizes, counts)):
            return self
        return self.select(self.shape.numbers <= np.array(counts)[self.shape.tree_of])

    def chances(self, hit_rates: Sequence[float]) -> NDArray[np.float64]:
        """By row, the chance that it and all its ancestors are accepted."""
        rates = np.ones(len(self.shape.above))
        rates[self.shape.node_rows] = np.asarray(hit_rates)[self.nodes[:, 2]]
        return self.shape.along_paths(np.multiply, rates)

    def worth_verifying(
        self, optional: Flags, hit_rates: Sequence[float], prices: NDArray[np.float64], explore: int = 0
    ) -> Flags:
        """Of the `optional` rows, the likeliest few whose expected tokens exceed their cost by the most.

        `prices[n]` is the cost, in tokens, of verifying n of them. `explore` more are chosen than would pay.
        """
        rows = optional.nonzero()[0]
        chances = self.chances(hit_rates)[rows]
        order = (-chances).argsort(kind="stable")  # so that a parent stays ahead of its children
        profits = chances[order].cumsum() - prices[1 : len(rows) + 1]
        best = int(profits.argmax()) + 1 if len(rows) and profits.max() > -prices[0] else 0
        chosen = np.zeros(len(optional), bool)
        chosen[rows[order[: best + explore]]] = True
        return chosen
