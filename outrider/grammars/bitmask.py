"""Unpacks a matcher's bitmask. It imports neither grammar engine, so workers can use it without them."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from outrider.grammars.matching import Matcher


def allowed_tokens(matcher: "Matcher", vocab_size: int) -> NDArray[np.bool_]:
    """Returns, for each token, whether the matcher allows it next."""
    words = np.zeros((1, (vocab_size + 31) // 32), np.int32)
    matcher.fill_next_token_bitmask(words)
    return np.unpackbits(words.view(np.uint8), count=vocab_size, bitorder="little").view(bool)
