"""Which worker gets which GPUs."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from outrider.config import EngineConfig, Role
from outrider.errors import StartupError

log = logging.getLogger(__name__)


class Devices(NamedTuple):
    """Each replica's shares of a GPU, 0 being the CPU. A drafter with less than a whole one shares a first rank's."""

    ranks: tuple[float, ...]
    draft: float


def can_use_gpus(config: EngineConfig, draft_has_weights: bool, obstacle: Callable[[], str | None]) -> bool:
    """Where there are GPUs. An obstacle is an error if a flag asks for one, and a warning if the choice is ours."""
    flags = {"--device": config.device, "--draft-device": config.draft_device if draft_has_weights else "cpu"}
    asking = [f"{flag} {place}" for flag, place in flags.items() if place in ("cuda", "shared")]
    if config.device == "cpu" and not asking:
        return False
    if not (reason := obstacle()):
        return True
    if asking:
        raise StartupError(f"{asking[0]} cannot be met: {reason}")
    log.warning("running on the CPU, although this machine has a GPU: %s (--device cpu hides this warning)", reason)
    return False


def assign_devices(
    config: EngineConfig, gpus: int, draft_has_weights: bool, gpus_by_role: Mapping[Role, int] | None = None
) -> Devices:
    """`gpus_by_role` is how many of the GPUs are on hosts that fit each role's placement.

    On a cluster more may yet join, so those that the flags ask for are left to be waited for.
    """
    gpus_by_role = gpus_by_role or {"target": gpus, "draft": gpus}
    size, place = config.tensor_parallel_size, config.draft_device if draft_has_weights else "cpu"
    targets, drafters = config.data_parallel_size, config.draft_replicas
    on_gpus = config.device == "cuda" or (config.device == "auto" and gpus_by_role["target"] > 0)
    cannot_share = {
        "needs a target on a GPU": not on_gpus,
        "needs a target for each of --draft-replicas": drafters > targets,
        "leaves the drafter no placement of its own": config.resources("draft"),
    }
    if place == "auto":
        has_spare = config.device != "cpu" and min(gpus_by_role["draft"], gpus - size * targets * on_gpus) >= drafters
        place = "cuda" if has_spare else "cpu" if any(cannot_share.values()) else "shared"
    for reason, holds in cannot_share.items():
        if place == "shared" and holds:
            raise StartupError(f"--draft-device shared {reason}")
    counts = {"--tensor-parallel-size": size, "--data-parallel-size": targets}
    needs = {" and ".join(f"{f} {n}" for f, n in counts.items() if n > 1) or "--device cuda": size * targets * on_gpus}
    needs["--draft-device cuda"] = drafters * (place == "cuda")
    if (needed := sum(needs.values())) > gpus and not config.ray_address:
        flags = " with ".join(flag for flag, count in needs.items() if count)
        usable = f"there are {gpus}" if gpus else "there is none"
        raise StartupError(f"{flags} needs {needed} GPU{'s' * (needed > 1)}, but {usable}")
    first = 0.5 if place == "shared" else float(on_gpus)
    return Devices((first, *[float(on_gpus)] * (size - 1)), {"cpu": 0, "shared": 0.5, "cuda": 1}[place])
