"""`outrider serve --detach`: handing the command to a supervisor on the cluster, and sending it heartbeats."""

import asyncio
import os
import sys
from pathlib import Path

import click

from outrider.config import HEARTBEAT_VARIABLE, EngineConfig
from outrider.errors import StartupError

_HEARTBEAT_SECONDS = 2


def send_heartbeats() -> None:
    """Touches the supervisor's heartbeat file, if there is one, for as long as the event loop is responsive."""
    if file := os.environ.get(HEARTBEAT_VARIABLE):
        asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, send_heartbeats)
        Path(file).touch()


def start_detached(config: EngineConfig, drain_timeout: float) -> None:
    from outrider.cluster.placement.joined_ray import join

    if not config.ray_address:
        raise StartupError("--detach needs --ray-address, since a private Ray ends with its owner")
    environment = dict(os.environ)
    join(config.ray_address)
    from outrider.cluster.placement.supervisor import Program, keep_running

    arguments = [argument for argument in sys.argv[1:] if argument != "--detach"]
    output = keep_running(
        Program([sys.executable, "-P", "-m", "outrider", *arguments], environment, os.getcwd(), drain_timeout)
    )
    click.echo(f"Starting. `outrider status --wait 600` tells when it serves, and the log is {output}", err=True)
