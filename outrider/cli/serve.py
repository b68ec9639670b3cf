"""`outrider serve`."""

import asyncio
from typing import Any

import click

from outrider.cli.common import engine_options, run_until_signal
from outrider.config import EngineConfig

_PORT = click.IntRange(0, 65535)


@click.command()
@engine_options()
@click.option("--served-model-name", help="The name that requests use.  [default: MODEL]")
@click.option("--request-timeout", type=click.FloatRange(0, min_open=True), help="Seconds.  [default: none]")
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=_PORT, default=8000, help="For HTTP. 0 picks a free one.")
@click.option("--grpc-port", type=_PORT, default=50051, help="0 picks a free one.")
def serve(host: str, port: int, grpc_port: int, **engine: Any) -> None:
    """Serve MODEL, a hub name or a folder, over OpenAI's HTTP API and gRPC."""
    run_until_signal(_serve(engine, host, port, grpc_port))


async def _serve(flags: dict[str, Any], host: str, port: int, grpc_port: int) -> None:
    from outrider.api.engine import EngineSlot
    from outrider.api.grpc_service import serving_grpc
    from outrider.api.http.server import serving_http
    from outrider.launch import launch
    from outrider.wire.transport import host_and_port

    config, slot = EngineConfig(**flags), EngineSlot()
    async with (
        serving_http(slot, host, port) as port,
        serving_grpc(slot, host, grpc_port) as grpc_port,
        launch(config) as slot.engine,
    ):
        addresses = f"http://{host_and_port(host, port)} and gRPC {host_and_port(host, grpc_port)}"
        click.echo(f"Serving {slot.get().model.name} at {addresses}", err=True)
        await asyncio.Event().wait()
