"""Trees from a draft model."""

import pytest
import torch

from tests.support.local import load, local_engine, logits_of, random_tokens, spy_on_drafter
from tests.support.trees import DraftTree, depths

FIELDS = {"max_tokens": 120, "ignore_eos": True}


async def test_a_tree_gets_more_accepted_than_a_chain(target, draft):
    async with local_engine(target, draft) as local:
        chain, tree, again = [
            await local.complete(random_tokens(9), speculation={"draft_len": 4, "draft_width": width}, **FIELDS)
            for width in (1, 3, 3)
        ]
    assert chain.token_ids == tree.token_ids
    assert tree.speculation == again.speculation
    assert tree.speculation.mean_accepted_length > 1.15 * chain.speculation.mean_accepted_length


@pytest.mark.parametrize("ngram", [False, True])
async def test_children_are_the_models_best_tokens_after_their_own_path(target, draft, ngram):
    """Which needs the right masks between steps, and the right KV kept from each round's tree."""
    model = load(draft)
    async with local_engine(target, draft, draft_width=3, max_draft_nodes=12, draft_ngram=ngram) as local:
        seen = spy_on_drafter(local)
        await local.complete(random_tokens(5) * 3, speculation={"draft_len": 5}, max_tokens=60, ignore_eos=True)
    branched = 0
    for tokens, _, proposal in seen:
        tree = DraftTree(tuple(proposal.tree.tokens), tuple(proposal.tree.parents))
        assert len(tree.tokens) <= 12
        assert max(depths(proposal.tree)) <= 5
        branched += len(set(tree.parents)) < len(tree.parents)
        for token, parent, band in zip(tree.tokens, tree.parents, proposal.bands, strict=True):
            assert tree.parents.count(parent) <= 3
            if band < 15:  # the model's own
                ranked = torch.argsort(logits_of(model, [*tokens, *tree.paths[parent]])[-1], descending=True)
                assert token in (ranked[:1] if band < 10 else ranked[1:3])
    assert branched > len(seen) / 2
