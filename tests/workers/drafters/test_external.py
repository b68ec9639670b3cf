"""The caller's own drafts."""

import asyncio
import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from outrider.errors import InvalidRequestError
from outrider.text.alignment import Alignment
from tests.support.local import load, local_engine, logits_of, random_tokens
from tests.support.tiny import VOCAB

GUESS = list(range(100, 160))


@pytest.mark.parametrize(
    ("output", "misses", "matched"),
    [
        (GUESS, 0, 60),
        ([1, 2, 3, *GUESS], 3, 60),
        ([*GUESS[:20], 1, *GUESS[21:]], 1, 59),
        ([*GUESS[:20], 1, 2, 3, *GUESS[20:]], 4, 60),
        ([*GUESS[:20], *GUESS[35:]], 1, 45),
        ([*GUESS[30:], *GUESS[:30]], 2, 60),
        ([1, 130, 2], 3, 0),
    ],
    ids=["same", "preamble", "changed", "inserted", "deleted", "moved", "chance"],
)
def test_alignment_recovers_from_an_edit(output, misses, matched):
    alignment, missed = Alignment(GUESS), 0
    for token in output:
        missed += alignment.following(1) != [token]
        alignment.add(token)
    assert (missed, alignment.matched) == (misses, matched)


def test_alignment_resumes_where_it_left_a_text_that_repeats():
    guess = [token for line in range(20) for token in (1, 2, 3, 4, 5, 6, 7, 8, 100 + line)]
    output = [*guess[:90], 50, *guess[91:]]
    alignment, missed = Alignment(guess), 0
    for token in output:
        missed += alignment.following(1) != [token]
        alignment.add(token)
    assert missed == 1


@pytest.mark.parametrize("seed", range(20))
def test_alignment_never_claims_more_than_there_is(seed):
    rng = random.Random(seed)
    guess, output = (rng.choices(range(3), k=rng.randint(1, 40)) for _ in range(2))
    alignment = Alignment(guess)
    for token in output:
        alignment.add(token)
        assert alignment.matched <= min(len(guess), len(alignment.output))
        if alignment.run:
            assert guess[: alignment._cursor][-alignment.run :] == alignment.output[-alignment.run :]


async def test_a_right_draft_is_all_accepted_with_no_drafter(target):
    prompt, fields = random_tokens(9), {"max_tokens": 41, "ignore_eos": True, "temperature": 0.8, "seed": 3}
    async with local_engine(target) as local:
        plain = await local.complete(prompt, **fields)
        guess = {"token_ids": [*plain.token_ids, 5, 6]}
        guessed = await local.complete(prompt, external_draft=guess, speculation={"draft_len": 4}, **fields)
        assert [worker.role for worker in local.engine.status().workers] == ["target"]
    assert guessed.token_ids == plain.token_ids
    assert (plain.speculation.drafted, guessed.speculation.drafted, guessed.speculation.accepted) == (0, 32, 32)
    assert (guessed.usage.accepted_prediction_tokens, guessed.usage.rejected_prediction_tokens) == (41, 2)


async def test_a_small_lookahead_does_not_shorten_a_prediction(target):
    prompt, fields = random_tokens(9), {"max_tokens": 19, "ignore_eos": True, "speculation": {"draft_len": 8}}
    async with local_engine(target, "lookahead", lookahead="4,3,1") as local:
        guess = {"token_ids": (await local.plain(prompt, **fields)).token_ids}
        stats = (await local.complete(prompt, external_draft=guess, **fields)).speculation
    assert (stats.rounds, stats.accepted) == (2, 16)


def test_any_token_id_can_be_aligned():
    alignment = Alignment(guess := [0, 0xD800, 0xDC00, 0x10000, 262143, 7])  # as text, some are surrogates
    for token in guess[1:4]:
        alignment.add(token)
    assert (alignment.matched, alignment.following(9)) == (3, guess[4:])


async def test_classic_acceptance_keeps_the_targets_distribution(target, draft):
    """The caller samples with the very seed that it sends, from a sparse q that lacks some of p's tokens."""
    prompt, trials, models = random_tokens(9), 2400, {"p": load(target), "q": load(draft)}
    known = {}

    def top(name, path):
        if (name, path) not in known:
            best = logits_of(models[name], [*prompt, *path])[-1].topk(3 if name == "p" else 2)
            weights = (best.values * (1 if name == "p" else 3)).double().softmax(0)
            known[name, path] = dict(zip(best.indices.tolist(), weights.tolist(), strict=True))
        return known[name, path]

    def external(seed):
        rng, path, distributions = random.Random(seed), (), []
        for _ in range(3):
            q = top("q", path)
            distributions.append({"token_ids": list(q), "probabilities": [p / 2 for p in q.values()]})
            path += tuple(rng.choices(list(q), list(q.values())))
        return {"token_ids": list(path), "distributions": distributions, "acceptance": "classic"}

    fields = {"temperature": 1, "top_k": 3, "max_tokens": 3, "ignore_eos": True, "speculation": {"draft_len": 2}}
    async with local_engine(target, max_waiting=trials, prefill_chunk=512) as local:
        drafts = [external(seed) for seed in range(trials)]
        results = await asyncio.gather(
            *(local.complete(prompt, seed=i, external_draft=d, **fields) for i, d in enumerate(drafts))
        )
        unspeculated = [await local.plain(prompt, seed=i, external_draft=drafts[i], **fields) for i in range(20)]
    assert [r.token_ids for r in unspeculated] == [r.token_ids for r in results[:20]]
    assert sum(r.speculation.accepted for r in results) > trials / 10

    joint = {(): 1.0}
    for _ in range(3):
        joint = {(*path, token): mass * p for path, mass in joint.items() for token, p in top("p", path).items()}
    counts = Counter(tuple(r.token_ids) for r in results)
    assert counts.keys() <= joint.keys()
    assert chisquare([counts[path] for path in joint], [trials * mass for mass in joint.values()]).pvalue > 0.001

    # Exact acceptance would keep the draft's first token only with probability sum(p * q).
    p, q = top("p", ()), top("q", ())
    overlap = sum(min(p.get(token, 0), q[token]) for token in q)
    kept = sum(r.token_ids[0] == d["token_ids"][0] for r, d in zip(results, drafts, strict=True)) / trials
    assert kept == pytest.approx(overlap, abs=0.04)
    assert overlap > sum(p.get(token, 0) * q[token] for token in q) + 0.1


def sparse(token_ids, probabilities):
    return {"token_ids": [5], "distributions": [{"token_ids": token_ids, "probabilities": probabilities}]}


async def test_a_bad_draft_is_named(target):
    classic = sparse([5], [1]) | {"acceptance": "classic"}
    cases = [
        ({"external_draft": {"token_ids": [VOCAB]}}, "token_ids: 320 is outside"),
        ({"external_draft": {"token_ids": [-1]}}, "token_ids: -1 is outside"),
        ({"external_draft": {"token_ids": [5] * 513}}, "external_draft: the maximum context"),
        ({"external_draft": {"token_ids": [5], "acceptance": "classic"}}, "distributions: needs one for each"),
        ({"external_draft": sparse([5, VOCAB], [0.5, 0.5])}, "distributions.0.token_ids: 320 is outside"),
        ({"external_draft": sparse([5, 6], [0.5])}, "probabilities: needs one for each"),
        ({"external_draft": sparse([5, 5], [0.5, 0.5])}, "has a token twice"),
        ({"external_draft": sparse([5, 6], [0.9, 0.9])}, "sum to 1.8"),
        ({"external_draft": sparse([5, 6], [0.5, -0.1])}, "probabilities.1"),
        ({"external_draft": sparse([5], [torch.nan])}, "probabilities.0"),
        ({"external_draft": sparse([5, 6], [0, 1])}, "no probability to its own token"),
        ({"external_draft": sparse([6], [1])}, "no probability to its own token"),
        ({"external_draft": classic, "n": 2}, "one sample only"),
        ({"external_draft": classic, "prediction": {"content": "a"}}, "cannot be combined"),
        ({"prediction": {"type": "static", "content": "a"}}, "prediction.type"),
        ({"prediction": {"type": "content", "content": [{"type": "image_url"}]}}, "only text"),
    ]
    async with local_engine(target) as local:
        for fields, named in cases:
            with pytest.raises(InvalidRequestError, match=named):
                await local.complete("the herd", **fields)
