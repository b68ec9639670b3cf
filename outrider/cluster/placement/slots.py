"""Reserving a place on the cluster for every worker. A seat outlasts its worker, and moves if its host is lost."""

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

_TOKEN_MEMORY = 1 << 20  # a bundle has to reserve something, and CPUs are not reserved unless the config says so
_POLL = 0.05  # seconds
_USUAL_SECONDS = 2  # within which Ray places what it has room for


class PlacementSlot(NamedTuple):
    """For one process."""

    gpu_share: float
    strategy: Any
    sharers: int  # the seats of its role on the same host, itself included


class _Claim(NamedTuple):
    role: Role
    number: int
    shares: Sequence[float]  # of a GPU, for each rank
    needs: Mapping[str, float]  # in all
    group: Any

    @property
    def host(self) -> str | None:
        table = ray.util.placement_group_table(self.group)
        return table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None

    def __str__(self) -> str:
        return f"{self.role} worker {self.number} needs a host with {_listed(self.needs) or 'some memory'}"


async def reserve(
    config: EngineConfig,
    draft_has_weights: bool,
    gpu_obstacle: Callable[[], str | None],
    report: Callable[[str], object],
) -> dict[Role, list[list[PlacementSlot]]]:
    """For each replica of each role, the seats of its ranks, which are on one host.

    `gpu_obstacle` says why the GPUs that Ray has found cannot be used, if they cannot.
    """
    started = time.monotonic()
    counts: dict[Role, int] = {"target": config.data_parallel_size, "draft": config.draft_replicas * config.has_drafter}

    async def wait_for(claims: Sequence[_Claim]) -> None:
        while lacking := await asyncio.to_thread(lambda: "; ".join(str(claim) for claim in claims if not claim.host)):
            if time.monotonic() - started > config.placement_timeout:
                raise StartupError(
                    f"gave up after {config.placement_timeout:g} s (--placement-timeout): {lacking}; "
                    f"the cluster has {_listed(_offered()) or 'nothing'}"
                )
            if time.monotonic() - started > _USUAL_SECONDS:
                report(f"waiting for resources: {lacking}")
            await asyncio.sleep(_POLL)

    if "auto" in (config.device, config.draft_device):  # it goes by the GPUs of hosts that may have yet to join
        trials = [_claim(config, r, i, [0]) for r, count in counts.items() for i in range(count) if config.resources(r)]
        await wait_for(trials)
        for claim in trials:
            ray.util.remove_placement_group(claim.group)
    has_gpus = _gpus(config, counts) > 0
    may_use_gpus = has_gpus and await asyncio.to_thread(can_use_gpus, config, draft_has_weights, gpu_obstacle)
    gpus_by_role = {role: _gpus(config, [role]) * may_use_gpus for role in counts}
    devices = assign_devices(config, _gpus(config, counts) * may_use_gpus, draft_has_weights, gpus_by_role)
    shares_a_gpu = 0 < devices.draft < 1
    shares: dict[Role, Sequence[float]] = {"target": devices.ranks}
    if not shares_a_gpu:
        shares["draft"] = [devices.draft]
    claims: list[_Claim] = []
    for is_placed in (True, False):  # a role that can go anywhere must not take the only place of one that cannot
        roles = [role for role in shares if bool(config.resources(role)) == is_placed]
        claims += [_claim(config, role, index, shares[role]) for role in roles for index in range(counts[role])]
        await wait_for(claims)

    if shares_a_gpu:
        claims += [claim._replace(role="draft", shares=[devices.draft]) for claim in claims[: counts["draft"]]]
    sharers = Counter((claim.role, claim.host) for claim in claims for _ in claim.shares)
    seats: dict[Role, list[list[PlacementSlot]]] = {"target": [], "draft": []}
    for claim in claims:
        strategies = [PlacementGroupSchedulingStrategy(claim.group, rank) for rank in range(len(claim.shares))]
        count = max(1, sharers[claim.role, claim.host])
        seats[claim.role].append([PlacementSlot(*place, count) for place in zip(claim.shares, strategies, strict=True)])
    return seats


def _claim(config: EngineConfig, role: Role, index: int, shares: Sequence[float]) -> _Claim:
    gpus = [{"GPU": float(math.ceil(share))} if share else {} for share in shares]
    bundles = [{"memory": _TOKEN_MEMORY, **gpu} for gpu in gpus]
    bundles[0] |= config.resources(role)
    needs = sum(map(Counter, gpus), Counter(config.resources(role)))
    return _Claim(role, index, shares, needs, ray.util.placement_group(bundles, "STRICT_PACK"))


def _gpus(config: EngineConfig, roles: Iterable[Role]) -> int:
    """On the hosts that fit any of these roles."""
    hosts = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return int(sum(h.get("GPU", 0) for h in hosts if any(h.keys() >= config.resources(r).keys() for r in roles)))


def _offered() -> dict[str, float]:
    """Without those that Ray makes up for its placement groups and its own use."""
    resources = ray.cluster_resources()
    return {name: resources[name] for name in sorted(resources) if "_group_" not in name and "__" not in name}


def _listed(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in resources.items() if name != "object_store_memory")
