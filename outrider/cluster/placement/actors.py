"""Running workers as Ray actors in their placement slots. Ray starts and ends them, but carries no tokens."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from outrider.cluster.placement.ray_logs import ProcessError
from outrider.cluster.placement.slots import PlacementSlot
from outrider.cluster.placement.watch import ray_fault
from outrider.errors import OutriderError, StartupError, first_line
from outrider.wire.transport import Access, Endpoint

log = logging.getLogger(__name__)

_START_SECONDS = 600  # for an actor's answer, which may wait for imports on a busy host or for GPU kernels to compile
_RESTART_SECONDS = 120  # likewise, once those are cached and requests are waiting
_GCS_SECONDS = 10
_STALL_SECONDS = 600  # how long loading may go without progress


class WorkerActors:
    """One worker's processes, one for each rank. They have the methods of `workers.runtime.process.WorkerProcess`."""

    endpoint: Endpoint
    node_id: str  # Ray's id of the host that they are on

    def __init__(
        self, role: str, process: type, config: object, slots: Sequence[PlacementSlot], access: Access
    ) -> None:
        self.role = role
        self._class: Any = ray.remote(process)
        self._config, self._slots, self._access = config, slots, access
        self._timeout = _START_SECONDS
        self._spawn()

    async def fetch(self) -> None:
        """Wait for the processes, and for their host to have the checkpoint."""
        locations = await self._results([actor.__ray_call__.remote(_locate) for actor in self._actors])
        self._access, self.node_id = replace(self._access, host=locations[0].address), locations[0].node_id
        if len(gpus := [gpu for location in locations for gpu in location.gpus]) > 1:
            await self._results([actor.set_visible_gpus.remote(gpus, rank) for rank, actor in enumerate(self._actors)])
        await self._results([actor.fetch.remote() for actor in self._actors], timed=False)  # the hub has time-outs

    async def footprints(self) -> list[Any]:
        return await self._results([actor.footprint.remote() for actor in self._actors])

    async def serve(self, sizes: int | Sequence[int], on_progress: Callable[[float], object] = lambda _: None) -> None:
        self._sizes = sizes
        [meeting_file] = await self._results([self._actors[0].meeting_file.remote()])
        serving = [
            actor.serve.remote(sizes, rank, meeting_file, self._access) for rank, actor in enumerate(self._actors)
        ]
        loop = asyncio.get_running_loop()
        progress, progressed_at = 0.0, loop.time()
        while True:
            finished, loading = ray.wait(serving, num_returns=len(serving), timeout=0)
            await self._results(finished)  # raises at once for a rank that failed, since the others would wait for it
            if not loading:
                break
            slowest = min(await self._results([actor.progress.remote() for actor in self._actors]))
            if slowest > progress:
                progress, progressed_at = slowest, loop.time()
                on_progress(progress)
            elif loop.time() - progressed_at > _STALL_SECONDS:
                raise ProcessError(f"the {self.role} worker has stalled while loading")
            await asyncio.sleep(0.1)
        [self.endpoint] = await self._results(serving[:1])
        on_progress(1.0)

    async def serve_colocated(self, config: object) -> Endpoint:
        endpoint: Endpoint = (await self._results([self._actors[0].serve_colocated.remote(config, self._access)]))[0]
        return endpoint

    async def replace(self) -> None:
        if fault := await asyncio.to_thread(ray_fault, (), _GCS_SECONDS):
            raise StartupError(fault)
        self._timeout = _RESTART_SECONDS
        await asyncio.to_thread(self._respawn)  # these calls block, and the other workers are still serving
        await self.fetch()
        await self.serve(self._sizes)

    def _respawn(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._spawn()

    def _spawn(self) -> None:
        # No CPUs are reserved, so that the target and the drafter can take turns on the same cores.
        options = {"num_cpus": 0, "max_concurrency": 2}
        self._actors = [
            self._class.options(**options, num_gpus=slot.gpu_share, scheduling_strategy=slot.strategy).remote(
                self._config, slot.gpu_share > 0, slot.processes_on_host
            )
            for slot in self._slots
        ]

    async def _results(self, references: Sequence[Any], timed: bool = True) -> list[Any]:
        try:
            async with asyncio.timeout(self._timeout if timed else None):
                return [await reference for reference in references]
        except TimeoutError:
            raise ProcessError(f"the {self.role} worker did not answer within {self._timeout} s") from None
        except RayTaskError as error:
            if not isinstance(error.cause, OutriderError):  # nothing else keeps the traceback
                log.error("the %s worker failed:\n%s", self.role, error.traceback_str.strip())
            raise StartupError(f"cannot load the {self.role} model: {first_line(error.cause)}") from None
        except RayError as error:
            raise ProcessError(f"the {self.role} worker died while starting: {_cause_of_death(error)}") from None


def _cause_of_death(error: RayError) -> str:
    text = str(error).strip()
    if "connection error code 2" in text:  # Ray then spends a paragraph on guesses
        return "it crashed or was killed, perhaps for lack of memory"
    return text.splitlines()[-1]


class _Location(NamedTuple):
    address: str  # loopback, in a private Ray
    node_id: str
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them


def _locate(_: object) -> _Location:
    """Runs in an actor."""
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    return _Location(str(ray.util.get_node_ip_address()), ray.get_runtime_context().get_node_id(), gpus)
