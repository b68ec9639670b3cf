"""Operations on the wire's draft trees. Node 0 is the root, and node i + 1 has `tokens[i]` and `parents[i]`."""

from collections.abc import Iterable, Sequence

from outrider.wire.worker_pb2 import Tree


def depths(tree: Tree) -> list[int]:
    """The depth of each node, starting with the root's 0."""
    found = [0]
    for parent in tree.parents:
        found.append(found[parent] + 1)
    return found


def follow(tree: Tree, tokens: Sequence[int]) -> list[int]:
    """The longest path from the root that spells the start of `tokens`."""
    path, remaining = [0], iter(tokens)
    wanted = next(remaining, None)
    guessed = tree.tokens[: len(tree.tokens) - tree.scratch]
    for node, (token, parent) in enumerate(zip(guessed, tree.parents, strict=False), 1):
        if token == wanted and parent == path[-1]:
            path.append(node)
            wanted = next(remaining, None)
    return path[1:]


def subtree(tree: Tree, nodes: Iterable[int]) -> Tree:
    """The tree of these nodes, renumbered. Each one's parent must be the root or among them."""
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
    """The tree of the nodes that can be accepted."""
    return subtree(tree, range(1, 1 + len(tree.tokens) - tree.scratch)) if tree.scratch else tree
