"""Flat batches of trees, against each tree worked out node by node."""

import itertools
import random

import numpy as np
import pytest

from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import PackedTrees, Tree
from tests.support.trees import DraftTree

RATES = [0.1, 0.5, 0.9, 1.0]


def random_batch(seed):
    """Each tree is listed with its bands. Some have more nodes than a machine word has bits."""
    rng, trees = random.Random(seed), []
    for size in rng.choices([0, 1, 2, 5, 9, 70], k=rng.randint(1, 5)):
        reach = rng.choice([0, 2, 99])
        parents = [rng.randint(max(0, node - reach), node) for node in range(size)]
        trees.append((DraftTree(rng.sample(range(1000), size), parents), rng.choices(range(len(RATES)), k=size)))
    return trees, Trees.join([FlatTree.of(Tree(tokens=t.tokens, parents=t.parents), bands) for t, bands in trees])


def chances_of(tree, bands):
    chances = [1.0]
    for parent, band in zip(tree.parents, bands, strict=True):
        chances.append(chances[parent] * RATES[band])
    return chances


@pytest.mark.parametrize("seed", range(20))
def test_the_shape_of_a_batch(seed):
    listed, trees = random_batch(seed)
    trees.write(message := PackedTrees())
    trees, paths = Trees.read(message), [path for tree, _ in listed for path in tree.paths]
    shape = trees.shape
    assert [tree.paths() for tree in trees.split()] == [tree.paths for tree, _ in listed]
    assert [trees[index] for index in range(len(trees))] == trees.split()
    assert shape.masks == [tuple(tree.masks) for tree, _ in listed]
    assert shape.depths.tolist() == [*map(len, paths)]
    assert [[t for t in row[::-1] if t >= 0] for row in trees.tokens[shape.lineages].tolist()] == [*map(list, paths)]
    firsts = [[False, *(t.parents.index(parent) == i for i, parent in enumerate(t.parents))] for t, _ in listed]
    assert shape.is_first_child.tolist() == [*itertools.chain(*firsts)]
    assert trees.chances(RATES) == pytest.approx([chance for each in listed for chance in chances_of(*each)])


@pytest.mark.parametrize("seed", range(20))
def test_trimming_keeps_the_nodes_that_pay_with_their_paths(seed):
    listed, trees = random_batch(seed)
    price, is_node = random.Random(seed).choice([0.003, 0.2, 0.7, 2]), trees.shape.numbers > 0
    chosen = trees.worth_verifying(is_node, RATES, price * np.arange(len(is_node) + 1))
    for tree, (whole, bands) in zip(trees.select(chosen | ~is_node).split(), listed, strict=True):
        paying = [path for path, chance in zip(whole.paths, chances_of(whole, bands), strict=True) if chance > price]
        assert tree.paths() == (paying or [()])


def test_scratch_nodes_are_cut_first_and_never_followed():
    tree = FlatTree.of(Tree(tokens=[5, 6, 7, 8], parents=[0, 1, 0, 3], scratch=2))
    trees = Trees.join([tree] * 3).first([4, 3, 1])
    assert trees.split() == [tree, tree.first(3), tree.first(1)]
    assert (trees.scratch, trees.shape.guess_depths) == ((2, 1, 0), [2, 2, 1])
    assert (tree.follow([5, 6, 9]), tree.follow([7, 8])) == ([1, 2], [])


@pytest.mark.parametrize(
    "tree", [Tree(tokens=[1], parents=[1]), Tree(tokens=[1], parents=[0], scratch=2), Tree(tokens=[1])]
)
def test_what_is_not_a_tree_is_refused(tree):
    with pytest.raises(ValueError, match="parent"):
        _ = Trees.join([FlatTree.of(tree)]).shape
