"""Every draft method, with every feature: it drafts, and never changes a result."""

import asyncio
import random

import pytest

from tests.support.credit import count_accepted
from tests.support.device import QueuingKernels
from tests.support.local import local_engine, outcome, random_tokens
from tests.support.requests import SCHEMA, random_request, result
from tests.support.tiny import save_model

RESIDENT_ON_DEVICE = {"draft_device": "shared", "kernels": QueuingKernels}
METHODS = {
    "tree": {"draft": "model", "draft_width": 3, "max_draft_nodes": 40},
    "ngram": {"draft": "ngram"},
    "tree and ngram": {"draft": "model", "draft_ngram": True},
    "lookahead": {"draft": "lookahead"},
    "eagle3 chain": {"draft": "eagle3", "draft_width": 1},
    "eagle3 tree and ngram": {"draft": "eagle3", "draft_width": 4, "draft_ngram": True},
    "medusa": {"draft": "medusa", "draft_width": 3},
    "medusa choices": {"draft": "medusa", "medusa_choices": [[0, 0, 0], [0, 1], [1, 0], [3]]},
    "redrafter": {"draft": "redrafter", "draft_width": 3},
    "prediction": {"draft": None},
    "tree and ngram on the device": {"draft": "model", "draft_ngram": True, "kernels": QueuingKernels},
    "resident eagle3": {"draft": "eagle3", "draft_device": "shared"},
    "resident eagle3 on the device": {"draft": "eagle3", "draft_ngram": True, **RESIDENT_ON_DEVICE},
    "resident medusa on the device": {"draft": "medusa", "draft_width": 3, **RESIDENT_ON_DEVICE},
}
DRAFTERS = {
    "model": "ModelDrafter",
    "ngram": "NgramDrafter",
    "lookahead": "LookaheadDrafter",
    "eagle3": "EagleDrafter",
    "medusa": "MedusaDrafter",
    "redrafter": "RedrafterDrafter",
    None: "ExternalDrafter",
}


@pytest.fixture(scope="module")
def drafters(trained, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("m"), noise=0.01, max_position_embeddings=1024, branch_scale=0.05)
    return {"model": model} | {method: folder for method, (folder, _) in trained.items()}


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture
def flags(method, drafters):
    return method | {"draft": drafters.get(method["draft"], method["draft"])}


def fewest(accepted, method):
    """The accepted tokens of whichever of the method's drafters has fewest: neither may hide behind the other."""
    kinds = [method["draft"], "ngram"] if method.get("draft_ngram") else [method["draft"]]
    return min(accepted[DRAFTERS[kind]] for kind in kinds)


def nearly(tokens, rng):
    return {"token_ids": [t for token in tokens for t in rng.choices([[token], [], [5, token]], [18, 1, 1])[0]]}


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2))])
async def test_random_features_give_plain_results(pupil, method, flags, seed, monkeypatch):
    rng = random.Random(f"{seed} {sorted(flags)}")
    requests = [random_request(rng) for _ in range(11)]
    # Every method can guess this one, and its place gives it a fixed draft length, so the machine's load cannot matter.
    requests.append((random_tokens(20), {"max_tokens": 90, "ignore_eos": True}))
    window = {"attention_window": 40} if seed == 2 else {}
    async with local_engine(pupil, **window) as local:
        for prompt, fields in requests:
            if rng.random() < (0.2 if flags["draft"] else 1) and isinstance(
                plain := (await result(local, prompt, fields))[0], list
            ):
                fields["external_draft"] = nearly(plain[0]["token_ids"], rng)
        expected = [(await result(local, p, f | {"speculation": {"max_draft_len": 0}}))[0] for p, f in requests]

    schedule = ",".join(f"{size}:{rng.choice([0, 2, 8])}" for size in range(1, 13)) if seed == 1 else None
    flags |= {"prefill_chunk": rng.choice([9, 30]), "draft_len_schedule": schedule, "pages": 50}
    async with local_engine(pupil, **window, **flags) as local:
        accepted = count_accepted(local, monkeypatch)
        lengths = [{"speculation": {"draft_len": rng.randint(1, 8)} if i % 2 else {}} for i in range(len(requests))]
        results = await asyncio.gather(*(result(local, p, f | n) for (p, f), n in zip(requests, lengths, strict=True)))
        await local.assert_idle(epoch=1)
    for request, (actual, _), wanted in zip(requests, results, expected, strict=True):
        assert actual == wanted, request
    assert fewest(accepted, method) >= 5


@pytest.mark.parametrize("guided", [False, True])
async def test_it_gets_tokens_accepted(pupil, method, flags, guided, monkeypatch):
    """Exact acceptance would hide a drafter that is wired wrongly behind the right text."""
    shared = {"max_tokens": 90, "ignore_eos": True, "seed": 1} | (
        {"structured_outputs": {"regex": "[a-m ]{200}"}} if guided else {}
    )
    async with local_engine(pupil, **flags) as local:
        accepted = count_accepted(local, monkeypatch)
        for temperature in (0, 0.1):
            prompt, fields = random_tokens(20), shared | {"temperature": temperature}
            if not flags["draft"]:
                fields["external_draft"] = nearly((await local.plain(prompt, **fields)).token_ids, random.Random(0))
            drafted = await local.complete(prompt, speculation={"draft_len": 3}, **fields)
            assert outcome(drafted) == outcome(await local.plain(prompt, **fields))
            assert drafted.speculation.accepted >= 4
        assert fewest(accepted, method) >= 5
        await local.assert_idle(epoch=1)


async def test_it_comes_back_from_length_zero_and_after_a_prefix_hit(pupil, method, flags, monkeypatch):
    prompt, fields = random_tokens(70), {"max_tokens": 400, "ignore_eos": True}
    async with local_engine(pupil, draft_len_schedule="1:3", **flags) as local:
        plain = await local.plain(prompt, **fields)
        guess = {} if flags["draft"] else {"external_draft": {"token_ids": plain.token_ids}}
        generation = await local.start(prompt, **fields, **guess)
        [state] = generation._group.members
        await anext(aiter(generation))
        await local.complete("the herd", max_tokens=60, structured_outputs={"json": SCHEMA}, min_tokens=20)
        before, accepted = state.stats.accepted, count_accepted(local, monkeypatch)
        async for _ in generation:
            pass
        assert state.tokens[len(prompt) :] == plain.token_ids
        assert generation._group.cached_tokens == 64
        assert state.stats.accepted > before + 20
        assert fewest(accepted, method) >= 10
        await local.assert_idle(epoch=1)
