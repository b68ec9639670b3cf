"""`outrider serve`."""

import asyncio
import contextlib
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from outrider.api.background import tune_interpreter
from outrider.cli.command import OutriderCommand, section
from outrider.cli.common import SECONDS
from outrider.cli.connection import api_key_option
from outrider.cli.detach import send_heartbeats, start_detached
from outrider.cli.engine_flags import engine_options
from outrider.cli.signals import GracefulStop, run_until_signal
from outrider.config import GRPC_PORT, EngineConfig
from outrider.errors import OutriderError, StartupError
from outrider.startup.start_log import StartLog

log = logging.getLogger(__name__)

_option = section("Server")
_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class _ServerFlags:
    """The flags of the HTTP and gRPC front ends."""

    host: str
    port: int
    grpc_port: int
    api_key: str | None
    ssl_certfile: Path | None
    ssl_keyfile: Path | None
    drain_timeout: float


@click.command(cls=OutriderCommand)
@_option("--served-model-name", help="The name that requests use.  [default: MODEL]")
@_option("--request-timeout", type=SECONDS, help="The most seconds that a request may take.  [default: none]")
@_option("--host", default="127.0.0.1", help="The address to listen on.")
@_option("--port", type=_PORT, default=8000, help="The HTTP port. 0 picks a free one.")
@_option("--grpc-port", type=_PORT, default=GRPC_PORT, help="The gRPC port. 0 picks a free one.")
@api_key_option("The key that callers must send.", _option)
@_option("--ssl-certfile", type=_FILE, help="A PEM certificate chain, for TLS on both ports.")
@_option("--ssl-keyfile", type=_FILE, help="The certificate's key.  [default: in the same file]")
@_option("--drain-timeout", type=click.FloatRange(0), default=30, help="Seconds that requests get after SIGTERM.")
@_option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info", help="'info' logs calls.")
@_option("--detach", is_flag=True, help="With --ray-address: return, and have Ray keep the server running.")
@engine_options()
def serve(log_level: str, detach: bool, **flags: Any) -> None:
    """Serve MODEL, a hub name or a folder, over OpenAI's HTTP API and gRPC."""
    server = _ServerFlags(**{name: flags.pop(name) for name in _ServerFlags.__annotations__})
    try:
        config = EngineConfig(**flags)
        _check_tls(server)
        if detach:
            start_detached(config, server.drain_timeout)
            return
    except OutriderError as error:
        raise click.ClickException(str(error)) from error
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("outrider").setLevel(log_level.upper())
    graceful_stop = GracefulStop()
    run_until_signal(_serve(config, server, graceful_stop), graceful_stop)


async def _serve(config: EngineConfig, server: _ServerFlags, graceful_stop: GracefulStop) -> None:
    with StartLog("importing the front ends and transformers"):
        from outrider.api.engine import EngineSlot
        from outrider.api.grpc_service import serving_grpc
        from outrider.api.guard import Guard, is_loopback
        from outrider.api.http.server import serving_http
        from outrider.startup.launch import launch
        from outrider.wire.transport import host_and_port

    slot = EngineSlot()
    guard = Guard(server.api_key, server.ssl_certfile, server.ssl_keyfile or server.ssl_certfile)
    async with (
        serving_http(slot, guard, server.host, server.port) as http,
        serving_grpc(slot, guard, server.host, server.grpc_port) as grpc,
        launch(config, slot.report) as slot.engine,
    ):
        if not server.api_key and not is_loopback(http.host):
            log.warning("anyone who can reach %s can use this server, because it has no --api-key", server.host)
        scheme = "https" if guard.certificate else "http"
        url = f"{scheme}://{host_and_port(server.host, http.port)}"
        click.echo(
            f"Serving {slot.get().model.name} at {url} and gRPC {host_and_port(server.host, grpc.port)}", err=True
        )
        tune_interpreter()
        send_heartbeats()
        await graceful_stop.wait()
        log.warning("finishing the requests under way, for up to %g s", server.drain_timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(server.drain_timeout):
                await slot.get().coordinator.drain()
                await http.drain()
                await grpc.drain()


def _check_tls(server: _ServerFlags) -> None:
    if server.ssl_keyfile and not server.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    try:
        if server.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                server.ssl_certfile, server.ssl_keyfile, password=""
            )
    except OSError as error:
        problem = "they must be a PEM certificate and its unencrypted key"
        raise StartupError(f"cannot use --ssl-certfile and --ssl-keyfile: {problem} ({error.strerror})") from error
