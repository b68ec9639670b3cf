"""Keeping a private Ray's start from waiting for its two agents, of which Outrider needs nothing.

A raylet waits for each agent to write its ports to files, and aborts after 15 s, which no setting changes. On a busy
machine the agents' imports take longer than that.
"""

import importlib
import inspect
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_UNUSED = -1  # what the agent itself writes in a minimal installation of Ray


@contextmanager
def agents_not_awaited(port_holder: socket.socket) -> Iterator[None]:
    """Wraps `ray.init`, which has no option for this. Keep `port_holder` open for as long as Ray runs."""
    services: Any = importlib.import_module("ray._private.services")
    core: Any = importlib.import_module("ray._raylet")
    real = services.start_raylet

    def start_raylet(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        for name in (
            core.METRICS_AGENT_PORT_NAME,
            core.METRICS_EXPORT_PORT_NAME,
            core.DASHBOARD_AGENT_LISTEN_PORT_NAME,
        ):
            core.persist_port(given["session_dir"], given["node_id"], name, _UNUSED)
        # This agent gets a real port, since Ray calls it under `uv run`.
        return real(*args, **kwargs | {"runtime_env_agent_port": _reserve_port(port_holder)})

    services.start_raylet = start_raylet
    try:
        yield
    finally:
        services.start_raylet = real


def _reserve_port(holder: socket.socket) -> int:
    """Linux never hands out a bound port as a free one, but with SO_REUSEADDR a server can still listen on it."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port
