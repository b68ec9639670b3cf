"""`outrider down`."""

from pathlib import Path

import click

from outrider.cli.command import OutriderCommand
from outrider.errors import OutriderError


@click.command(cls=OutriderCommand)
@click.argument("cluster", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
@click.option("--ray-address", default="auto", help="Without CLUSTER, the Ray that this host belongs to.")
def down(cluster: Path | None, ray_address: str) -> None:
    """Drain and stop the server that `serve --detach` started.

    Given CLUSTER, the file that `ray up` had, do that on its head, and then stop Ray on every host.
    """
    from outrider.cluster.placement.joined_ray import join
    from outrider.cluster.placement.teardown import take_down

    try:
        if cluster:
            take_down(cluster)
            return
        join(ray_address)
    except OutriderError as error:
        raise click.ClickException(str(error)) from error
    from outrider.cluster.placement.supervisor import stop_running

    click.echo("The server has stopped." if stop_running() else "No detached server was running.", err=True)
