"""The types of flag that several commands share."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

import click

from outrider.config import Quantization

Command = TypeVar("Command", bound=Callable[..., Any])
Option = Callable[..., Callable[[Any], Any]]  # `click.option`, or one like it

POSITIVE = click.IntRange(min=1)
SECONDS = click.FloatRange(0, min_open=True)
PRECISION = click.Choice(get_args(Quantization))


def decorated(command: Command, decorators: Sequence[Callable[[Command], Command]]) -> Command:
    return functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def json_object(_context: click.Context, _option: click.Parameter, text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise click.BadParameter("must be a JSON object") from None
