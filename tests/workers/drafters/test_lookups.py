"""N-gram drafting and Lookahead."""

import random

import pytest

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.shapes import Lookahead
from outrider.workers.drafters.lookahead import _Lanes
from outrider.workers.drafters.ngram import SuffixIndex
from tests.support.local import local_engine, random_tokens, script, spy_on_drafter
from tests.support.trees import DraftTree


@pytest.mark.parametrize("alphabet", [1, 2, 5, 40])
def test_the_index_finds_the_longest_repeated_suffix(alphabet):
    rng, index, text = random.Random(alphabet), SuffixIndex(), ""
    for _ in range(400):
        text += chr(token := 65 + rng.randrange(alphabet))
        index.add(token)
        longest = max(length for length in range(len(text)) if text[len(text) - length :] in text[:-1])
        matches = index.matches()
        assert (matches[0][0] if matches else 0) == longest
        for length, end in matches:
            assert end < len(text)
            assert text[end - length : end] == text[-length:]
    assert len(index._transitions) <= 2 * len(text)


async def test_ngrams_continue_the_longest_match_and_run_on_in_a_loop(target):
    prompt, text = [7, 8, 9, 20, 21, 22, 23, 5, 9, 30, 31, 7], [8, 9, 20, 21, 22, 23, *[40, 41] * 8]
    async with local_engine(target, "ngram") as local:
        script(local, len(prompt), text)
        seen = spy_on_drafter(local)
        await local.complete(prompt, speculation={"draft_len": 5}, max_tokens=len(text))
    proposals = [list(proposal.tree.tokens) for _, _, proposal in seen]
    assert proposals[0] == [9, 20, 21, 22, 23]
    assert [41, 40, 41, 40, 41] in proposals


def test_lanes_leave_their_diagonals_in_the_pool():
    lanes = _Lanes(Lookahead(window=3, ngram=3, guesses=2), [0])
    lanes._levels = [[0, 11, 12], [20, 21, 22]]
    tree = lanes.tree(root=10)
    assert DraftTree(tuple(tree.tokens), tuple(tree.parents)).paths[1:] == [
        (11,),
        (11, 12),
        (20,),
        (11, 21),
        (11, 12, 22),
    ]
    lanes.advance([0, 0, 30, 31, 32])
    assert {first: list(rest) for first, rest in lanes.pool.items()} == {10: [(20, 30)], 11: [(21, 31)], 12: [(22, 32)]}
    for newest in (40, 50):
        lanes.tree(root=10)
        lanes.advance([0, 0, newest, 0, 0])
    assert list(lanes.pool[10]) == [(30, 40), (40, 50)]


@pytest.mark.parametrize("shape", ["4,3,4", "1,3,1", "6,5,2"])
async def test_lanes_are_bounded_and_never_count_as_drafted(pupil, shape):
    window, ngram, guesses = Lookahead.parse(shape)
    async with local_engine(pupil, "lookahead", lookahead=shape) as local:
        seen = spy_on_drafter(local)
        completion = await local.complete(
            random_tokens(9), speculation={"draft_len": 8}, max_tokens=150, ignore_eos=True
        )
    trees = [proposal.tree for _, _, proposal in seen]
    assert max(1 + len(tree.tokens) for tree in trees) <= (window + guesses) * (ngram - 1)
    assert trees[0].scratch == window * (ngram - 1) - 1
    assert completion.speculation.drafted == sum(len(tree.tokens) - tree.scratch for tree in trees)
    assert completion.speculation.accepted > 0


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"lookahead": "4,3"}, "not W,N,G"),
        ({"lookahead": "4,2,4"}, "N of 3 or more"),
        ({"lookahead": "60,8,60"}, "over 256 rows"),
        ({"max_draft_len": 2}, "at least 4"),
        ({"draft": "ngram", "lookahead": "4,3,4"}, "needs --draft lookahead"),
        ({"medusa_choices": "[[0], []]"}, "lists of ranks"),
        ({"medusa_choices": "[0, 1]"}, "lists of ranks"),
        ({"draft_width": 0}, "draft_width"),
    ],
)
def test_a_bad_shape_is_named(flags, named):
    with pytest.raises(StartupError, match=named):
        EngineConfig(**{"model": "any", "draft": "lookahead"} | flags)
