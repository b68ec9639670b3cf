"""Counter-based Gumbel noise: a pure function of a 64-bit key and a token id.

Every back end computes this same noise, so a seed means the same on all of them.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _scramble(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, held in int64."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _WORD
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    return x ^ x >> 15


def gumbel_noise(key: int, tokens: Tensor) -> Tensor:
    word = _scramble(_scramble(tokens ^ key & _WORD) + (key >> 32) & _WORD)
    uniform = (((word >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # Winners come from uniforms near 0, where floats are dense. With the usual log(uniform) they would
    # come from near 1, and the coarse steps there would starve the tail of a large vocabulary.
    return -torch.log(-torch.log1p(-uniform))
