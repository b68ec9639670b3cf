"""What the coordinator needs to know about a draft tree on the wire."""

from collections.abc import Iterable, Sequence

from outrider.wire.worker_pb2 import Tree


def depths(tree: Tree) -> list[int]:
    """Of each node, starting with the root's 0."""
    found = [0]
    for parent in tree.parents:
        found.append(found[parent] + 1)
    return found


def follow(tree: Tree, tokens: Sequence[int]) -> list[int]:
    """The longest path from the root that spells the start of `tokens`."""
    path, wanted = [0], iter(tokens)
    following = next(wanted, None)
    for node, token, parent in zip(
        range(1, 1 + len(tree.tokens) - tree.scratch), tree.tokens, tree.parents, strict=False
    ):
        if token == following and parent == path[-1]:
            path.append(node)
            following = next(wanted, None)
    return path[1:]


def subtree(tree: Tree, nodes: Iterable[int]) -> Tree:
    """The tree of these nodes, among which must be each one's parent."""
    kept = sorted(nodes)
    renumbered = {old: new for new, old in enumerate([0, *kept])}
    return Tree(
        tokens=[tree.tokens[node - 1] for node in kept],
        parents=[renumbered[tree.parents[node - 1]] for node in kept],
        scratch=sum(node > len(tree.tokens) - tree.scratch for node in kept),
    )


def first_nodes(tree: Tree, count: int) -> Tree:
    return subtree(tree, range(1, count + 1)) if len(tree.tokens) > count else tree


def without_scratch(tree: Tree) -> Tree:
    """The nodes that can be accepted."""
    return subtree(tree, range(1, 1 + len(tree.tokens) - tree.scratch)) if tree.scratch else tree
