"""`outrider status`."""

import json
import time
from typing import Any

import click

from outrider.cli.command import OutriderCommand
from outrider.cli.config_file import config_option
from outrider.cli.connection import client_options, connect
from outrider.cli.figures import describe_drafts, describe_passes
from outrider.errors import OutriderError, UnavailableError

_COLUMNS = ("role", "index", "state", "node", "pid", "device", "kernels", "running", "restarts")


@click.command(cls=OutriderCommand)
@config_option("The server's config file, for its address, key and certificate.")
@client_options
@click.option("--wait", type=click.FloatRange(0), default=0, help="Seconds to wait for a server that is starting.")
@click.option("--json", "as_json", is_flag=True, help="Print what /status gives.")
def status(wait: float, as_json: bool, **where: Any) -> None:
    """Show a running server and its workers. Exits with 1 unless it is serving."""
    deadline = time.monotonic() + wait
    while True:
        try:
            with connect(**where, timeout=10) as client:
                found = client.status()
            break
        except (OutriderError, TimeoutError) as error:
            if time.monotonic() > deadline or not isinstance(error, UnavailableError | TimeoutError):
                raise click.ClickException(f"{where['address']}: {error}") from error
            time.sleep(0.5)
    click.echo(json.dumps(found, indent=2) if as_json else _describe(found))
    if found["draining"] or not any(w["role"] == "target" and w["state"] == "ready" for w in found["workers"]):
        raise SystemExit(1)


def _describe(found: dict[str, Any]) -> str:
    from outrider.results import SpeculationStats

    stats, ahead = SpeculationStats(**found["speculation"]), found["draft_ahead"]
    speculation = [
        f"speculation  {'on' if found['speculation_enabled'] else 'off'}"
        + (f"; {describe_passes(stats)}" if stats.passes else ""),
        f"acceptance   {describe_drafts(stats)}",
    ]
    hits = f", {ahead['hit_rate']:.0%} of rounds hit" if ahead["hits"] else ""
    rows = [[*_COLUMNS, "KV tokens"]]
    rows += [
        [*(str(w[name]) for name in _COLUMNS), f"{w['kv_tokens_in_use']}/{w['kv_tokens']}"] for w in found["workers"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        [
            f"model        {found['model']}, {found['max_model_len']} tokens",
            f"requests     {found['running']} running, {found['waiting']} waiting{', draining' * found['draining']}",
            *speculation,
            f"draft-ahead  {'on' if ahead['enabled'] else 'off'}{hits}",
            *(f"degraded     {problem}" for problem in found.get("problems", ())),
            "",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        ]
    )
