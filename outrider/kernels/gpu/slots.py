"""Moving keys and values between slots, for all layers at once: an accepted branch, or a copied page."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.operations import Attention
from outrider.kernels.transfer import upload


@triton.jit
def _copy_slot(
    pools: tl.tensor, slots: tl.tensor, buffer: tl.tensor, TO_BUFFER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One slot of one pool, to or from `buffer`. A row of `pools` has a pool's address and the width of its slots."""
    move, pool, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    address, width = tl.load(pools + 2 * pool), tl.load(pools + 2 * pool + 1)
    in_pool = address.to(buffer.dtype) + tl.load(slots + move) * width + lanes
    in_buffer = buffer + (move * tl.num_programs(1) + pool) * BLOCK + lanes
    if TO_BUFFER:
        tl.store(in_buffer, tl.load(in_pool, lanes < width), lanes < width)
    else:
        tl.store(in_pool, tl.load(in_buffer, lanes < width), lanes < width)


class TritonMover:
    def __init__(self, layers: Sequence[Attention]) -> None:
        self._pools = [pool for layer in layers for pool in (layer.keys, layer.values)]
        self._table = upload([(pool.data_ptr(), pool.stride(0)) for pool in self._pools], self._pools[0].device)
        self._block = triton.next_power_of_2(max(pool.stride(0) for pool in self._pools))
        self._bits = torch.int8 if self._pools[0].itemsize == 1 else torch.int16

    def __call__(self, sources: Tensor, destinations: Tensor) -> None:
        grid = (len(sources), len(self._pools))
        buffer = sources.new_empty((*grid, self._block), dtype=self._bits)
        _copy_slot[grid](self._table, sources, buffer, TO_BUFFER=True, BLOCK=self._block)
        _copy_slot[grid](self._table, destinations, buffer, TO_BUFFER=False, BLOCK=self._block)
