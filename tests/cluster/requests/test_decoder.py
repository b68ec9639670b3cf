import itertools
import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import FinishReason
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.requests.output_text import OutputText
from outrider.cluster.requests.request import Request
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.text.vocabulary import Vocabulary
from outrider.wire.trees import FlatTree
from outrider.wire.worker_pb2 import SequenceSettings, Tree, Verdict
from tests.support import tiny
from tests.support.vocabulary import VOCABULARY


def request(**fields):
    return Request(prompt=(9,), max_tokens=100, settings=SequenceSettings(), **fields)


def new_state(**fields):
    return SequenceGroup(request(**fields), VOCABULARY, itertools.count(), Metrics("m")).members[0]


def commit_chain(state, chain, accepted):
    verdict = Verdict(path=range(1, accepted + 1), tokens=[*chain[:accepted], 50])
    state.commit(Outcome.of(verdict, FlatTree.of(Tree(tokens=chain, parents=range(len(chain))))))


def test_the_targets_own_tokens_are_never_accepted_drafts():
    state = new_state()
    commit_chain(state, [], 0)
    for accepted in (2, 4, 0):
        commit_chain(state, [1, 2, 3, 4], accepted)
    stats = state.stats
    assert (stats.rounds, stats.drafted, stats.accepted, stats.replays) == (3, 12, 6, 0)
    stats = stats.message()
    assert (stats.acceptance_rate, stats.mean_accepted_length, stats.accepted_per_position) == (0.5, 3, [2, 2, 1, 1])


def test_drafts_past_a_stop_do_not_count():
    state = new_state(eos_token_ids=frozenset({2}))
    commit_chain(state, [1, 2, 3, 4], 4)
    assert (state.tokens, state.finish_reason) == ([9, 1, 2], FinishReason.END_OF_SEQUENCE)
    assert (state.stats.drafted, state.stats.accepted) == (2, 2)


def stream(tokens, **fields):
    text, pieces = OutputText(request(**fields), VOCABULARY), []
    for token in tokens:
        if not text.stop:
            pieces.append(text.add(token, may_stop=True).content)
    return [*pieces, text.flush().content]


def test_a_character_is_held_until_it_is_whole():
    text = "naïve 骑手 🐎 the rider"
    pieces = stream(tiny.tokenizer().encode(text))
    assert "".join(pieces) == text
    assert "🐎" in pieces


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_the_text_that_they_decode_to(seed):
    tokens = random.Random(seed).choices(range(tiny.VOCAB), k=80)
    assert "".join(stream(tokens)) == tiny.tokenizer().decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stops", "kept"),
    [
        (["r rid"], "the ride"),
        (["rider", "ide"], "the "),
        (["🐎!", "herd"], "the rider rides é🐎 to the "),
        (["🐎"], "the rider rides é"),
        (["herds"], "the rider rides é🐎 to the herd"),
        (["the"], ""),
    ],
)
def test_text_is_cut_at_the_earliest_stop_and_held_back_until_then(stops, kept):
    assert "".join(stream(tiny.tokenizer().encode("the rider rides é🐎 to the herd"), stop=tuple(stops))) == kept


def test_a_sentencepiece_vocabulary():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "<0x0A>": 1, "<s>": 2, "é": 3}, "<s>"))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    vocabulary = Vocabulary.of(PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>"), 4, [])
    assert [vocabulary.text(token) for token in range(4)] == [b" a", b"\n", b"", "é".encode()]


@pytest.mark.parametrize(
    ("last", "include_stop", "kept"), [(50, False, [40]), (50, True, [40, 50]), (tiny.EOS, True, [40])]
)
def test_a_stop_token_keeps_its_text_on_request_unless_it_is_special(last, include_stop, kept):
    state = new_state(stop_token_ids=frozenset({50}), eos_token_ids=VOCABULARY.eos, include_stop=include_stop)
    state.commit(Outcome.of(Verdict(tokens=[40, last])))
    assert state.finished
    assert "".join(text.content for text in state.texts) == tiny.tokenizer().decode(kept)
