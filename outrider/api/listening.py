"""The listening socket and the request size limit that HTTP and gRPC share."""

import os
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from outrider.errors import StartupError
from outrider.wire.transport import host_and_port

MAX_REQUEST_BYTES = 16 << 20


class Listener(NamedTuple):
    host: str
    port: int
    drain: Callable[[], Awaitable[None]]  # returns once clients have received all their replies


def listening_socket(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family)
    except OSError as error:
        reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartupError(f"cannot listen on {host_and_port(host, port)} ({flag}): {reason}") from error
    # asyncio turns off Nagle's algorithm only on sockets that name their protocol.
    return socket.socket(family, kind, protocol, bound.detach())
