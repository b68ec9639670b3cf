"""Sizing the caches before anything is loaded, so that too little memory is a message, not a crash."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.errors import StartupError
from outrider.pages import PAGE_SIZE, pages_for

_CPU_HEADROOM = 512 << 20  # for activations, and for a matrix that is being loaded
_CPU_SHARE = 0.5  # of the memory that the weights leave
_GPU_HEADROOM = 1 << 30  # for each worker's activations and graphs, besides its logits
_GPU_LOGIT_BYTES = 10  # for each row and each token of the vocabulary: logits, scores and log probabilities


@dataclass(frozen=True)
class Footprint:
    device: str  # the same for workers that share memory
    free_bytes: int
    weight_bytes: int
    kv_bytes_per_token: int  # in its first cache group
    gpu_bytes: int = 0  # all the memory of the device, if it is a GPU
    vocab_size: int = 0
    bounded_bytes: int = 0  # of its other cache groups, in which a sequence takes a window or a state at any length
    logit_rows: int = 1024  # for which a GPU keeps memory free


class _Device(NamedTuple):
    """The footprints of the workers that share one memory, added up."""

    name: str
    is_gpu: bool
    free: int
    weights: int  # with the headroom
    page_bytes: int
    bounded_bytes: int

    @property
    def share(self) -> float:
        """How much of the spare memory the caches take, where no flag says."""
        return 1 if self.is_gpu else _CPU_SHARE


def bounded_share(
    footprints: Sequence[Footprint], requested_tokens: int | None, useful_tokens: int, gpu_utilization: float = 0.9
) -> float:
    """The share of their `bounded_bytes` that the workers can have: half of the memory for caches, or more if their
    first groups do not need the other half. A size that was requested for those comes first."""
    share = 1.0
    for device in _devices(footprints, gpu_utilization):
        spare, pool = device.free - device.weights, pages_for(requested_tokens or useful_tokens) * device.page_bytes
        budget = spare * device.share
        room = (spare - pool) * device.share if requested_tokens else max(budget / 2, budget - pool)
        if device.bounded_bytes:
            share = min(share, max(0, room) / device.bounded_bytes)
    return share


def pool_pages(
    footprints: Sequence[Footprint], requested_tokens: int | None, useful_tokens: int, gpu_utilization: float = 0.9
) -> int:
    """How many pages each worker's first group gets. It is one number for all, so that a drafter can follow every
    request."""
    pages = pages_for(requested_tokens or useful_tokens)
    for device in _devices(footprints, 1 if requested_tokens else gpu_utilization):
        if requested_tokens is None and device.page_bytes:
            budget = int((device.free - device.weights) * device.share) - device.bounded_bytes
            pages = max(1, min(pages, budget // device.page_bytes))
        if device.weights + device.bounded_bytes + pages * device.page_bytes > device.free:
            raise StartupError(_shortage(device, pages))
    return pages


def _devices(footprints: Sequence[Footprint], gpu_utilization: float) -> Iterator[_Device]:
    for name in dict.fromkeys(footprint.device for footprint in footprints):
        sharing = [footprint for footprint in footprints if footprint.device == name]
        free, total, headroom = min(each.free_bytes for each in sharing), sharing[0].gpu_bytes, _CPU_HEADROOM
        if total:
            headroom = sum(_GPU_HEADROOM + _GPU_LOGIT_BYTES * each.logit_rows * each.vocab_size for each in sharing)
            free = max(0, free - round(total * (1 - gpu_utilization)))
        yield _Device(
            name=name,
            is_gpu=total > 0,
            free=free,
            weights=sum(each.weight_bytes for each in sharing) + headroom,
            page_bytes=sum(each.kv_bytes_per_token for each in sharing) * PAGE_SIZE,
            bounded_bytes=sum(each.bounded_bytes for each in sharing),
        )


def _shortage(device: _Device, pages: int) -> str:
    needs = f"the weights need {_gib(device.weights)}"
    if device.bounded_bytes:
        needs += f", sliding windows and recurrent states {_gib(device.bounded_bytes)},"
    if device.weights + device.bounded_bytes < device.free:
        advice = "lower --kv-cache-tokens"
    elif device.is_gpu:
        advice = (
            "try --quantization int8, a larger --tensor-parallel-size or --gpu-memory-utilization, or a smaller model"
        )
    else:
        advice = "try --quantization int8 or a smaller model"
    return (
        f"not enough memory on {device.name}: {_gib(device.free)} is free, but {needs} and "
        f"{pages * PAGE_SIZE} tokens of KV cache {_gib(pages * device.page_bytes)}; {advice}"
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
