"""Rotary position tables, with the scalings that stretch a model's context."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Rope = Mapping[str, Any]


def _llama3(frequencies: Tensor, rope: Rope) -> Tensor:
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.as_tensor((high - turns) / (high - low)).clamp(0, 1)


def _yarn(frequencies: Tensor, rope: Rope) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return len(frequencies) * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_that_makes(rope.get("beta_fast") or 32), pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    return ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)


ROPE_TYPES: Mapping[str, Callable[[Tensor, Rope], Tensor]] = {
    "default": lambda frequencies, _: torch.zeros_like(frequencies),
    "dynamic": lambda frequencies, _: torch.zeros_like(frequencies),  # scales only past the context that is served
    "linear": lambda frequencies, _: torch.ones_like(frequencies),
    "proportional": lambda frequencies, _: torch.ones_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}
"""For each pair of dimensions, how much of the slowing by `factor` applies, from 0 to 1."""


def _amplitude(rope: Rope) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(rope["factor"], 1))
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    derived = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return float(rope.get("attention_factor") or derived)


def rotary_table(rope: Rope, head_dim: int, positions: int, pairs: int | None = None) -> Tensor:
    """[positions, 2 (cosines, sines), pairs]. A table gives a position the same bits in any batch."""
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    slowed = ROPE_TYPES[rope["rope_type"]](frequencies, rope)
    frequencies = torch.lerp(frequencies, frequencies / rope.get("factor", 1), slowed)
    angles = torch.outer(torch.arange(positions).double(), frequencies[:pairs].double())
    return torch.stack([angles.cos().float(), angles.sin().float()], dim=1) * _amplitude(rope)


@dataclass(frozen=True)
class Rotary:
    """One kind of layer's rotary positions. With a `partial_rotary_factor`, part of each head is not rotated."""

    rope: Rope
    head_dim: int

    @property
    def pairs(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", 1)) // 2

    @property
    def pair_distance(self) -> int:
        """The proportional type drops the slowest pairs of a whole head. Others rotate the head's first dimensions."""
        return self.head_dim // 2 if self.rope["rope_type"] == "proportional" else self.pairs

    def table(self, positions: int) -> Tensor:
        return rotary_table(self.rope, 2 * self.pair_distance, positions, self.pairs)
