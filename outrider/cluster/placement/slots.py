"""Reserving a place on the cluster for every worker. A slot outlasts its worker, and moves if its host is lost."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.cluster.placement.devices import assign_devices, can_use_gpus
from outrider.config import EngineConfig, Role
from outrider.errors import StartupError

_NOMINAL_MEMORY = 1 << 20  # a bundle has to reserve something, and CPUs are not reserved unless the config says so
_POLL = 0.05  # seconds
_USUAL_SECONDS = 2  # Ray places a group within this time if it has room


class PlacementSlot(NamedTuple):
    """Where one process of a worker runs."""

    gpu_share: float
    strategy: Any
    processes_on_host: int  # of its role, itself included


class _Reservation(NamedTuple):
    """The Ray placement group of one replica."""

    role: Role
    number: int
    shares: Sequence[float]  # of a GPU, for each rank
    needs: Mapping[str, float]  # summed over the ranks
    group: Any

    @property
    def host(self) -> str | None:
        table = ray.util.placement_group_table(self.group)
        return table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None

    def __str__(self) -> str:
        return f"{self.role} worker {self.number} needs a host with {_format_resources(self.needs) or 'some memory'}"


async def reserve(
    config: EngineConfig,
    draft_has_weights: bool,
    gpu_obstacle: Callable[[], str | None],
    report: Callable[[str], object],
    head_may_reside: bool = False,
) -> dict[Role, list[list[PlacementSlot]]]:
    """For each replica of each role, the slots of its ranks, which are on one host.

    `gpu_obstacle` says why the GPUs that Ray has found cannot be used, if they cannot. A head that may reside in the
    target's process does so if it shares the target's device, and then has no slots.
    """
    started = time.monotonic()
    counts = config.replica_counts

    async def wait_for(reservations: Sequence[_Reservation]) -> None:
        while lacking := await asyncio.to_thread(_describe_unplaced, reservations):
            if time.monotonic() - started > config.placement_timeout:
                raise StartupError(
                    f"gave up after {config.placement_timeout:g} s (--placement-timeout): {lacking}; "
                    f"the cluster has {_format_resources(_cluster_resources()) or 'nothing'}"
                )
            if time.monotonic() - started > _USUAL_SECONDS:
                report(f"waiting for resources: {lacking}")
            await asyncio.sleep(_POLL)

    if "auto" in (config.device, config.draft_device):
        # "auto" depends on the GPUs of the hosts that fit the placement, so first wait for those hosts to join.
        placed_roles = [role for role in counts if config.resources(role)]
        trials = [_reserve_group(config, role, index, [0]) for role in placed_roles for index in range(counts[role])]
        await wait_for(trials)
        for reservation in trials:
            ray.util.remove_placement_group(reservation.group)
    resides_by_flag = head_may_reside and config.draft_device == "shared"
    has_gpus = _count_gpus(config, counts) > 0
    may_use_gpus = has_gpus and await asyncio.to_thread(
        can_use_gpus, config, draft_has_weights and not resides_by_flag, gpu_obstacle
    )
    gpus = _count_gpus(config, counts) if may_use_gpus else 0
    gpus_by_role = {role: _count_gpus(config, [role]) if may_use_gpus else 0 for role in counts}
    devices = assign_devices(config, gpus, draft_has_weights, gpus_by_role, head_may_reside)
    shares_a_gpu = 0 < devices.draft < 1
    shares: dict[Role, Sequence[float]] = {"target": devices.ranks}
    if not shares_a_gpu and not devices.has_resident_head:
        shares["draft"] = [devices.draft]
    reservations: list[_Reservation] = []
    # Roles with a placement go first, so that a role that can run anywhere does not take their only host.
    for has_placement in (True, False):
        roles = [role for role in shares if bool(config.resources(role)) == has_placement]
        reservations += [
            _reserve_group(config, role, index, shares[role]) for role in roles for index in range(counts[role])
        ]
        await wait_for(reservations)

    if shares_a_gpu:  # the drafters run in the targets' placement groups
        reservations += [
            reservation._replace(role="draft", shares=[devices.draft])
            for reservation in reservations[: counts["draft"]]
        ]
    return _slots(reservations)


def _slots(reservations: Sequence[_Reservation]) -> dict[Role, list[list[PlacementSlot]]]:
    processes = Counter((each.role, each.host) for each in reservations for _ in each.shares)
    slots: dict[Role, list[list[PlacementSlot]]] = {"target": [], "draft": []}
    for reservation in reservations:
        on_host = max(1, processes[reservation.role, reservation.host])
        ranks = [
            PlacementSlot(share, PlacementGroupSchedulingStrategy(reservation.group, rank), on_host)
            for rank, share in enumerate(reservation.shares)
        ]
        slots[reservation.role].append(ranks)
    return slots


def _describe_unplaced(reservations: Sequence[_Reservation]) -> str:
    return "; ".join(str(reservation) for reservation in reservations if not reservation.host)


def _reserve_group(config: EngineConfig, role: Role, index: int, shares: Sequence[float]) -> _Reservation:
    gpus = [{"GPU": float(math.ceil(share))} if share else {} for share in shares]
    bundles = [{"memory": _NOMINAL_MEMORY, **gpu} for gpu in gpus]
    bundles[0] |= config.resources(role)
    needs = sum(map(Counter, gpus), Counter(config.resources(role)))
    return _Reservation(role, index, shares, needs, ray.util.placement_group(bundles, "STRICT_PACK"))


def _count_gpus(config: EngineConfig, roles: Iterable[Role]) -> int:
    """Counts the GPUs of the hosts that fit any of these roles."""
    hosts = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    fitting = [host for host in hosts if any(host.keys() >= config.resources(role).keys() for role in roles)]
    return int(sum(host.get("GPU", 0) for host in fitting))


def _cluster_resources() -> dict[str, float]:
    """Leaves out the resources that Ray makes up for its placement groups and its own use."""
    resources = ray.cluster_resources()
    return {name: resources[name] for name in sorted(resources) if "_group_" not in name and "__" not in name}


def _format_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in resources.items() if name != "object_store_memory")
