"""The target worker on the Triton back end."""

import pytest
import torch

try:
    from outrider.wire import worker_pb2 as wire
except Exception as error:  # as on a GPU host whose protobuf is older than the generated code
    pytest.skip(f"cannot import the wire messages: {error}", allow_module_level=True)

from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.reference import ReferenceKernels
from outrider.text.vocabulary import Vocabulary
from outrider.workers.target import TargetWorker
from tests.support.gpu import DEVICE
from tests.support.gpu_model import LIMITS, TOKENS, load
from tests.support.reads import watching_reads
from tests.support.tiny import EOS, VOCAB, save_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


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


def test_a_verify_pass_waits_once_and_gives_the_references_verdicts(tmp_path):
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

    with watching_reads() as spy:
        actual = ours.verify(request(1, guesses)).verdicts
    assert (spy.waits, spy.reads.keys()) == (1, {1})

    for one, other in zip(actual, expected, strict=True):
        assert (one.path, one.tokens, one.scratch_draws) == (other.path, other.tokens, other.scratch_draws)
        assert [c.token for c in one.candidates] == [c.token for c in other.candidates]
        assert one.hidden_states.positions == other.hidden_states.positions
        for ours, theirs in zip([*one.logprobs, *one.readings], [*other.logprobs, *other.readings], strict=True):
            assert (ours.token, ours.top_tokens) == (theirs.token, theirs.top_tokens)
            assert ours.logprob == pytest.approx(theirs.logprob, abs=0.01)
