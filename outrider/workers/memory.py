"""Sizing the KV pools before anything is loaded, so that too little memory is a message, not a crash."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.errors import StartupError
from outrider.pages import PAGE_SIZE, pages_for

_HEADROOM = 512 << 20  # for activations, and for a matrix that is being loaded
_DEFAULT_SHARE = 0.5  # of the memory that the weights leave


@dataclass(frozen=True)
class Footprint:
    device: str  # the same for workers that share memory
    free_bytes: int
    weight_bytes: int
    kv_bytes_per_token: int


def pool_pages(footprints: Sequence[Footprint], requested_tokens: int | None, useful_tokens: int) -> int:
    """How many pages each worker gets. All get the same number, so that a drafter can follow every request."""
    pages = pages_for(requested_tokens or useful_tokens)
    for device in {footprint.device for footprint in footprints}:
        sharing = [footprint for footprint in footprints if footprint.device == device]
        free = min(footprint.free_bytes for footprint in sharing)
        weights = sum(footprint.weight_bytes for footprint in sharing) + _HEADROOM
        page_bytes = sum(footprint.kv_bytes_per_token for footprint in sharing) * PAGE_SIZE
        if requested_tokens is None and page_bytes:
            pages = max(1, min(pages, int((free - weights) * _DEFAULT_SHARE) // page_bytes))
        if weights + pages * page_bytes > free:
            advice = "try --quantization int8 or a smaller model" if weights >= free else "lower --kv-cache-tokens"
            raise StartupError(
                f"not enough memory on {device}: {_gib(free)} is free, but the weights need {_gib(weights)} and "
                f"{pages * PAGE_SIZE} tokens of KV cache {_gib(pages * page_bytes)}; {advice}"
            )
    return pages


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
