"""Which worker gets which GPUs."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from outrider.config import EngineConfig, Role
from outrider.errors import StartupError

log = logging.getLogger(__name__)


class Devices(NamedTuple):
    """The share of a GPU that each process of a replica gets. 0 means that it runs on the CPU."""

    ranks: tuple[float, ...]  # of a target
    draft: float  # a fraction means that it shares the GPU of a target's rank 0
    has_resident_head: bool = False  # the drafter is a head in the process of each target's rank 0


def can_use_gpus(config: EngineConfig, draft_has_weights: bool, obstacle: Callable[[], str | None]) -> bool:
    """For a machine that has GPUs. If they are unusable, that is an error when a flag asks for one, else a warning."""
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
    config: EngineConfig,
    gpus: int,
    draft_has_weights: bool,
    gpus_by_role: Mapping[Role, int] | None = None,
    head_may_reside: bool = False,
) -> Devices:
    """`gpus_by_role` is how many of the GPUs are on hosts that fit each role's placement.

    On a cluster, more hosts may still join, so it is no error if the flags ask for more GPUs than there are.
    """
    gpus_by_role = gpus_by_role or {"target": gpus, "draft": gpus}
    ranks, targets, drafters = config.tensor_parallel_size, config.data_parallel_size, config.draft_replicas
    target_on_gpu = config.device == "cuda" or (config.device == "auto" and gpus_by_role["target"] > 0)
    target_gpus = ranks * targets if target_on_gpu else 0

    draft_device = config.draft_device if draft_has_weights else "cpu"
    resides_on_cpu = head_may_reside and draft_device == "shared"  # only a flag puts it there
    sharing_obstacle = _sharing_obstacle(config, target_on_gpu or resides_on_cpu)
    if draft_device == "auto":
        if config.device != "cpu" and min(gpus_by_role["draft"], gpus - target_gpus) >= drafters:
            draft_device = "cuda"
        else:
            draft_device = "cpu" if sharing_obstacle else "shared"
    if draft_device == "shared" and sharing_obstacle:
        raise StartupError(f"--draft-device shared {sharing_obstacle}")
    if not config.ray_address:
        _check_gpu_count(config, gpus, target_gpus, drafters if draft_device == "cuda" else 0)

    shares = [1.0 if target_on_gpu else 0.0] * ranks
    if draft_device == "shared" and head_may_reside:
        return Devices(tuple(shares), 0, has_resident_head=True)
    if draft_device == "shared":
        shares[0] = 0.5
    return Devices(tuple(shares), {"cpu": 0, "shared": 0.5, "cuda": 1}[draft_device])


def _sharing_obstacle(config: EngineConfig, target_on_gpu: bool) -> str | None:
    """Why the drafter cannot share a target's GPU, if it cannot."""
    if not target_on_gpu:
        return "needs a target on a GPU, or else a draft head and a native target"
    if config.draft_replicas > config.data_parallel_size:
        return "needs a target for each of --draft-replicas"
    if config.resources("draft"):
        return "leaves the drafter no placement of its own"
    return None


def _check_gpu_count(config: EngineConfig, gpus: int, target_gpus: int, draft_gpus: int) -> None:
    needed = target_gpus + draft_gpus
    if needed <= gpus:
        return
    causes = []
    if target_gpus:
        sizes = {
            "--tensor-parallel-size": config.tensor_parallel_size,
            "--data-parallel-size": config.data_parallel_size,
        }
        causes.append(" and ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1) or "--device cuda")
    if draft_gpus:
        causes.append("--draft-device cuda")
    wanted = "1 GPU" if needed == 1 else f"{needed} GPUs"
    usable = f"there are {gpus}" if gpus else "there is none"
    raise StartupError(f"{' with '.join(causes)} needs {wanted}, but {usable}")
