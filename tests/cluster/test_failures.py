import asyncio
import contextlib
import threading

import pytest
import torch

from outrider.cluster.speculation import proposal_checks
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.draft_tasks import DraftTask
from outrider.cluster.worker_client import Deadlines
from outrider.errors import OutriderError, OverloadedError, RequestError, UnavailableError
from outrider.wire import worker_pb2
from outrider.wire.worker_pb2 import Ahead, Branch, Proposal, ProposeReply, Tree
from tests.support.local import crash, finish, intercept, local_engine, random_tokens, until

PROMPT = random_tokens(30)
FIELDS = {"max_tokens": 60, "ignore_eos": True, "temperature": 0.8, "seed": 1}
PINNED = FIELDS | {"speculation": {"draft_len": 3}}


async def test_no_round_waits_for_a_drafter_that_hangs(target):
    thaw = threading.Event()
    async with local_engine(target, target, draft_len_schedule="8:3") as local:
        calls = intercept(local.hosts["draft"], "propose", lambda *_: thaw.wait() and None)
        try:
            completion = await local.complete(PROMPT, **FIELDS)
            pinned = await local.start(PROMPT, **PINNED)
            first_token = await anext(aiter(pinned))
            assert (await local.plain(PROMPT, **FIELDS)).token_ids == completion.token_ids  # it alone waits
            pinned.cancel()
        finally:
            thaw.set()
        assert (len(calls), completion.speculation.drafted) == (1, 0)
        assert first_token.token_ids == completion.token_ids[:1]
        later = await local.complete(PROMPT, **PINNED)
        assert (later.token_ids, later.speculation.acceptance_rate) == (completion.token_ids, 1)


def proposing(tokens, parents, scratch=0, **fields):
    tree = Tree(tokens=tokens, parents=parents, scratch=scratch)
    return lambda: ProposeReply(proposals=[Proposal(tree=tree, bands=[0] * (len(tokens) - scratch), **fields)])


BAD_REPLIES = {
    "raises": crash,
    "too few proposals": lambda: ProposeReply(),
    "token out of range": proposing([9999], [0]),
    "not a tree": proposing([1], [5]),
    "too deep": proposing([1] * 9, range(9)),
    "equal siblings": proposing([1, 1], [0, 0]),
    "too many nodes": proposing([*range(200), *range(200)], [0] * 200 + [1] * 200),
    "scratch nodes unasked": proposing([1, 2], [0, 0], scratch=2),
    "branches unasked": proposing([], [], branches=[Branch(tokens=[1])]),
    "too many bytes": lambda: ProposeReply(proposals=[Proposal(bands=[0] * 2**20)]),
}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("not a tree", "malformed proposal"), ("too many bytes", "too large"), ("raises", "a call failed")],
)
async def test_a_drafter_that_keeps_answering_badly_is_replaced_ever_more_slowly(target, fault, cause):
    """Its answers to calls that only catch up are good, and must not clear its record."""
    async with local_engine(target, target, deadlines=Deadlines(retry=0.001)) as local:
        host, client, pauses = local.hosts["draft"], local.engine.coordinator.drafters.members[0].client, []
        client.listeners.append(lambda: client.ready or pauses.append((client._back_off, client.failure)))
        intercept(host, "propose", lambda request, _: request.tasks[0].max_len and BAD_REPLIES[fault]())
        expected = await local.plain(PROMPT, **FIELDS)
        for _ in range(4):
            if not host.replacements:
                assert (await local.complete(PROMPT, **PINNED)).token_ids == expected.token_ids
                await until(lambda: client.ready)
        assert host.replacements == 1
        assert [pause for pause, _ in pauses] == [0.001, 0.002, 0.004, 0.008]
        assert all(cause in failure for _, failure in pauses)
        assert (await local.complete(PROMPT, **PINNED)).speculation.acceptance_rate == 1
        assert local.hosts["target"].worker.sequences._epoch == 1


async def test_a_reply_that_cannot_be_parsed_fails_the_drafter_alone(target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker_pb2, "ProposeReply", Garbled)
        async with local_engine(target, target, deadlines=Deadlines(retry=30)) as local:
            assert len((await local.complete(PROMPT, **PINNED)).token_ids) == 60
            assert local.engine.status().problems == ["draft worker 0 is down: its reply could not be parsed"]


class Garbled:
    FromString = ProposeReply.FromString
    SerializeToString = staticmethod(lambda _: b"\xff")


async def test_the_target_gets_no_larger_tree_than_it_is_sized_for(target):
    async with local_engine(target, target, max_draft_nodes=5) as local:
        wide = proposing(range(200), [0] * 200)
        intercept(local.hosts["draft"], "propose", lambda request, _: request.tasks[0].max_len and wide())
        calls = intercept(local.hosts["target"], "verify", lambda *_: None)
        await local.complete(PROMPT, **PINNED)
    assert max(len(task.tree.tokens) for call in calls for task in call.tasks) == 5


@pytest.mark.parametrize(
    ("branches", "sound"),
    [
        ([Branch(tokens=[1, 2], proposal=Proposal(tree=Tree(tokens=[1], parents=[0]), bands=[0]))] * 2, True),
        ([Branch(tokens=[1])] * 3, False),
        ([Branch(tokens=[1, 2, 3])], False),
        ([Branch(proposal=Proposal(branches=[Branch()]))], False),
        ([Branch(proposal=Proposal(tree=Tree(tokens=range(3), parents=[0] * 3), bands=[0] * 3))], False),
    ],
    ids=["as asked", "too many", "too long a verdict", "nested", "too many nodes"],
)
def test_sizes_are_checked_before_any_node(monkeypatch, branches, sound):
    if not sound:
        monkeypatch.setattr(proposal_checks.FlatTree, "proposed", lambda *_: crash())
    ahead = Ahead(tree=Tree(tokens=[1], parents=[0]), verdicts=2)
    reply, task = ProposeReply(proposals=[Proposal(branches=branches)]), DraftTask(max_len=2, max_nodes=2)
    with contextlib.nullcontext() if sound else pytest.raises(ValueError, match="malformed"):
        read = proposal_checks.read_proposals(reply, [task], [ahead], DraftSettings(), 10)
        assert read.branches[0][1, 2].paths() == [(), (1,)]


@pytest.mark.parametrize("fault", BAD_REPLIES)
async def test_a_faulty_drafter_costs_speed_only_and_rejoins(target, fault):
    async with local_engine(target, target) as local:
        intercept(local.hosts["draft"], "propose", lambda _, count: BAD_REPLIES[fault]() if count == 4 else None)
        completion = await local.complete(PROMPT, **PINNED)
        assert completion.token_ids == (await local.plain(PROMPT, **FIELDS)).token_ids
        await until(lambda: local.engine.status().workers[1].state == "ready")
        assert (await local.complete(PROMPT, **PINNED)).speculation.accepted == 44
        assert [host.worker.sequences._epoch for host in local.hosts.values()] == [1, 2]
        await local.assert_idle()


async def test_status_says_why_a_worker_is_down_and_quotes_no_error(target):
    async with local_engine(target, target, deadlines=Deadlines(retry=30)) as local:
        assert local.engine.status().problems == []
        intercept(local.hosts["draft"], "propose", lambda *_: crash())
        await local.complete(PROMPT, **PINNED)
        assert local.engine.status().problems == ["draft worker 0 is down: a call failed"]
        local.hosts["target"].server.stop()
        coordinator = local.engine.coordinator
        await until(lambda: coordinator.trouble)
        assert "target worker 0 is down: it has died or cannot be reached" in coordinator.trouble


async def test_streams_outlive_a_failed_target_call(target):
    async with local_engine(target, target) as local:
        expected = await local.complete(PROMPT, **PINNED)
        intercept(local.hosts["target"], "verify", lambda _, count: crash() if count in (3, 9) else None)
        for completion in await asyncio.gather(*(local.complete(PROMPT, **PINNED) for _ in range(3))):
            assert (completion.text, completion.speculation) == (expected.text, expected.speculation)
        await local.assert_idle()


@pytest.mark.parametrize("limit", ["call", "stall"])
async def test_a_target_that_hangs_in_a_call_is_replaced(target, limit):
    thaw = threading.Event()
    async with local_engine(target, deadlines=Deadlines(**{limit: 1}, ping=1, ping_interval=0.1, retry=0.01)) as local:
        expected = await local.complete(PROMPT, **FIELDS)
        intercept(local.hosts["target"], "verify", lambda _, count: count == 5 and thaw.wait() and None)
        try:
            generation = await local.start(PROMPT, **FIELDS)
            await until(lambda: local.engine.coordinator.trouble)
            assert (await finish(generation)).token_ids == expected.token_ids
        finally:
            thaw.set()
        assert local.hosts["target"].replacements >= 1


async def test_a_request_that_crashes_the_target_fails_alone(target):
    def on_poison(request, _):
        if any(task.sequence.append == [7, 7, 7] for task in request.tasks):
            crash()

    async with local_engine(target) as local:
        expected = await local.complete(PROMPT, **FIELDS)
        intercept(local.hosts["target"], "verify", on_poison)
        prompts = [PROMPT, [7, 7, 7], PROMPT]
        before, poison, after = await asyncio.gather(
            *(local.complete(prompt, **FIELDS) for prompt in prompts), return_exceptions=True
        )
        assert before.token_ids == after.token_ids == expected.token_ids
        assert type(poison) is RequestError
        assert "injected" in str(poison)
        await local.assert_idle()


async def test_logits_that_are_not_finite_fail_one_request(target):
    async with local_engine(target) as local:
        local.hosts["target"].worker.model._embeddings[0][1] = torch.nan
        bad, good = await asyncio.gather(
            local.complete([5, 1]), local.complete([5], max_tokens=3), return_exceptions=True
        )
        assert "not finite" in str(bad)
        assert len(good.token_ids) == 3


async def test_a_target_that_cannot_come_back_fails_requests_retryably_and_ends_the_server(target):
    async def serve():
        async with local_engine(target, deadlines=Deadlines(retry=0.2)) as local:
            local.hosts["target"].make_worker = crash
            local.hosts["target"].server.stop()
            with pytest.raises(UnavailableError, match="target worker is down"):
                await local.complete(PROMPT)
            await asyncio.Event().wait()

    with pytest.raises(OutriderError, match="giving up"):
        await asyncio.create_task(serve())


async def test_unrelated_failures_do_not_add_up_against_a_long_prompt(target):
    async with local_engine(target, prefill_chunk=8) as local:
        intercept(local.hosts["target"], "verify", lambda _, count: crash() if count in (2, 6, 14, 30) else None)
        assert len((await local.complete(random_tokens(200), **FIELDS)).token_ids) == 60


async def test_the_queue_is_bounded_and_a_cancelled_request_leaves_it(target):
    thaw = threading.Event()
    async with local_engine(target, max_num_seqs=1, max_waiting=1) as local:
        intercept(local.hosts["target"], "verify", lambda *_: thaw.wait() and None)
        try:
            running, waiting = [await local.start(PROMPT, **FIELDS) for _ in range(2)]
            with pytest.raises(OverloadedError):
                await local.start(PROMPT)
            waiting.cancel()
            late = await local.start(PROMPT, **FIELDS)
        finally:
            thaw.set()
        assert (await finish(running)).token_ids == (await finish(late)).token_ids


@pytest.mark.parametrize("round_number", [2, 12], ids=["in prefill", "in decode"])
async def test_a_request_cancelled_during_a_call_frees_both_workers(target, round_number):
    thaw = threading.Event()
    async with local_engine(target, target, prefill_chunk=8) as local:
        calls = intercept(local.hosts["target"], "verify", lambda _, n: n == round_number and thaw.wait() and None)
        try:
            generation = await local.start(PROMPT, **PINNED)
            await until(lambda: len(calls) == round_number)
            assert all(worker.kv_tokens_in_use for worker in local.engine.status().workers)
            generation.cancel()
        finally:
            thaw.set()
        await local.assert_idle()
        assert len(calls) <= round_number + 1  # the next may have been sent already
        assert (await local.complete(PROMPT, **PINNED)).speculation.acceptance_rate == 1
        assert [len(host.worker.sequences._sequences) for host in local.hosts.values()] == [1, 1]


async def test_the_prompt_crosses_the_wire_once_and_rewinds_ride_along(target, draft):
    async with local_engine(target, draft, prefill_chunk=8) as local:
        methods = {"target": "verify", "draft": "propose"}
        logs = [intercept(local.hosts[role], method, lambda *_: None) for role, method in methods.items()]
        completion = await local.complete(PROMPT, **PINNED)
    for calls in logs:
        updates = [task.sequence for call in calls for task in call.tasks]
        sent = [token for update in updates for token in update.append]
        assert sent == (PROMPT + completion.token_ids)[: len(sent)]
        assert [update.HasField("settings") for update in updates] == [True] + [False] * (len(calls) - 1)
        assert len(calls) <= 4 + completion.speculation.rounds + 1


async def test_a_restarted_drafter_catches_up_in_chunks(target):
    async with local_engine(target, target, prefill_chunk=8) as local:
        calls = intercept(local.hosts["draft"], "propose", lambda _, count: crash() if count == 20 else None)
        await local.complete(random_tokens(100), **PINNED | {"max_tokens": 400})
    rows = [task.sequence.end - task.sequence.rewind.keep for call in calls[20:] for task in call.tasks]
    assert sum(rows) > 100
    assert max(rows) <= 16
