"""Which worker gets which GPUs."""

from typing import NamedTuple

from outrider.config import EngineConfig
from outrider.errors import StartupError


class Devices(NamedTuple):
    """Shares of a GPU, 0 being the CPU. A drafter with less than a whole one shares the first rank's."""

    ranks: tuple[float, ...]
    draft: float


def assign_devices(config: EngineConfig, gpus: int, draft_has_weights: bool) -> Devices:
    size, place = config.tensor_parallel_size, config.draft_device if draft_has_weights else "cpu"
    on_gpus = config.device == "cuda" or (config.device == "auto" and gpus > 0)
    if place == "auto":
        place = "cpu" if not on_gpus else "cuda" if gpus > size else "shared"
    if place == "shared" and not on_gpus:
        raise StartupError("--draft-device shared needs a target on a GPU")
    needs = {f"--tensor-parallel-size {size}" if size > 1 else "--device cuda": size * on_gpus}
    needs["--draft-device cuda"] = int(place == "cuda")
    if (needed := sum(needs.values())) > gpus:
        flags = " with ".join(flag for flag, count in needs.items() if count)
        usable = f"there are {gpus}" if gpus else "there is none that this build of torch can use"
        raise StartupError(f"{flags} needs {needed} GPU{'s' * (needed > 1)}, but {usable}")
    first = 0.5 if place == "shared" else float(on_gpus)
    return Devices((first, *[float(on_gpus)] * (size - 1)), {"cpu": 0, "shared": 0.5, "cuda": 1}[place])
