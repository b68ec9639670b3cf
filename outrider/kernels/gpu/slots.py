"""Moving keys and values between slots, for all layers at once: an accepted branch, or a copied page."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.operations import Attention
from outrider.kernels.transfer import upload


@triton.jit
def _carry(
    pools: tl.tensor, slots: tl.tensor, held: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PICK_UP: tl.constexpr
) -> None:
    """One slot of one pool, to or from `held`. `pools` has their addresses."""
    move, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pool = tl.load(pools + tl.program_id(1)).to(tl.pointer_type(tl.int16))
    in_pool = pool + tl.load(slots + move) * WIDTH + lanes
    in_hand = held + (move * tl.num_programs(1) + tl.program_id(1)) * WIDTH + lanes
    if PICK_UP:
        tl.store(in_hand, tl.load(in_pool, lanes < WIDTH), lanes < WIDTH)
    else:
        tl.store(in_pool, tl.load(in_hand, lanes < WIDTH), lanes < WIDTH)


class TritonMover:
    def __init__(self, layers: Sequence[Attention]) -> None:
        self._pools = [pool for layer in layers for pool in (layer.keys, layer.values)]
        self._addresses = upload([pool.data_ptr() for pool in self._pools], self._pools[0].device)
        self._width = self._pools[0][0].numel()

    def __call__(self, sources: Tensor, destinations: Tensor) -> None:
        grid, block = (len(sources), len(self._pools)), triton.next_power_of_2(self._width)
        held = sources.new_empty((*grid, self._width), dtype=torch.int16)
        _carry[grid](self._addresses, sources, held, self._width, block, True)
        _carry[grid](self._addresses, destinations, held, self._width, block, False)
