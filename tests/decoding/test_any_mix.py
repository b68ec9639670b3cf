"""Every feature at once: speculation never changes a result."""

import asyncio
import itertools
import random

import pytest

from outrider.errors import InvalidRequestError
from tests.support.local import Branching, local_engine
from tests.support.requests import random_request, result


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 8))])
async def test_random_features_give_plain_results(roomy, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(30)]
    window = {"attention_window": 40, "attention_sinks": rng.choice([0, 4, 17])} if seed % 4 == 3 else {}
    async with local_engine(roomy[0], **window) as local:
        expected = [(await result(local, *request))[0] for request in requests]

    schedule = ",".join(f"{size}:{rng.randint(0, 8)}" for size in range(1, 30)) if seed % 3 else None
    flags = {"prefill_chunk": rng.choice([7, 24]), "draft_len_schedule": schedule, "max_num_seqs": rng.choice([3, 64])}
    disguise, pages = [None, Branching][seed % 2], 12 if window else 50
    async with local_engine(*roomy, disguise=disguise, pages=pages, **window, **flags) as local:
        speculations = ({"speculation": rng.choice([{}, {"draft_len": rng.randint(0, 8)}])} for _ in itertools.count())
        results = await asyncio.gather(*(result(local, p, f | next(speculations)) for p, f in requests))
        await local.assert_idle(epoch=1)
    for request, (actual, _), wanted in zip(requests, results, expected, strict=True):
        assert actual == wanted, request
    assert sum(accepted for _, accepted in results) > 20


@pytest.mark.parametrize("seed", range(2))
async def test_the_drafter_applies_every_feature_as_the_target_does(target, seed):
    rng, drafted = random.Random(100 + seed), 0
    async with local_engine(target, target, attention_window=100) as local:
        for prompt, fields in (random_request(rng) for _ in range(40)):
            try:
                stats = (
                    await local.complete(prompt, speculation={"draft_len": rng.randint(1, 8)}, **fields)
                ).speculation
            except InvalidRequestError as error:
                assert error.code == "no_token_allowed"
            else:
                assert stats.accepted == stats.drafted, fields
                drafted += stats.drafted
        await local.assert_idle(epoch=1)
    assert drafted > 200
