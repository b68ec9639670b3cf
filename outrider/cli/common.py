"""The types of flag that several commands share."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

import click

from outrider.config import Quantization

Command = TypeVar("Command", bound=Callable[..., Any])
Option = Callable[..., Callable[[Any], Any]]  # `click.option`, or a function with its signature

POSITIVE = click.IntRange(min=1)
SECONDS = click.FloatRange(0, min_open=True)
PRECISION = click.Choice(get_args(Quantization))


def decorated(command: Command, decorators: Sequence[Callable[[Command], Command]]) -> Command:
    """Applies the decorators as if they were written above the command in this order."""
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def json_object(_context: click.Context, _option: click.Parameter, text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise click.BadParameter("must be a JSON object") from None
