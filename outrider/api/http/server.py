"""Running the HTTP routes inside the coordinator's event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.app import create_app
from outrider.api.listening import listening_socket


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the command, which has more to stop than this."""
        yield


@asynccontextmanager
async def serving_http(slot: EngineSlot, guard: Guard, host: str, port: int) -> AsyncIterator[tuple[str, int]]:
    """Yields the address and the port, which the system picks if it is 0."""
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
            timeout_graceful_shutdown=2,
        )
        server = _Server(config)
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[:2]
        finally:
            server.should_exit = True
            await running
