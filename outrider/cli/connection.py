"""The flags that say how to reach a server, and with which key."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from outrider.cli.common import Command, Option, decorated
from outrider.config import API_KEY_VARIABLE, GRPC_PORT

if TYPE_CHECKING:
    from outrider.client import Client


def _check_key(_context: click.Context, _option: click.Parameter, key: str | None) -> str | None:
    key = os.environ.get(API_KEY_VARIABLE) if key is None else key  # click takes an empty variable for an unset one
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise click.BadParameter("must be printable ASCII without spaces, and not empty")
    return key


def api_key_option(meaning: str, option: Option = click.option) -> Callable[[Command], Command]:
    return option("--api-key", envvar=API_KEY_VARIABLE, show_envvar=True, callback=_check_key, help=meaning)


def client_options(command: Command) -> Command:
    """Adds the flags that `connect` takes as arguments."""
    decorators = [
        click.option("--address", default=f"127.0.0.1:{GRPC_PORT}", help="The server's gRPC address."),
        api_key_option("The server's API key."),
        click.option("--tls", is_flag=True, help="Use TLS, trusting this system's certificate authorities."),
        click.option(
            "--tls-ca",
            type=click.Path(exists=True, dir_okay=False),
            help="Use TLS, trusting the certificates in this file.",
        ),
    ]
    return decorated(command, decorators)


def connect(address: str, api_key: str | None, tls: bool, tls_ca: str | None, timeout: float | None = None) -> "Client":
    from outrider.client import Client

    return Client(address, timeout=timeout, api_key=api_key, tls=tls_ca or tls)
