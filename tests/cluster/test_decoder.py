import random

import pytest
from tokenizers import Tokenizer, decoders, models

from outrider.cluster.decoder import DecoderState, FinishReason
from outrider.cluster.detokenizer import Detokenizer
from outrider.cluster.request import Request
from outrider.wire.worker_pb2 import Sampling, Tree, Verdict
from tests.support import tiny


def new_state(**fields):
    return DecoderState(1, Request(prompt=(9,), max_tokens=100, sampling=Sampling(), **fields), lambda _: "")


def commit_chain(state, chain, accepted):
    verdict = Verdict(path=range(1, accepted + 1), tokens=[*chain[:accepted], 50])
    state.commit(Tree(tokens=chain, parents=range(len(chain))), verdict)


def test_the_targets_own_tokens_are_never_accepted_drafts():
    state = new_state()
    commit_chain(state, [], 0)
    for accepted in (2, 4, 0):
        commit_chain(state, [1, 2, 3, 4], accepted)
    stats = state.stats
    assert (stats.rounds, stats.drafted, stats.accepted, stats.replays) == (3, 12, 6, 0)
    assert (stats.acceptance_rate, stats.mean_accepted_length, stats.accepted_per_position) == (0.5, 3, [2, 2, 1, 1])


def test_drafts_past_a_stop_do_not_count():
    state = new_state(eos_token_ids=frozenset({2}))
    commit_chain(state, [1, 2, 3, 4], 4)
    assert (state.tokens, state.finish_reason) == ([9, 1, 2], FinishReason.END_OF_SEQUENCE)
    assert (state.stats.drafted, state.stats.accepted) == (2, 2)


def detokenize(decode, prompt, tokens):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_a_character_is_held_until_it_is_whole():
    tokenizer, text = tiny.tokenizer(), "naïve 骑手 🐎 the rider"
    pieces = detokenize(tokenizer.decode, [5], tokenizer.encode(text))
    assert "".join(pieces) == text
    assert "🐎" in pieces


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_the_text_that_they_decode_to(seed):
    tokens = random.Random(seed).choices(range(tiny.VOCAB), k=80)

    def decode(ids):
        return tiny.tokenizer().decode(ids, skip_special_tokens=True)

    assert "".join(detokenize(decode, [1], tokens)) == decode(tokens)


def test_sentencepiece_keeps_its_spaces_after_the_prompt_and_after_special_tokens():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "<s>": 2}, "<s>"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(detokenize(tokenizer.decode, [0], [1, 2, 0])) == " b a"
