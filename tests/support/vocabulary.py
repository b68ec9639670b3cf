"""The vocabulary of the tiny models."""

from outrider.text.vocabulary import Vocabulary
from tests.support import tiny

VOCABULARY = Vocabulary.of(tiny.tokenizer(), tiny.VOCAB, [tiny.EOS])
