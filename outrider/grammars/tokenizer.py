"""A vocabulary as xgrammar takes it."""

import xgrammar

from outrider.text.vocabulary import Vocabulary


def tokenizer_info(vocabulary: Vocabulary) -> xgrammar.TokenizerInfo:
    """To xgrammar a token without text is special and never allowed, which keeps chat markup out of strings."""
    pieces = [vocabulary.text(token) for token in range(len(vocabulary))]
    return xgrammar.TokenizerInfo(pieces, stop_token_ids=sorted(vocabulary.eos))
