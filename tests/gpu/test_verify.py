"""The target worker on the Triton back end."""

import collections
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

try:
    from outrider.wire import worker_pb2 as wire
except Exception as error:  # as on a GPU host whose protobuf is older than the generated code
    pytest.skip(f"cannot import the wire messages: {error}", allow_module_level=True)

from outrider.kernels import transfer
from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.reference import ReferenceKernels
from outrider.text.vocabulary import Vocabulary
from outrider.workers.target import TargetWorker
from tests.support.gpu import DEVICE, HAS_GPU
from tests.support.gpu_model import LIMITS, TOKENS, load
from tests.support.tiny import EOS, VOCAB, save_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero"}


class Reads(TorchFunctionMode):
    """Counts our own code's reads of tensors, by how many waits came before them."""

    def __init__(self):
        super().__init__()
        self.waits, self.reads = 0, collections.Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        caller = Path(sys._getframe(1).f_code.co_filename)
        if getattr(function, "__name__", "") in READS and "outrider" in caller.parts[-4:]:
            self.reads[self.waits] += 1
        return function(*arguments, **keywords or {})


def request(serial, guesses):
    """Every feature at once: a tree, a beam, a scored prompt, penalties, a mask, p/q and hidden states."""
    sampling = wire.Sampling(temperature=0.7, top_k=30, top_p=0.9, seed=5, logit_bias={3: 2}, repetition_penalty=1.2)
    sampling.MergeFrom(wire.Sampling(min_tokens=9, end_tokens=[EOS], bad_words=[wire.TokenSequence(tokens=[7])]))
    classic = wire.ExternalDraft(tokens=[4], distributions=[wire.Distribution(tokens=[4, 5], probabilities=[0.5, 0.5])])
    tree = wire.Tree(tokens=[2, guesses[0], 2, guesses[1], 6], parents=[0, 0, 2, 2, 0], scratch=1)
    cases = [
        ({"logprobs": 2}, {"tree": tree, "features": wire.Features(layers=[1, 2])}),
        ({}, {"candidates": 4}),
        ({"external_draft": classic}, {"readouts": [wire.Readout(row=1, top_n=2, token=5), wire.Readout(row=2)]}),
    ]
    tasks = []
    for index, (settings, task) in enumerate(cases):
        settings = wire.SequenceSettings(prompt_len=4, sampling=sampling, **settings)
        update = wire.SequenceUpdate(id=index, settings=settings, append=TOKENS[index:][:4], pages=[index], end=4)
        tasks.append(wire.VerifyTask(sequence=update, **task))
    return wire.VerifyRequest(call=wire.Call(epoch=1, serial=serial), tasks=tasks)


def test_a_verify_pass_waits_once_and_gives_the_references_verdicts(tmp_path, monkeypatch):
    folder, vocabulary = save_model(tmp_path, num_key_value_heads=1), Vocabulary.of(tokenizer(), VOCAB, [EOS])
    back_ends = ReferenceKernels(torch.device("cpu")), CheckedKernels(TritonKernels(DEVICE), VOCAB, LIMITS)
    reference, ours = (TargetWorker(load(folder, kernels), vocabulary) for kernels in back_ends)
    for worker in (reference, ours):
        worker.sequences.reset(1)
    guesses = [0, 0]
    for serial in (1, 2, 3):  # each learns one more right guess
        expected = reference.verify(request(serial, guesses)).verdicts
        guesses = [*expected[0].tokens, 0]
    assert expected[0].path == [2, 4]

    spy, real = Reads(), transfer.wait

    def wait(device):
        spy.waits += 1
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("default")
        real(device)

    monkeypatch.setattr(transfer, "wait", wait)
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with spy:
            actual = ours.verify(request(1, guesses)).verdicts
    finally:
        wait(DEVICE)
    assert spy.waits == 2  # the second is this test's own
    assert spy.reads.keys() == {1}

    for one, other in zip(actual, expected, strict=True):
        assert (one.path, one.tokens, one.scratch_draws) == (other.path, other.tokens, other.scratch_draws)
        assert [c.token for c in one.candidates] == [c.token for c in other.candidates]
        assert one.hidden_states.positions == other.hidden_states.positions
        for ours, theirs in zip([*one.logprobs, *one.readings], [*other.logprobs, *other.readings], strict=True):
            assert (ours.token, ours.top_tokens) == (theirs.token, theirs.top_tokens)
            assert ours.logprob == pytest.approx(theirs.logprob, abs=0.01)
