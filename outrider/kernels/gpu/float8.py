"""Keys and values in float8 e4m3: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa.

Triton has that type only from sm_89 on. So a cache is always written as bytes, which gives every GPU torch's rounding,
and older GPUs read it as bytes too. Reading is exact either way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def for_writing(pool: Tensor) -> Tensor:
    return pool.view(torch.int8) if pool.dtype == torch.float8_e4m3fn else pool


def for_reading(pool: Tensor) -> Tensor:
    return pool if pool.dtype != torch.float8_e4m3fn or cuda_capability_geq(8, 9) else for_writing(pool)


@triton.jit
def store_in_cache(places: tl.tensor, x: tl.tensor, inside: tl.tensor, LARGEST: tl.constexpr) -> None:
    """Clamp float32 values to the cache's range, and round them to the nearest, with ties to even."""
    x = tl.clamp(x, -LARGEST, LARGEST)
    if places.dtype.element_ty == tl.int8:
        bits = x.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        # It drops 20 bits of mantissa, of which a carry goes into the exponent, and lowers the bias from 127.
        normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
        # Below 2^-6 the steps are 2^-9, and so are those of a float32 just above 2^14.
        subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        tl.store(places, tl.where(tl.abs(x) < 0.015625, subnormal, normal) | (bits >> 24 & 0x80), inside)
    else:
        tl.store(places, x, inside)


@triton.jit
def load_from_cache(places: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    stored = tl.load(places, inside, 0.0)
    if places.dtype.element_ty == tl.int8:
        # Widening copies the sign into the top bit of a float16's exponent, which the mask clears. Its bias is 8 more.
        half = ((stored.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
        stored = half * 256.0
    return stored.to(DTYPE)
