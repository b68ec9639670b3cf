"""Placing workers on a running Ray. Ray starts and ends them; no token travels through it."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from outrider.errors import StartupError, first_line

_START_SECONDS = 120  # until an actor first answers
_STALL_SECONDS = 600  # that loading may go without progress


def gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def gpu_shares(available: int, workers: int) -> Sequence[float]:
    """A GPU each if there are enough, or else equal parts of one."""
    return [1 if available >= workers else min(available, 1) / workers] * workers


class WorkerActor:
    """One worker's process, which has the methods of `workers.process.WorkerProcess`."""

    def __init__(self, role: str, process: type, config: object, gpu_share: float) -> None:
        self.role = role
        self.address = ""
        # With CPUs reserved, two workers could not take turns on all the cores.
        actors: Any = ray.remote(process).options(num_cpus=0, num_gpus=gpu_share, max_concurrency=2)
        self._spawn = partial(actors.remote, config, gpu_share > 0)
        self._actor: Any = self._spawn()

    async def footprint(self) -> Any:
        return await self._result(self._actor.footprint.remote())

    async def serve(self, pages: int, on_progress: Callable[[float], object] = lambda _: None) -> None:
        self._pages = pages
        serving = self._actor.serve.remote(pages)
        loop = asyncio.get_running_loop()
        progress, moved = 0.0, loop.time()
        while not ray.wait([serving], timeout=0)[0]:
            if (now := await self._result(self._actor.progress.remote())) > progress:
                progress, moved = now, loop.time()
                on_progress(progress)
            elif loop.time() - moved > _STALL_SECONDS:
                raise StartupError(f"the {self.role} worker has stalled while loading")
            await asyncio.sleep(0.1)
        self.address = await self._result(serving)
        on_progress(1.0)

    async def host(self, config: object) -> str:
        return str(await self._result(self._actor.host.remote(config, 0)))

    async def replace(self) -> None:
        if not any(node["Alive"] for node in ray.nodes()):
            raise StartupError("Ray has died")
        ray.kill(self._actor)
        self._actor = self._spawn()
        await self.serve(self._pages)

    async def _result(self, reference: Any) -> Any:
        try:
            async with asyncio.timeout(_START_SECONDS):
                return await reference
        except TimeoutError:
            raise StartupError(f"the {self.role} worker did not answer within {_START_SECONDS} s") from None
        except RayTaskError as error:
            raise StartupError(f"cannot load the {self.role} model: {first_line(error.cause)}") from None
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise StartupError(f"the {self.role} worker died while starting: {cause}") from None


class Lodger:
    """A worker with no model, which is not worth a process and so lives in another's."""

    def __init__(self, actor: WorkerActor, config: object) -> None:
        self.address = ""
        self._actor, self._config = actor, config

    async def replace(self) -> None:
        self.address = await self._actor.host(self._config)
