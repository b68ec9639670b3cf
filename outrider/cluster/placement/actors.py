"""Placing workers on a running Ray. Ray starts and ends them; no token travels through it."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.cluster.placement.devices import Devices
from outrider.errors import StartupError, first_line

_START_SECONDS = 120  # until an actor first answers
_STALL_SECONDS = 600  # that loading may go without progress
_TOKEN_MEMORY = 1 << 20  # a bundle has to reserve something, and CPUs are not reserved


class Seat(NamedTuple):
    gpu_share: float
    strategy: Any = "DEFAULT"


def gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


async def reserve(devices: Devices) -> tuple[list[Seat], Seat]:
    """Seats for the target's ranks, all on one host or none at all, and for the drafter."""
    bundles = [{"GPU": float(math.ceil(share)), "memory": _TOKEN_MEMORY} for share in devices.ranks]
    group = ray.util.placement_group(
        [{name: n for name, n in bundle.items() if n} for bundle in bundles], "STRICT_PACK"
    )
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _START_SECONDS
    while not await asyncio.to_thread(group.wait, 1):
        if loop.time() > deadline:
            raise StartupError(
                f"no host had room for {len(bundles)} ranks with {bundles[0]} each within {_START_SECONDS} s"
            )
    seats = [Seat(share, PlacementGroupSchedulingStrategy(group, rank)) for rank, share in enumerate(devices.ranks)]
    return seats, Seat(devices.draft, seats[0].strategy) if 0 < devices.draft < 1 else Seat(devices.draft)


class WorkerActors:
    """One worker's processes, a rank each, which have the methods of `workers.process.WorkerProcess`."""

    def __init__(self, role: str, process: type, config: object, seats: Sequence[Seat]) -> None:
        self.role = role
        self.address = ""
        self._class: Any = ray.remote(process)
        self._config, self._seats = config, seats
        self._spawn()

    async def footprints(self) -> list[Any]:
        return await self._results([actor.footprint.remote() for actor in self._actors])

    async def serve(self, pages: int, on_progress: Callable[[float], object] = lambda _: None) -> None:
        self._pages = pages
        [meeting_file] = await self._results([self._actors[0].meeting_file.remote()])
        serving = [actor.serve.remote(pages, rank, meeting_file) for rank, actor in enumerate(self._actors)]
        loop = asyncio.get_running_loop()
        progress, moved = 0.0, loop.time()
        # A rank that fails is reported at once, since the others would go on waiting for it.
        while len(await self._results(ray.wait(serving, num_returns=len(serving), timeout=0)[0])) < len(serving):
            if (now := min(await self._results([actor.progress.remote() for actor in self._actors]))) > progress:
                progress, moved = now, loop.time()
                on_progress(progress)
            elif loop.time() - moved > _STALL_SECONDS:
                raise StartupError(f"the {self.role} worker has stalled while loading")
            await asyncio.sleep(0.1)
        [self.address] = await self._results(serving[:1])
        on_progress(1.0)

    async def lodge(self, config: object) -> str:
        [address] = await self._results([self._actors[0].lodge.remote(config)])
        return str(address)

    async def replace(self) -> None:
        if not any(node["Alive"] for node in ray.nodes()):
            raise StartupError("Ray has died")
        for actor in self._actors:
            ray.kill(actor)
        self._spawn()
        await self.serve(self._pages)

    def _spawn(self) -> None:
        # With CPUs reserved, two workers could not take turns on all the cores.
        options = {"num_cpus": 0, "max_concurrency": 2}
        self._actors = [
            self._class.options(**options, num_gpus=share, scheduling_strategy=strategy).remote(self._config, share > 0)
            for share, strategy in self._seats
        ]

    async def _results(self, references: Sequence[Any]) -> list[Any]:
        try:
            async with asyncio.timeout(_START_SECONDS):
                return [await reference for reference in references]
        except TimeoutError:
            raise StartupError(f"the {self.role} worker did not answer within {_START_SECONDS} s") from None
        except RayTaskError as error:
            raise StartupError(f"cannot load the {self.role} model: {first_line(error.cause)}") from None
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise StartupError(f"the {self.role} worker died while starting: {cause}") from None


class Lodger:
    """A worker with no model, which is not worth a process and so lives in another's."""

    def __init__(self, host: WorkerActors, config: object) -> None:
        self.address = ""
        self._host, self._config = host, config

    async def replace(self) -> None:
        self.address = await self._host.lodge(self._config)
