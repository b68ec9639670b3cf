"""A draft tree worked out node by node, which is what the flat arrays of `outrider.wire.trees` have to agree with."""

from typing import NamedTuple


class DraftTree(NamedTuple):
    """Node 0 is the root. Node i + 1 has `tokens[i]` and the parent `parents[i]`."""

    tokens: tuple = ()
    parents: tuple = ()

    @property
    def masks(self):
        masks = [1]
        for node, parent in enumerate(self.parents, 1):
            masks.append(masks[parent] | 1 << node)
        return masks

    @property
    def paths(self):
        paths = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[parent], token))
        return paths


def depths(tree):
    return [len(path) for path in DraftTree(tree.tokens, tree.parents).paths]
