"""A standing gRPC stream of calls to one worker, whose replies come in order."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc

Reply = TypeVar("Reply")


class WorkerError(Exception):
    """A call failed, and what the worker holds is now unknown."""


class UnsentError(WorkerError):
    """The worker had failed before the call, whose requests are therefore not to blame."""


class PendingCall(Generic[Reply]):
    def __init__(self) -> None:
        self.started = time.monotonic()  # when it was sent, or else when the call before it was answered
        self.ended = 0.0
        self.settled: asyncio.Future[Reply | WorkerError] = asyncio.get_running_loop().create_future()

    async def reply(self) -> Reply:
        if isinstance(result := await self.settled, WorkerError):
            raise result
        return result

    def settle(self, result: Reply | WorkerError) -> None:
        self.ended = time.monotonic()
        if not self.settled.done():  # it is cancelled when the server stops
            self.settled.set_result(result)


class CallStream(Generic[Reply]):
    def __init__(
        self,
        stream: "grpc.aio.StreamStreamCall[Any, Reply]",
        checked: Callable[[Awaitable[Any]], Awaitable[Reply]],
        on_reply: Callable[[], None],
    ) -> None:
        """`checked` awaits a read, and turns any failure into a `WorkerError`."""
        self._stream, self._checked, self._on_reply = stream, checked, on_reply
        self._pending: deque[PendingCall[Reply]] = deque()
        self._reader = asyncio.create_task(self._read())

    @property
    def busy_since(self) -> float | None:
        """When the worker began the call that it is on."""
        return self._pending[0].started if self._pending else None

    async def send(self, request: object) -> PendingCall[Reply]:
        """Only one task may send."""
        call: PendingCall[Reply] = PendingCall()
        self._pending.append(call)
        try:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader reports these
                await self._stream.write(request)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        return call

    async def _read(self) -> None:
        try:
            while True:
                reply = await self._checked(self._stream.read())
                if self._pending:  # a reply to no call is ignored
                    (call := self._pending.popleft()).settle(reply)
                    self._on_reply()
                    if self._pending:
                        self._pending[0].started = call.ended
        except WorkerError as error:
            self._stream.cancel()
            while self._pending:
                self._pending.popleft().settle(error)
