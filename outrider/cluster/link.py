"""The coordinator's connection to one worker: deadlines, liveness, and a new epoch after any failure."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import grpc

from outrider.errors import OutriderError, first_line
from outrider.wire import worker_pb2 as wire
from outrider.wire.transport import CHANNEL_OPTIONS
from outrider.wire.worker_pb2_grpc import DraftWorkerStub, TargetWorkerStub, WorkerStub

log = logging.getLogger(__name__)
Reply = TypeVar("Reply")


class WorkerError(Exception):
    """A call failed, and what the worker holds is now unknown."""


class WorkerHost(Protocol):
    """Whatever runs a worker's process."""

    address: str

    async def replace(self) -> None:
        """End the worker, and start another at a new `address`."""


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    call: float = 300.0  # a chunk of prefill on the reference kernels can take minutes
    stall: float = 30.0  # that a call may go without finishing a layer
    ping: float = 10.0
    ping_interval: float = 1.0
    retry: float = 0.2
    attempts: int = 3  # at restarting the target


class WorkerLink:
    def __init__(self, role: str, host: WorkerHost, deadlines: Deadlines) -> None:
        self.role = role
        self.epoch = 0
        self.info = wire.ResetReply()
        self.ready = False
        self._host = host
        self._call_started: float | None = None
        self._deadlines = deadlines
        self._failed = asyncio.Event()
        self._attempted = asyncio.Event()

    async def connect(self) -> None:
        """Begin a new epoch, in which the worker holds nothing."""
        self._channel = grpc.aio.insecure_channel(self._host.address, CHANNEL_OPTIONS)
        self._control = WorkerStub(self._channel)
        self._target, self._drafter = TargetWorkerStub(self._channel), DraftWorkerStub(self._channel)
        self.epoch += 1
        self.info = await self._control.Reset(wire.ResetRequest(epoch=self.epoch), timeout=self._deadlines.ping)
        self._failed.clear()
        self.ready = True

    async def close(self) -> None:
        self.ready = False
        await self._channel.close()

    async def verify(self, request: wire.VerifyRequest) -> wire.VerifyReply:
        self._check(request.call)
        return await self._work(self._target.Verify(request, timeout=self._deadlines.call))

    async def propose(self, request: wire.ProposeRequest) -> wire.ProposeReply:
        self._check(request.call)
        return await self._work(self._drafter.Propose(request, timeout=self._deadlines.call))

    def fail(self, reason: str) -> None:
        if self.ready:
            log.warning("the %s worker failed: %s", self.role, reason)
            self.ready = False
            self._attempted.clear()
            self._failed.set()

    async def recovered(self) -> bool:
        """Wait out an attempt at recovery, if one is due, and say whether the worker is ready."""
        if not self.ready:
            self._attempted.clear()
            await self._attempted.wait()
        return self.ready

    async def supervise(self) -> None:
        """Runs for as long as the link is open."""
        while True:
            await self._watch()
            for attempt in itertools.count():
                if self.ready:
                    break
                if self.role == "target" and attempt == self._deadlines.attempts:  # better to exit, and be restarted
                    raise OutriderError(f"giving up: the target worker failed to restart {attempt} times")
                await self._channel.close()  # which ends any call that still waits for a frozen worker
                await asyncio.sleep(min(self._deadlines.retry * 2 ** min(attempt, 16), 30))
                await self._recover()
                self._attempted.set()

    async def _watch(self) -> None:
        progress, moved = 0, time.monotonic()
        while self.ready:
            with contextlib.suppress(WorkerError):
                reply = await self._reply(self._control.Ping(wire.PingRequest(), timeout=self._deadlines.ping))
                if reply.progress != progress:
                    progress, moved = reply.progress, time.monotonic()
                elif self._call_started and time.monotonic() - max(moved, self._call_started) > self._deadlines.stall:
                    self.fail(f"a call has made no progress for {self._deadlines.stall:g} s")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._deadlines.ping_interval):
                    await self._failed.wait()

    async def _recover(self) -> None:
        try:
            try:
                await self.connect()
            except grpc.aio.AioRpcError:
                await self._channel.close()
                await self._host.replace()
                await self.connect()
            log.warning("the %s worker is back", self.role)
        except Exception as error:
            log.error("cannot restart the %s worker: %s", self.role, first_line(error))

    def _check(self, call: wire.Call) -> None:
        if not self.ready or call.epoch != self.epoch:
            raise WorkerError(f"epoch {call.epoch} of the {self.role} worker is over")

    async def _work(self, call: Awaitable[Reply]) -> Reply:
        self._call_started = time.monotonic()
        try:
            return await self._reply(call)
        finally:
            self._call_started = None

    async def _reply(self, call: Awaitable[Reply]) -> Reply:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            reason = f"{error.code().name}: {error.details()}"
            self.fail(reason)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            reason = "it stopped answering"  # gRPC reports a closed channel as a cancellation
        raise WorkerError(reason)
