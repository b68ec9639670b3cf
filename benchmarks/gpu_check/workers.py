"""Workers in plain subprocesses, for a host without Ray. The product starts its workers only through Ray.

Each runs a `WorkerProcess`, and takes its orders over a pipe. Tokens go over gRPC, as ever.
"""

import asyncio
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_check.profiles import PROFILES, Findings, Profile
from benchmarks.gpu_check.traffic import Calls, Traffic
from benchmarks.hosts import access
from outrider.errors import OutriderError, first_line
from outrider.kernels import transfer
from outrider.wire.transport import Endpoint
from outrider.wire.worker_pb2 import ProposeRequest, VerifyRequest
from outrider.workers.assembly import CacheSizes, WorkerConfig
from outrider.workers.draft import DraftWorker
from outrider.workers.runtime.memory import Footprint
from outrider.workers.runtime.process import WorkerProcess
from outrider.workers.target import TargetWorker

_shared_access = cache(access)  # a head presents its own secret to the target whose hidden states it takes


class Counters(NamedTuple):
    steady_calls: Calls  # those in which every sequence simply decodes
    peak_gpu_bytes: int


class SubprocessWorker:
    """A `LoadableWorker` of one rank."""

    endpoint: Endpoint
    child_module = __name__  # which the subprocess runs

    def __init__(self, config: WorkerConfig, gpu: bool) -> None:
        self.role: str = config.role
        self._config, self._gpu, self._access = config, gpu, _shared_access()
        self._one_order = threading.Lock()
        self._spawn()

    async def fetch(self) -> None:
        await asyncio.to_thread(self._order, "start", self._config, self._gpu)

    async def footprints(self) -> Sequence[Footprint]:
        return [await asyncio.to_thread(self._order, "delegate", "footprint")]

    async def serve(self, sizes: CacheSizes, on_progress: Callable[[float], object] = lambda _: None) -> None:
        self._sizes = sizes
        self.endpoint = await asyncio.to_thread(self._order, "delegate", "serve", sizes, 0, "", self._access)
        on_progress(1.0)

    async def serve_colocated(self, config: WorkerConfig) -> Endpoint:
        endpoint: Endpoint = await asyncio.to_thread(self._order, "delegate", "serve_colocated", config, self._access)
        return endpoint

    async def replace(self) -> None:
        self.kill()
        self._spawn()
        await self.fetch()
        await self.serve(self._sizes)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    # These three block the event loop on purpose: no round starts meanwhile.

    def counters(self) -> Counters:
        return Counters(*self._order("counters"))

    def start_profile(self, kind: str) -> None:
        self._order("start_profile", kind)

    def finish_profile(self) -> tuple[Findings, Calls]:
        """Also returns the calls that the profile covers."""
        findings, calls = self._order("finish_profile")
        return findings, calls

    def _spawn(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-m", self.child_module, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def _order(self, method: str, *arguments: object) -> Any:
        with self._one_order:
            try:
                self._pipe.send((method, arguments))
                failure, result = self._pipe.recv()
            except (EOFError, OSError):
                raise OutriderError(f"the {self.role} worker died with status {self._process.wait()}") from None
        if failure:
            raise OutriderError(f"the {self.role} worker failed: {failure}")
        return result


class Child:
    """Orders run on the main thread."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[object]]] = queue.SimpleQueue()

    def serve_orders(self) -> None:
        threading.Thread(target=self._take_orders, daemon=True).start()
        while True:
            job, future = self._jobs.get()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def start(self, config: WorkerConfig, gpu: bool) -> None:
        self._process = WorkerProcess(config, gpu, 1)
        self._process.fetch()

    def delegate(self, method: str, *arguments: object) -> object:
        return getattr(self._process, method)(*arguments)

    def _on_main_thread(self, job: Callable[[], object]) -> object:
        future: Future[object] = Future()
        self._jobs.put((job, future))
        return future.result()

    def _take_orders(self) -> None:
        try:
            while True:
                method, arguments = self._pipe.recv()
                try:
                    reply = None, self._on_main_thread(partial(getattr(self, method), *arguments))
                except Exception as error:
                    traceback.print_exc()
                    self._pipe.send((f"{type(error).__name__}: {first_line(error)}", None))
                else:
                    self._pipe.send(reply)
        except EOFError:  # the parent has gone
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)


class _MeasuredChild(Child):
    """During a profile the worker's calls move from their stream's thread to the main one, which the profiler sees."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(pipe)
        self._profile: Profile | None = None
        self._steady_calls, self._profiled_calls = Calls(), Calls()
        self._events = Counter[str]()  # of the current call, by the fields of `Traffic`
        self._unprofiled_call = threading.Lock()

    def run(self) -> None:
        self._measure_calls(TargetWorker, "verify")
        self._measure_calls(DraftWorker, "propose")
        wrap(transfer, "wait", partial(self._count, "waits"))
        wrap(transfer, "_staged", partial(self._count, "uploads"))
        wrap(transfer, "download", partial(self._count, "downloads"))
        wrap(torch.cuda.CUDAGraph, "replay", partial(self._count, "graph_replays"))
        self.serve_orders()

    def start(self, config: WorkerConfig, gpu: bool) -> None:
        super().start(config, gpu)
        if not gpu:  # so that the host takes the same path as with a GPU
            self._process._kernels.queues_work = True

    def counters(self) -> tuple[Calls, int]:
        return self._steady_calls.copy(), torch.cuda.max_memory_reserved()

    def start_profile(self, kind: str) -> None:
        with self._unprofiled_call:  # a call that is under way would be seen only in part
            self._profile, self._profiled_calls = PROFILES[kind](), Calls()

    def finish_profile(self) -> tuple[Findings, Calls]:
        profile, self._profile = self._profile, None
        assert profile
        return profile.finish(), self._profiled_calls.copy()

    def _measure_calls(self, owner: type, name: str) -> None:
        method = getattr(owner, name)
        setattr(owner, name, lambda worker, request: self._call(partial(method, worker, request), request))

    def _call(self, work: Callable[[], object], request: VerifyRequest | ProposeRequest) -> object:
        counted = partial(self._counted, work, request)
        with self._unprofiled_call:
            if not self._profile:
                return counted()
        return self._on_main_thread(counted)

    def _counted(self, work: Callable[[], object], request: VerifyRequest | ProposeRequest) -> object:
        self._events.clear()
        reply = self._profile.run(work) if self._profile else work()
        traffic = Traffic(**self._events)
        if self._profile:
            self._profiled_calls[traffic] += 1
        if traffic.waits and not request.tasks:  # without a wait, all its sequences had ended
            self._steady_calls[traffic] += 1
        return reply

    def _count(self, event: str, work: Callable[[], object]) -> object:
        self._events[event] += 1
        return work()


def wrap(owner: object, name: str, around: Callable[[Callable[[], object]], object]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: around(partial(method, *arguments)))


if __name__ == "__main__":
    _MeasuredChild(Connection(int(sys.argv[1]))).run()
