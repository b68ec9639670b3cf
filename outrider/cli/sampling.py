"""The flags of a request, which several commands share."""

from typing import Any

from outrider.cli.command import section
from outrider.cli.common import Command

_SAMPLING = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "seed": int,
    "thinking_token_budget": int,
}


def sampling_options(command: Command) -> Command:
    for name, kind in reversed(_SAMPLING.items()):
        command = section("Sampling")(f"--{name.replace('_', '-')}", type=kind)(command)
    return command


def pop_request_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the request's fields out of a command's flags, leaving the engine's."""
    return {name: value for name in _SAMPLING if (value := flags.pop(name)) is not None}
