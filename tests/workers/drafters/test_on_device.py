"""Drafts that are grown on the device, and heads in both of their homes."""

import asyncio
import itertools

import pytest

from outrider.wire.trees import Trees
from tests.support.device import QueuingKernels, count_traffic
from tests.support.local import crash, intercept, local_engine, outcome, random_tokens, spy_on_drafter
from tests.support.tiny import save_model

HEADS = ["eagle3", "medusa", "redrafter"]
RESIDENT = {"draft_device": "shared"}
FIELDS = {"max_tokens": 50, "ignore_eos": True}
SAMPLINGS = [
    {},
    {"temperature": 0.2, "seed": 4, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.1, "seed": 5, "repetition_penalty": 1.02, "frequency_penalty": 0.01, "logit_bias": {7: 0.1}},
]


def batch(local, speculations, **fields):
    requests = zip(speculations, itertools.cycle(SAMPLINGS), strict=False)
    return asyncio.gather(
        *(
            local.complete(random_tokens(5 + 9 * index % 40, index), speculation=each, **FIELDS | sampling | fields)
            for index, (each, sampling) in enumerate(requests)
        )
    )


@pytest.mark.parametrize("method", HEADS)
async def test_a_heads_chains_are_the_same_on_host_and_device_and_in_both_homes(pupil, trained, method):
    """Equal statistics mean equal guesses, which the right text alone would not show."""
    lengths, found = [{"draft_len": length} for length in (1, 3, 2, 5, 8, 3)], []
    for kernels, home in itertools.product([None, QueuingKernels], [{}, RESIDENT]):
        async with local_engine(pupil, trained[method][0], kernels=kernels, prefill_chunk=16, **home) as local:
            assert local.engine.coordinator.drafters.info.drafts_on_device == bool(kernels)
            found.append([(outcome(each), each.speculation) for each in await batch(local, lengths)])
            await local.assert_idle(epoch=1)
    assert found[1:] == found[:1] * 3
    assert sum(speculation.accepted for _, speculation in found[0]) > 30


@pytest.mark.parametrize("window", [None, 200])
async def test_a_self_draft_is_always_accepted(target, window):
    """The deepest needs masks of two words. Strong penalties show whether a node's own path is counted."""
    lengths = [{"draft_len": length} for length in (1, 8, 36, 4, 2, 12)]
    flags = {"max_draft_len": 36, "attention_window": window and 2 * window, "draft_ahead": False}
    async with local_engine(target, target, kernels=QueuingKernels, **flags) as local:
        seen = spy_on_drafter(local)
        completions = await batch(local, lengths, presence_penalty=1.5, max_tokens=120)
        await local.assert_idle(epoch=1)
    assert [completion.speculation.acceptance_rate for completion in completions] == [1] * 6
    assert {proposal.stored for _, _, proposal in seen} == {0}  # the host's search would have kept its nodes


async def test_a_draft_model_with_two_cache_groups_and_the_end_of_its_context(tmp_path):
    model = save_model(tmp_path, "gemma3_text", sliding_window=24, layer_types=["sliding_attention", "full_attention"])
    async with local_engine(model, model, kernels=QueuingKernels, max_model_len=160, draft_ahead=False) as local:
        seen = spy_on_drafter(local)
        completion = await local.complete(random_tokens(30), ignore_eos=True, speculation={"draft_len": 4})
        await local.assert_idle(epoch=1)
    assert (len(completion.token_ids), completion.speculation.acceptance_rate) == (130, 1)
    assert (seen[0][2].stored, seen[-2][2].stored) == (0, 3)


@pytest.mark.parametrize("method", ["model", *HEADS])
async def test_a_tree_holds_the_chain_and_gets_more_accepted(pupil, trained, method, tmp_path):
    model = save_model(tmp_path, noise=0.03, max_position_embeddings=1024, branch_scale=0.05)
    drafter, lengths = model if method == "model" else trained[method][0], {}
    async with local_engine(pupil, drafter, kernels=QueuingKernels, max_draft_nodes=24, draft_ahead=False) as local:
        for width in (1, 4):
            seen = spy_on_drafter(local)
            completions = await batch(local, [{"draft_len": 3, "draft_width": width}] * 6, cache_salt=str(width))
            lengths[width] = sum(completion.speculation.rounds for completion in completions)
        await local.assert_idle(epoch=1)  # so every tree passed the coordinator's checks
    assert lengths[4] < lengths[1]
    assert 8 < max(len(proposal.tree.tokens) for _, _, proposal in seen) <= 24


def steady(calls, size):
    """The calls in which the whole batch decodes."""
    return [call for call in calls if call["steps"] == size and not call["tasks"]]


@pytest.mark.parametrize(
    ("size", "speculation"), [(1, {"draft_len": 1}), (3, {"draft_len": 8, "draft_width": 4}), (33, {"draft_len": 4})]
)
@pytest.mark.parametrize("method", HEADS)
async def test_a_round_with_a_resident_head_has_one_wait_and_three_transfers(
    pupil, trained, method, size, speculation, monkeypatch
):
    async with local_engine(pupil, trained[method][0], kernels=QueuingKernels, prefill_chunk=999, **RESIDENT) as local:
        calls = count_traffic(local, monkeypatch)
        completions = await batch(local, [speculation] * size, logprobs=2)
    rounds = [call for call in steady(calls, size) if call["waits"]]  # or else each of its sequences had ended
    assert len(rounds) > 3
    assert {(call["waits"], call["uploads"], call["downloads"]) for call in rounds[:3]} == {(1, 2, 1)}
    assert max(call["waits"] for call in calls) == 1  # with prefill too
    assert sum(completion.speculation.accepted for completion in completions) > size


@pytest.mark.parametrize(
    ("size", "speculation"), [(1, {"draft_len": 1}), (3, {"draft_len": 8, "draft_width": 4}), (33, {"draft_len": 4})]
)
@pytest.mark.parametrize("method", ["model", "eagle3"])
async def test_a_round_with_a_separate_drafter_has_two_waits(pupil, trained, method, size, speculation, monkeypatch):
    drafter = pupil if method == "model" else trained[method][0]
    async with local_engine(
        pupil, drafter, kernels=QueuingKernels, prefill_chunk=999, pages=512, draft_ahead=False
    ) as local:
        calls = count_traffic(local, monkeypatch)
        await batch(local, [speculation] * size, max_tokens=80)
        assert local.engine.coordinator.replicas[0]._drafting._controller.call_cost(size) > 0
    for role in ("target", "draft"):
        assert {(call["waits"], call["downloads"]) for call in calls if call[role] and call["steps"]} == {(1, 1)}
    assert {call["uploads"] for call in steady(calls, size) if call["target"]} == {1}


async def test_a_grammar_costs_waits_only_while_its_request_runs(pupil, trained, monkeypatch):
    async with local_engine(pupil, trained["eagle3"][0], kernels=QueuingKernels, **RESIDENT) as local:
        calls, drafted = count_traffic(local, monkeypatch), {"speculation": {"draft_len": 3}}
        guided = FIELDS | {"structured_outputs": {"regex": "[a-m ]{200}"}, "max_tokens": 20}
        requests = [(random_tokens(20), guided), (random_tokens(9), FIELDS | {"max_tokens": 200})]
        completions = await asyncio.gather(*(local.complete(p, **fields, **drafted) for p, fields in requests))
        waits = [call["waits"] for call in calls if call["waits"]]
        assert [*map(outcome, completions)] == [outcome(await local.plain(p, **fields)) for p, fields in requests]
    assert (max(waits), waits[-10:]) == (4, [1] * 10)
    assert all(completion.speculation.accepted for completion in completions)


@pytest.mark.parametrize("home", [{}, RESIDENT], ids=["separate", "resident"])
async def test_a_head_drafts_on_after_its_target_has_failed_or_preempted(pupil, trained, home):
    flags = {"kernels": QueuingKernels, "pages": 24, "data_parallel_size": 2, **home}
    async with local_engine(pupil, trained["eagle3"][0], **flags) as local:
        expected = await batch(local, [{"max_draft_len": 0}] * 12, max_tokens=90)
        intercept(local.hosts["target"], "verify", lambda _, count: crash() if count in (9, 30) else None)
        completions = await batch(local, [{"draft_len": 3}] * 12, max_tokens=90)
        await local.assert_idle()
        assert local.engine.status().preemptions > 0
    assert [*map(outcome, completions)] == [*map(outcome, expected)]
    # The rounds before the first failure can have drafted at most 3 * 9 tokens for a request.
    assert all(completion.speculation.drafted > 27 and completion.speculation.accepted for completion in completions)


async def test_a_resident_head_leaves_out_nodes_that_do_not_pay_and_reports_them(pupil, trained):
    async with local_engine(pupil, trained["eagle3"][0], kernels=QueuingKernels, **RESIDENT) as local:
        [replica], worker, reports = local.engine.coordinator.replicas, local.hosts["target"].worker, []
        controller, verify = replica._drafting._controller, worker.verify
        controller.verify_cost.observe = controller.step_cost.observe = lambda *_: None
        controller.verify_cost._by_rows = lambda rows: 0.001 + 0.00003 * rows
        worker.verify = lambda request: (reply := verify(request), reports.append(reply.drafts))[0]
        completion = await local.complete(random_tokens(20), **FIELDS)
        assert outcome(completion) == outcome(await local.plain(random_tokens(20), **FIELDS))
    trimmed = [report for report in reports if report.HasField("proposals")]
    assert trimmed
    assert all(report.trees.sizes[0] < report.proposals.sizes[0] for report in trimmed)
    assert any(Trees.read(report.trees).shape.has_branches for report in reports)
    assert completion.speculation.accepted > 3


async def test_only_the_hidden_states_that_a_head_wants_are_downloaded(pupil, trained, monkeypatch):
    async with local_engine(pupil, trained["eagle3"][0], kernels=QueuingKernels, prefill_chunk=999) as local:
        calls, sizes = count_traffic(local, monkeypatch), {}
        for size in (1, 16):
            await batch(local, [{"draft_len": 8}, *[{"draft_len": 0}] * (size - 1)], cache_salt=str(size))
            sizes[size] = max(call["downloaded"] for call in steady(calls, size) if call["target"])
    assert sizes[16] < 1.5 * sizes[1]


async def test_padding_leaves_no_trace_in_a_draft(pupil, trained):
    """Padding sequences write to the same cache entries, and a graph is checked by comparing all its output."""
    outputs = []

    class Recording(QueuingKernels):
        def graph(self, compute, fill):
            fill(0)
            outputs.append(compute())
            return compute

    async with local_engine(pupil, trained["eagle3"][0], kernels=Recording, max_num_seqs=4, **RESIDENT):
        assert max(map(len, outputs)) == 4
    assert all((nodes[0, 0] >= 0).all() and (nodes[1:] == -1).all() for nodes in outputs)
