"""The worker protocol, spoken by hand over real gRPC."""

import math

import grpc
import pytest
import torch

from outrider.config import EngineConfig
from outrider.kernels.cpu import CpuKernels
from outrider.kernels.transfer import Downloads
from outrider.startup.model_setup import ModelSetup
from outrider.wire import worker_pb2 as wire
from outrider.wire.bands import PRIORS
from outrider.wire.transport import CHANNEL_OPTIONS, Access, bearer
from outrider.wire.worker_pb2_grpc import DraftWorkerStub, TargetWorkerStub, WorkerStub
from outrider.workers.assembly import build_worker
from outrider.workers.runtime.service import WorkerServer
from outrider.workers.target import TargetWorker
from tests.support.local import load, logits_of, random_tokens, vocabulary_of
from tests.support.tiny import VOCAB

PROMPT = random_tokens(14)


class Peer:
    def __init__(self, worker):
        self.server = WorkerServer(worker, Access("secret"))
        self.channel = grpc.insecure_channel(self.server.endpoint.address, CHANNEL_OPTIONS)
        self.reset(1)

    def reset(self, epoch):
        WorkerStub(self.channel).Reset(wire.ResetRequest(epoch=epoch), metadata=bearer("secret"))
        self.epoch, self.serial = epoch, 0

    def call(self, **fields):
        self.serial += 1
        return wire.Call(**{"epoch": self.epoch, "serial": self.serial} | fields)

    def verify(self, sequence, call=None, **task):
        request = wire.VerifyRequest(call=call or self.call(), tasks=[wire.VerifyTask(sequence=sequence, **task)])
        return TargetWorkerStub(self.channel).Verify(request, metadata=bearer("secret")).verdicts[0]

    def propose(self, sequence, hit_rates=(), **task):
        tasks = [wire.ProposeTask(sequence=sequence, **task)]
        request = wire.ProposeRequest(call=self.call(), tasks=tasks, hit_rates=hit_rates)
        return DraftWorkerStub(self.channel).Propose(request, metadata=bearer("secret")).proposals[0]


@pytest.fixture
def peer(target):
    peer = Peer(TargetWorker(load(target), vocabulary_of(target)))
    yield peer
    peer.server.stop()


@pytest.fixture
def drafter(target):
    peer = Peer(
        build_worker(ModelSetup.open(EngineConfig(model=target, draft=target)).worker("draft"), CpuKernels(2), 64)
    )
    yield peer
    peer.server.stop()


@pytest.fixture(scope="module")
def greedy(target):
    model, tokens = load(target), list(PROMPT)
    for _ in range(10):
        tokens.append(logits_of(model, tokens)[-1].argmax().item())
    return tokens[len(PROMPT) :]


def opening(tokens=PROMPT, **fields):
    settings = wire.SequenceSettings(prompt_len=len(tokens))
    defaults = {"id": 1, "settings": settings, "append": tokens, "pages": [4, 2, 9], "end": len(tokens)}
    return wire.SequenceUpdate(**defaults | fields)


def wrong(token):
    return (token + 1) % VOCAB


def test_a_branch_is_accepted_and_moved_up_by_the_next_call(peer, greedy, target):
    a, b, c = greedy[:3]
    tree = wire.Tree(tokens=[wrong(a), b, a, wrong(b), b, wrong(c)], parents=[0, 1, 0, 3, 3, 5])
    verdict = peer.verify(opening(), tree=tree)
    assert (verdict.path, verdict.tokens) == ([3, 5], [a, b, c])

    rewind = wire.Rewind(keep=14, path=[16, 18])
    update = wire.SequenceUpdate(id=1, rewind=rewind, append=[a, b, c], first_page=3, end=17)
    verdict = peer.verify(update, readouts=[wire.Readout(row=0)])
    expected = logits_of(load(target), [*PROMPT, a, b, c])[-1].log_softmax(0)
    assert verdict.tokens == [greedy[3]]
    assert verdict.readings[0].logprob == expected[greedy[3]].item()


def test_scratch_nodes_are_computed_but_never_accepted(peer, greedy):
    tree = wire.Tree(tokens=greedy[:3], parents=[0, 1, 2], scratch=2)
    verdict = peer.verify(opening(), tree=tree, readouts=[wire.Readout(row=len(PROMPT) + 2)])
    assert verdict.tokens == greedy[:2]
    assert verdict.readings[0].token == greedy[3]
    assert verdict.scratch_draws == greedy[2:4]


def test_log_probabilities_of_a_chunk_of_the_prompt(peer, target):
    readouts = [wire.Readout(row=row, top_n=row % 6, token=PROMPT[row + 1]) for row in range(9)]
    verdict = peer.verify(opening(end=9), readouts=readouts)
    assert not verdict.tokens
    for readout, reading, logits in zip(readouts, verdict.readings, logits_of(load(target), PROMPT)[:9], strict=True):
        expected = logits.log_softmax(0)
        assert reading.logprob == expected[readout.token].item()
        assert reading.top_tokens == expected.topk(readout.top_n).indices.tolist()


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_broken_row_reads_as_impossible_and_spares_its_neighbour(target, broken):
    logits = torch.zeros(2, VOCAB)
    logits[0, 5] = broken
    pipeline = TargetWorker(load(target), vocabulary_of(target)).pipeline
    read = pipeline.token_logprobs(logits, torch.tensor([1, 1]), 2, downloads := Downloads(logits.device))
    downloads.wait()
    bad, good = read(0, 2), read(1, 2)
    assert [bad.logprob, *bad.top_logprobs] == [-math.inf] * 3
    assert [good.logprob, *good.top_logprobs] == pytest.approx([-math.log(len(vocabulary_of(target)))] * 3)


def test_a_copied_page_carries_on_another_sequence(peer, greedy):
    peer.verify(opening())
    fork = opening([*PROMPT, greedy[0]], id=2, pages=[30], rewind=wire.Rewind(keep=14))
    call = peer.call(copies=[wire.PageCopy(source=4, destination=30)], released=[1])
    assert peer.verify(fork, call, tree=wire.Tree(tokens=greedy[1:2], parents=[0])).tokens == greedy[1:3]


def test_hidden_states_cover_accepted_positions_only(peer, greedy):
    tree = wire.Tree(tokens=[wrong(greedy[0]), greedy[0]], parents=[0, 0])
    branched = peer.verify(opening(), tree=tree, features=wire.Features(layers=[0, 2])).hidden_states
    straight = peer.verify(opening([*PROMPT, greedy[0]], id=2), features=wire.Features(layers=[0, 2])).hidden_states
    assert branched == straight
    assert torch.frombuffer(bytearray(straight.data), dtype=getattr(torch, straight.dtype)).numel() == 15 * 2 * 64


def test_messages_above_4_mib_pass_both_ways(peer, drafter, greedy):
    states = peer.verify(opening(), features=wire.Features(layers=[1] * 1500)).hidden_states
    assert len(states.data) > 4 << 20
    assert drafter.propose(opening(), max_len=2, hidden_states=[states]).tree.tokens == greedy[:2]


@pytest.mark.parametrize(("epoch", "serial"), [(1, 1), (1, 3), (2, 2), (0, 2)])
def test_a_repeated_or_stale_call_changes_nothing(peer, greedy, epoch, serial):
    peer.verify(opening())
    update = wire.SequenceUpdate(id=1, rewind=wire.Rewind(keep=14), append=greedy[:1], first_page=3, end=15)
    with pytest.raises(grpc.RpcError) as error:
        peer.verify(update, wire.Call(epoch=epoch, serial=serial, released=[1]))
    assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert peer.verify(update).tokens == greedy[1:2]


def test_after_a_failed_call_only_a_later_epoch_will_do(peer, greedy):
    with pytest.raises(grpc.RpcError, match="out of range"):
        peer.verify(opening(pages=[64]))
    with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
        peer.verify(opening())
    with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
        peer.reset(1)
    peer.reset(2)
    assert peer.verify(opening()).tokens == greedy[:1]


@pytest.mark.parametrize(("floors", "length"), [([], 5), ([0.4, 0.2, 0.2], 3), ([0.6], 1)])
def test_the_drafter_stops_when_its_chance_falls_below_the_floor(drafter, greedy, floors, length):
    proposal = drafter.propose(opening(), hit_rates=[0.5] * len(PRIORS), max_len=5, floors=floors)
    assert (proposal.tree.tokens, proposal.stored) == (greedy[:length], length - 1)
