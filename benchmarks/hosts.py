"""Workers behind real gRPC, without Ray."""

import contextlib
import multiprocessing
import secrets
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from outrider.wire.transport import Access, Endpoint


class Host:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    async def replace(self) -> None:
        raise SystemExit("a worker has failed")


def access() -> Access:
    return Access(secrets.token_hex(32))


@contextlib.contextmanager
def in_a_process(serve: Callable[..., tuple[object, Endpoint]], *arguments: object) -> Iterator[Endpoint]:
    """`serve` starts a worker's server, and returns what keeps it alive."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, serve, arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()


def _serve(parent: Connection, serve: Callable[..., tuple[object, Endpoint]], arguments: Any) -> None:
    _server, endpoint = serve(*arguments)
    parent.send(endpoint)
    parent.poll(None)
