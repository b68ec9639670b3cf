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
def status(wait: float, as_json: bool, **connection: Any) -> None:
    """Show a running server and its workers. Exits with 1 unless it is serving."""
    deadline = time.monotonic() + wait
    while True:
        try:
            with connect(**connection, timeout=10) as client:
                report = client.status()
            break
        except (OutriderError, TimeoutError) as error:
            if time.monotonic() > deadline or not isinstance(error, UnavailableError | TimeoutError):
                raise click.ClickException(f"{connection['address']}: {error}") from error
            time.sleep(0.5)
    click.echo(json.dumps(report, indent=2) if as_json else _describe(report))
    if report["draining"] or not any(w["role"] == "target" and w["state"] == "ready" for w in report["workers"]):
        raise SystemExit(1)


def _describe(report: dict[str, Any]) -> str:
    from outrider.results import SpeculationStats

    stats, ahead = SpeculationStats(**report["speculation"]), report["draft_ahead"]
    requests = f"{report['running']} running, {report['waiting']} waiting"
    if report["draining"]:
        requests += ", draining"
    speculation = "on" if report["speculation_enabled"] else "off"
    if stats.passes:
        speculation += f"; {describe_passes(stats)}"
    draft_ahead = "on" if ahead["enabled"] else "off"
    if ahead["hits"]:
        draft_ahead += f", {ahead['hit_rate']:.0%} of rounds hit"
    return "\n".join(
        [
            f"model        {report['model']}, {report['max_model_len']} tokens",
            f"requests     {requests}",
            f"speculation  {speculation}",
            f"acceptance   {describe_drafts(stats)}",
            f"draft-ahead  {draft_ahead}",
            *(f"degraded     {problem}" for problem in report.get("problems", ())),
            "",
            *_worker_table(report["workers"]),
        ]
    )


def _worker_table(workers: list[dict[str, Any]]) -> list[str]:
    rows = [[*_COLUMNS, "KV tokens"]]
    for worker in workers:
        rows.append([*(str(worker[name]) for name in _COLUMNS), f"{worker['kv_tokens_in_use']}/{worker['kv_tokens']}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
