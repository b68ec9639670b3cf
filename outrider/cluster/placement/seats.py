"""Reserving a place on the cluster for every worker. A seat outlasts its worker, and moves if its host is lost."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.cluster.placement.devices import assign_devices
from outrider.config import EngineConfig, Role
from outrider.errors import StartupError

_TOKEN_MEMORY = 1 << 20  # a bundle has to reserve something, and CPUs are not reserved unless the config says so
_POLL = 0.05  # seconds


class Seat(NamedTuple):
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
    config: EngineConfig, draft_has_weights: bool, may_use_gpus: bool, report: Callable[[str], object]
) -> dict[Role, list[list[Seat]]]:
    """For each replica of each role, the seats of its ranks, which are on one host."""
    deadline = time.monotonic() + config.placement_timeout
    counts: dict[Role, int] = {"target": config.data_parallel_size, "draft": config.draft_replicas * config.has_drafter}

    async def wait_for(missing: Callable[[], Sequence[object]]) -> None:
        while lacking := "; ".join(map(str, await asyncio.to_thread(missing))):
            if time.monotonic() > deadline:
                raise StartupError(
                    f"gave up after {config.placement_timeout:g} s (--placement-timeout): {lacking}; "
                    f"the cluster has {_listed(_offered()) or 'nothing'}"
                )
            report(f"waiting for resources: {lacking}")
            await asyncio.sleep(_POLL)

    if "auto" in (config.device, config.draft_device):  # which GPUs there are is known only once the hosts have joined
        await wait_for(lambda: _shortfall(config, counts))
    devices = assign_devices(config, int(_offered().get("GPU", 0)) * may_use_gpus, draft_has_weights)
    shares_a_gpu = 0 < devices.draft < 1
    claims = [_claim(config, "target", index, devices.ranks) for index in range(counts["target"])]
    claims += [_claim(config, "draft", i, [devices.draft]) for i in range(0 if shares_a_gpu else counts["draft"])]
    await wait_for(lambda: [claim for claim in claims if not claim.host])

    if shares_a_gpu:
        claims += [claim._replace(role="draft", shares=[devices.draft]) for claim in claims[: counts["draft"]]]
    sharers = Counter((claim.role, claim.host) for claim in claims for _ in claim.shares)
    seats: dict[Role, list[list[Seat]]] = {"target": [], "draft": []}
    for claim in claims:
        strategies = [PlacementGroupSchedulingStrategy(claim.group, rank) for rank in range(len(claim.shares))]
        count = max(1, sharers[claim.role, claim.host])
        seats[claim.role].append([Seat(*place, count) for place in zip(claim.shares, strategies, strict=True)])
    return seats


def _claim(config: EngineConfig, role: Role, index: int, shares: Sequence[float]) -> _Claim:
    gpus = [{"GPU": float(math.ceil(share))} if share else {} for share in shares]
    bundles = [{"memory": _TOKEN_MEMORY, **gpu} for gpu in gpus]
    bundles[0] |= config.resources(role)
    needs = sum(map(Counter, gpus), Counter(config.resources(role)))
    return _Claim(role, index, shares, needs, ray.util.placement_group(bundles, "STRICT_PACK"))


def _shortfall(config: EngineConfig, counts: Mapping[Role, int]) -> list[str]:
    offered = _offered()
    return [
        f"the {role} workers need {_listed({name: amount * count})}"
        for role, count in counts.items()
        for name, amount in config.resources(role).items()
        if offered.get(name, 0) < amount * count - 1e-6
    ]


def _offered() -> dict[str, float]:
    """Without those that Ray makes up for its placement groups and its own use."""
    resources = ray.cluster_resources()
    return {name: resources[name] for name in sorted(resources) if "_group_" not in name and "__" not in name}


def _listed(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in resources.items() if name != "object_store_memory")
