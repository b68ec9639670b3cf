"""Sizing the KV pools before anything is loaded, so that too little memory is a message, not a crash."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.errors import StartupError
from outrider.pages import PAGE_SIZE, pages_for

_CPU_HEADROOM = 512 << 20  # for activations, and for a matrix that is being loaded
_CPU_SHARE = 0.5  # of the memory that the weights leave
_GPU_HEADROOM = 1 << 30  # for each worker's activations and graphs, besides its logits
_GPU_LOGIT_BYTES = 1024 * 10  # for each token of the vocabulary: so many rows of logits, scores and log probabilities


@dataclass(frozen=True)
class Footprint:
    device: str  # the same for workers that share memory
    free_bytes: int
    weight_bytes: int
    kv_bytes_per_token: int
    gpu_bytes: int = 0  # all the memory of the device, if it is a GPU
    vocab_size: int = 0


def pool_pages(
    footprints: Sequence[Footprint], requested_tokens: int | None, useful_tokens: int, gpu_utilization: float = 0.9
) -> int:
    """How many pages each worker gets. It is one number for all, so that a drafter can follow every request."""
    pages = pages_for(requested_tokens or useful_tokens)
    for device in {footprint.device for footprint in footprints}:
        sharing = [footprint for footprint in footprints if footprint.device == device]
        free, total = min(footprint.free_bytes for footprint in sharing), sharing[0].gpu_bytes
        headroom, share, remedies = _CPU_HEADROOM, _CPU_SHARE, "--quantization int8"
        if total:
            headroom = sum(_GPU_HEADROOM + _GPU_LOGIT_BYTES * footprint.vocab_size for footprint in sharing)
            share, remedies = 1, "--quantization int8, a larger --tensor-parallel-size or --gpu-memory-utilization,"
            if requested_tokens is None:
                free = max(0, free - round(total * (1 - gpu_utilization)))
        weights = sum(footprint.weight_bytes for footprint in sharing) + headroom
        page_bytes = sum(footprint.kv_bytes_per_token for footprint in sharing) * PAGE_SIZE
        if requested_tokens is None and page_bytes:
            pages = max(1, min(pages, int((free - weights) * share) // page_bytes))
        if weights + pages * page_bytes > free:
            advice = f"try {remedies} or a smaller model" if weights >= free else "lower --kv-cache-tokens"
            raise StartupError(
                f"not enough memory on {device}: {_gib(free)} is free, but the weights need {_gib(weights)} and "
                f"{pages * PAGE_SIZE} tokens of KV cache {_gib(pages * page_bytes)}; {advice}"
            )
    return pages


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
