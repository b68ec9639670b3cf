"""`outrider serve --detach`: handing the command to a keeper on the cluster, and showing that keeper a pulse."""

import asyncio
import os
import sys
from pathlib import Path

import click

from outrider.config import PULSE_VARIABLE, EngineConfig
from outrider.errors import StartupError

_PULSE_SECONDS = 2


def keep_pulsing() -> None:
    """For as long as the running event loop turns."""
    if file := os.environ.get(PULSE_VARIABLE):
        asyncio.get_running_loop().call_later(_PULSE_SECONDS, keep_pulsing)
        Path(file).touch()


def hand_over(config: EngineConfig, drain_timeout: float) -> None:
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
