"""The coordinator's connection to one worker: deadlines, liveness, and a new epoch after any failure."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import grpc

from outrider.cluster.call_stream import CallStream, PendingCall, UnsentError, WorkerError
from outrider.config import Role
from outrider.errors import first_line
from outrider.wire import worker_pb2 as wire
from outrider.wire.transport import Endpoint, bearer
from outrider.wire.worker_pb2_grpc import DraftWorkerStub, TargetWorkerStub, WorkerStub

log = logging.getLogger(__name__)
Reply = TypeVar("Reply")

_FAILURES_UNTIL_REPLACED = 4  # one bad request cannot cause so many in a row, so the process is at fault
_GRAMMAR_LOADS = 2  # at once, so that a worker has threads left for calls and pings
_CALLS_UNTIL_TRUSTED = 1000  # without a bad answer, after which a drafter's earlier ones are forgotten
_LONGEST_RETRY = 30  # seconds to wait after a failed restart
_LONGEST_BACK_OFF = 300  # seconds to leave a drafter out after a bad answer
_NO_ANSWER = {
    grpc.StatusCode.UNAVAILABLE: "it has died or cannot be reached",
    grpc.StatusCode.DEADLINE_EXCEEDED: "it did not answer in time",
}


class WorkerHost(Protocol):
    """Whatever runs a worker's process."""

    endpoint: Endpoint

    async def replace(self) -> None:
        """End the worker, and start another at a new `endpoint`."""


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    call: float = 300.0  # a chunk of prefill on the reference kernels can take minutes
    stall: float = 30.0  # that a call may go without finishing a layer
    ping: float = 10.0
    ping_interval: float = 1.0
    retry: float = 0.2


class WorkerClient:
    def __init__(
        self, role: Role, index: int, host: WorkerHost, deadlines: Deadlines, max_reply_bytes: int = -1
    ) -> None:
        self.role, self.index, self.name = role, index, f"{role} worker {index}"
        self.restarts = 0
        self.failed_restarts = 0  # since it was last ready
        self.listeners: list[Callable[[], None]] = []  # told when it fails, and after each attempt at recovery
        self.epoch = 0
        self.info = wire.ResetReply()
        self.ready = False
        self.failure = "it is not connected"  # why it is not ready; this is public, so it quotes no request or address
        self._host = host
        self._stream: CallStream[Any] | None = None  # of this epoch, from its first call on
        self._failures = 0  # of calls, in a row
        self._bad_answers = 0  # from a drafter; a good answer does not reset this count
        self._calls_since_bad_answer = 0
        self._back_off = 0.0  # seconds, before the next attempt at recovery
        self._deadlines, self._max_reply_bytes = deadlines, max_reply_bytes
        self._failed = asyncio.Event()
        self._grammar_loads = asyncio.Semaphore(_GRAMMAR_LOADS)

    @property
    def endpoint(self) -> Endpoint:
        return self._host.endpoint

    async def connect(self) -> None:
        """Begin a new epoch, in which the worker holds nothing."""
        self._channel = self._host.endpoint.channel(self._max_reply_bytes)
        self._secret = bearer(self._host.endpoint.secret)
        self._control = WorkerStub(self._channel)
        self._target, self._drafter = TargetWorkerStub(self._channel), DraftWorkerStub(self._channel)
        self.epoch, self._stream = self.epoch + 1, None
        self.info = await self._control.Reset(
            wire.ResetRequest(epoch=self.epoch), timeout=self._deadlines.ping, metadata=self._secret
        )
        self._failed.clear()
        self.ready = True

    async def close(self) -> None:
        self.ready = False
        await self._channel.close()

    async def verify(self, request: wire.VerifyRequest, ping_first: bool = False) -> PendingCall[wire.VerifyReply]:
        """Returns once the call has been sent."""
        if ping_first and self.ready:
            with contextlib.suppress(WorkerError):
                await self._ping()
        return await self._send(request, self._target.VerifyStream)

    async def propose(self, request: wire.ProposeRequest) -> wire.ProposeReply:
        call: PendingCall[wire.ProposeReply] = await self._send(request, self._drafter.ProposeStream)
        return await call.reply()

    async def load_grammar(self, grammar: wire.Grammar) -> None:
        """This only saves a later call time, so a failure is left for that call, or for a ping, to find."""
        async with self._grammar_loads:
            if self.ready:
                call = self._control.LoadGrammar(grammar, timeout=self._deadlines.ping, metadata=self._secret)
                await call.code()

    def fail(self, reason: str, details: str = "") -> None:
        """Take the worker out of service until it has been reset. The details go only to the log."""
        if self.ready:
            log.warning("%s failed: %s%s", self.name, reason, details and f": {details}")
            self.ready, self.failure = False, reason
            self._failed.set()
            self._notify_listeners()

    def reject(self, reason: str, details: str = "") -> None:
        """Fail a worker whose answer was bad. A drafter is left out twice as long each time, and then replaced."""
        # A target is not left out, because requests wait for it and may have caused its errors.
        if self.ready and self.role == "draft":
            self._bad_answers, self._calls_since_bad_answer = self._bad_answers + 1, 0
            self._back_off = min(self._deadlines.retry * 2 ** min(self._bad_answers - 1, 16), _LONGEST_BACK_OFF)
        self.fail(reason, details)

    async def supervise(self) -> None:
        """Ping the worker, and recover it after each failure, until cancelled."""
        while True:
            await self._watch()
            while not self.ready:
                await self._channel.close()  # which ends any call that still waits for a frozen worker
                retry = min(self._deadlines.retry * 2 ** min(self.failed_restarts, 16), _LONGEST_RETRY)
                await asyncio.sleep(max(retry, self._back_off))
                self._back_off = 0.0
                await self._recover()

    async def _watch(self) -> None:
        """Returns when the worker has failed: it does not answer pings, or a call has stalled or is overdue."""
        progress, moved = 0, time.monotonic()
        while self.ready:
            with contextlib.suppress(WorkerError):
                reply = await self._ping()
                if reply.progress != progress:
                    progress, moved = reply.progress, time.monotonic()
                if started := self._stream and self._stream.busy_since:
                    if time.monotonic() - started > self._deadlines.call:
                        self.fail(_NO_ANSWER[grpc.StatusCode.DEADLINE_EXCEEDED])
                    elif time.monotonic() - max(moved, started) > self._deadlines.stall:
                        self.fail(f"a call has made no progress for {self._deadlines.stall:g} s")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._deadlines.ping_interval):
                    await self._failed.wait()

    async def _ping(self) -> wire.PingReply:
        return await self._reply(
            self._control.Ping(wire.PingRequest(), timeout=self._deadlines.ping, metadata=self._secret)
        )

    async def _recover(self) -> None:
        """Reset the worker, or replace its process if that fails or it has failed too often."""
        try:
            if max(self._failures, self._bad_answers) < _FAILURES_UNTIL_REPLACED:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await self.connect()
            if not self.ready:
                await self._channel.close()
                await self._host.replace()
                self._failures = 0
                await self.connect()
            log.warning("%s is back", self.name)
            self.restarts, self.failed_restarts = self.restarts + 1, 0
        except Exception as error:
            log.error("cannot restart %s: %s", self.name, first_line(error))
            self.failed_restarts += 1
            self.failure = "it could not be restarted"
        self._notify_listeners()

    def _notify_listeners(self) -> None:
        for listener in self.listeners:
            listener()

    async def _send(
        self, request: wire.VerifyRequest | wire.ProposeRequest, open_stream: Callable[..., Any]
    ) -> PendingCall[Any]:
        if not self.ready or request.call.epoch != self.epoch:
            unsent: PendingCall[Any] = PendingCall()
            unsent.settle(UnsentError(f"epoch {request.call.epoch} of {self.name} is over"))
            return unsent
        if not self._stream:
            self._failures += 1  # until a call succeeds, since only a failure ends a stream
            self._stream = CallStream(open_stream(metadata=self._secret), self._reply, self._count_reply)
        return await self._stream.send(request)

    def _count_reply(self) -> None:
        self._failures = 1  # the one that will end this stream
        self._calls_since_bad_answer += 1
        if self._calls_since_bad_answer >= _CALLS_UNTIL_TRUSTED:
            self._bad_answers = 0

    async def _reply(self, call: Awaitable[Reply]) -> Reply:
        try:
            if (reply := await call) is not None and reply is not grpc.aio.EOF:
                return reply
            self.reject(reason := "its reply could not be parsed")
        except grpc.aio.AioRpcError as error:
            reason = f"{error.code().name}: {error.details()}"
            if no_answer := _NO_ANSWER.get(error.code()):
                self.fail(no_answer, reason)
            else:
                is_large = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                self.reject("its reply was too large" if is_large else "a call failed", reason)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            reason = "it stopped answering"  # gRPC reports a closed channel as a cancellation
        raise WorkerError(reason)
