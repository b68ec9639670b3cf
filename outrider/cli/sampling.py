"""What `generate` and `chat` share: a request's flags, and the figures that follow an answer."""

from typing import TYPE_CHECKING, Any

import click

from outrider.cli.common import Command

if TYPE_CHECKING:
    from outrider.results import Chunk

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
        command = click.option(f"--{name.replace('_', '-')}", type=kind)(command)
    return command


def split_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the request's fields out of a command's flags, leaving the engine's."""
    return {name: value for name in _SAMPLING if (value := flags.pop(name)) is not None}


def describe(last: "Chunk") -> str:
    usage, timings, stats = last.usage, last.timings, last.speculation
    assert usage and timings and stats
    computed = usage.prompt_tokens - usage.cached_tokens
    if not usage.completion_tokens and last.stop_reason == "timeout":
        return f"timed out before the first token, after {timings.queue:.1f} s in the queue"
    lines = [f"prefill     {computed} tokens, {computed / timings.prefill:.1f} tokens/s"]
    if timings.decode:
        speed = (usage.completion_tokens - 1) / timings.decode
        lines.append(f"decode      {usage.completion_tokens} tokens, {speed:.1f} tokens/s")
    if stats.drafted:
        share = f"{stats.accepted} of {stats.drafted} drafted tokens ({stats.acceptance_rate:.0%})"
        lines.append(f"acceptance  {share}, {stats.mean_accepted_length:.2f} tokens a round")
    else:
        lines.append("acceptance  nothing was drafted")
    return "\n".join(lines)
