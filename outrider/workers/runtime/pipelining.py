"""Serving a stream of verify calls so that the device never waits for gRPC.

Requests are read, and replies written, by other threads while the device works.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from outrider.wire.worker_pb2 import VerifyReply, VerifyRequest

Verify = Callable[[VerifyRequest, Callable[[], None]], VerifyReply]
"""It calls its second argument once the call's pass is queued, unless there is none."""


def pipelined(requests: Iterator[VerifyRequest], verify: Verify) -> Iterator[VerifyReply]:
    """Raises whatever `verify` does, after the replies to the calls before."""
    inbox: queue.SimpleQueue[VerifyRequest | None] = queue.SimpleQueue()
    outbox: queue.SimpleQueue[VerifyReply | Exception | None] = queue.SimpleQueue()
    for work, arguments in ((_read, (requests, inbox)), (_compute, (inbox, verify, outbox))):
        threading.Thread(target=work, args=arguments, daemon=True).start()
    while (result := outbox.get()) is not None:
        if isinstance(result, Exception):
            raise result
        yield result


def _read(requests: Iterator[VerifyRequest], inbox: "queue.SimpleQueue[VerifyRequest | None]") -> None:
    with contextlib.suppress(grpc.RpcError):  # the coordinator has closed the stream
        for request in requests:
            inbox.put(request)
    inbox.put(None)


def _compute(
    inbox: "queue.SimpleQueue[VerifyRequest | None]",
    verify: Verify,
    outbox: "queue.SimpleQueue[VerifyReply | Exception | None]",
) -> None:
    held: list[VerifyReply] = []  # the last reply, until the next pass is on the device

    def release() -> None:
        if held:
            outbox.put(held.pop())

    ending = None
    try:
        while (request := inbox.get()) is not None:
            if request.tasks:  # a prefill takes long to launch
                release()
            reply = verify(request, release)
            release()
            held.append(reply)
            if inbox.empty():
                release()
    except Exception as error:
        ending = error
    release()
    outbox.put(ending)
