"""Each token's bytes are what the tokenizer's own decoder makes of it."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from outrider.errors import StartupError
from outrider.text.vocabulary import Vocabulary

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = ["▁", "▁the", "re", "▁é", "##ing", "ing</w>", ".", "Ġthe", "\N{REPLACEMENT CHARACTER}"]
ADDED = ["▁▁▁▁", "\n\n", "    ", "Ġadded", "<tool▁call>", "two words", "café", "🐎"]
GEMMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "Gemma": decoders.Sequence(GEMMA),
    "Llama 2": decoders.Sequence([*GEMMA, decoders.Strip(" ", 1, 0)]),
    "byte level": decoders.ByteLevel(),
    "Metaspace": decoders.Metaspace(),
    "Metaspace with another mark": decoders.Metaspace("Ġ"),
    "WordPiece": decoders.WordPiece(),
    "word endings": decoders.BPEDecoder(),
    "none": None,
}


def make(decoder):
    tokens = dict.fromkeys(["x", *WORDS, *BYTES, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.decoder = decoder
    backend.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end▁of▁text|>")
    return tokenizer, Vocabulary.of(tokenizer, len(tokenizer), [tokenizer.eos_token_id])


@pytest.mark.parametrize("name", DECODERS)
def test_every_id_agrees_with_the_tokenizer(name):
    tokenizer, vocabulary = make(DECODERS[name])
    rng, ids = random.Random(0), range(len(tokenizer))
    whole = [token for token in ids if not tokenizer.convert_ids_to_tokens(token).startswith("<0x")]
    for tokens in [*([token] for token in ids), *(rng.choices(whole, k=9) for _ in range(50))]:
        spelt = "x" + vocabulary.spell([*tokens, 0]).decode(errors="replace")
        assert spelt == tokenizer.decode([0, *tokens, 0], clean_up_tokenization_spaces=False)


def test_the_added_runs_of_spaces_of_gemma_are_spaces():
    tokenizer, vocabulary = make(DECODERS["Gemma"])
    assert vocabulary.text(tokenizer.convert_tokens_to_ids("▁▁▁▁")) == b"    "


@pytest.mark.parametrize(("name", "tokens"), [("Gemma", ["<0xC3>", "<0xA9>"]), ("byte level", ["Ã", "©"])])
def test_parts_of_a_character_keep_their_bytes(name, tokens):
    tokenizer, vocabulary = make(DECODERS[name])
    assert [vocabulary.text(token) for token in tokenizer.convert_tokens_to_ids(tokens)] == [b"\xc3", b"\xa9"]


@pytest.mark.parametrize(
    "decoder", [decoders.CTC(), decoders.Sequence([decoders.Fuse(), decoders.Replace("there", "here")])]
)
def test_a_decoder_that_looks_across_tokens_is_refused(decoder):
    with pytest.raises(StartupError, match="depends on its neighbours"):
        make(decoder)


def test_a_tokenizer_without_a_decoder_to_ask_is_refused():
    with pytest.raises(StartupError, match="SimpleNamespace is not supported"):
        Vocabulary.of(SimpleNamespace(), 4, [])
