"""Runs the HTTP server inside the coordinator's event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.app import create_app
from outrider.api.listening import Listener, listening_socket

_POLL = 0.05  # seconds
_SHUTDOWN_GRACE = 2  # seconds that clients get to read that the server is stopping


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the command, which has to stop more than this server."""
        yield

    async def drain(self) -> None:
        state = self.server_state
        while state.tasks or any(each.transport.get_write_buffer_size() for each in state.connections):  # noqa: ASYNC110
            await asyncio.sleep(_POLL)

    def disconnect(self) -> None:
        """Ends requests as if their clients had left. Uvicorn would cancel them and log a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@asynccontextmanager
async def serving_http(slot: EngineSlot, guard: Guard, host: str, port: int) -> AsyncIterator[Listener]:
    """Serves HTTP until the block exits. The system picks the port if `port` is 0."""
    with listening_socket(host, port, "--port") as listener:
        config = uvicorn.Config(
            create_app(slot, guard),
            ssl_certfile=guard.certificate,
            ssl_keyfile=guard.key,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
            timeout_graceful_shutdown=_SHUTDOWN_GRACE + 10,
        )
        server = _Server(config)
        running = asyncio.create_task(server.serve([listener]))
        try:
            host, port = listener.getsockname()[:2]
            yield Listener(host, port, server.drain)
        finally:
            server.should_exit = True
            await asyncio.wait([running], timeout=_SHUTDOWN_GRACE)
            server.disconnect()
            await running
