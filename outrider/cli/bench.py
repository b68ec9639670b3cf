"""`outrider bench`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import click
from tqdm import tqdm

from outrider.bench.load import run_load
from outrider.bench.plot import plot
from outrider.bench.prompts import BUILT_IN, read_prompts
from outrider.bench.report import summarize, table
from outrider.cli.command import OutriderCommand
from outrider.cli.common import POSITIVE, json_object
from outrider.cli.figures import printable
from outrider.cli.signals import run_until_signal


def _earlier_runs(_context: click.Context, _option: click.Parameter, files: Sequence[IO[str]]) -> list[Any]:
    runs = []
    for file in files:
        try:
            runs.append(json.load(file))
            plot(runs)  # fails now, and not after the run, if the file lacks a figure
        except (ValueError, LookupError, TypeError, AttributeError):
            raise click.BadParameter(f"{file.name} is not what --json writes") from None
    return runs


@click.command(cls=OutriderCommand)
@click.argument("url", default="http://127.0.0.1:8000")
@click.argument("prompts", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=BUILT_IN)
@click.option("--concurrency", type=POSITIVE, default=1, help="Requests in flight.")
@click.option("--limit", type=POSITIVE, help="Use only the first so many prompts.")
@click.option("--max-tokens", type=POSITIVE, default=96)
@click.option("--temperature", type=float, default=0.0)
@click.option("--seed", type=int, default=1)
@click.option("--model", help="[default: the first that the server lists]")
@click.option("--extra-body", metavar="JSON", default="{}", callback=json_object, help="More fields for each request.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option(
    "--json", "json_file", type=click.File("w", lazy=True), help="Also write the figures here; - is standard output."
)
@click.option(
    "--plot", "plot_file", type=click.File("w", "utf-8", lazy=True), help="Draw the decode speeds here, as SVG."
)
@click.option("--label", help="This run's name in a plot.  [default: URL]")
@click.option(
    "--compare", type=click.File(), multiple=True, callback=_earlier_runs, help="A run's --json, to plot too."
)
@click.option("--plot-only", is_flag=True, help="Time nothing, and plot just the runs of --compare.")
def bench(
    url: str,
    prompts: Path,
    concurrency: int,
    limit: int | None,
    extra_body: dict[str, Any],
    api_key: str | None,
    json_file: IO[str] | None,
    plot_file: IO[str] | None,
    label: str | None,
    compare: list[dict[str, Any]],
    plot_only: bool,
    **fields: Any,
) -> None:
    """Time the OpenAI-compatible server at URL.

    PROMPTS has a JSON object on each line, with "prompt" or "messages", and optionally "category" and "request"
    (more request fields, which may also stand beside "messages"). A .txt file has a prompt on each line. A few
    prompts are built in.
    """
    if compare and not plot_file:
        raise click.UsageError("--compare needs --plot")
    if plot_only:
        if not (compare and plot_file):
            raise click.UsageError("--plot-only needs --compare and --plot")
        plot_file.write(plot(compare))
        return

    async def run() -> None:
        chosen = read_prompts(prompts, conversations=True)[:limit]
        if unread := sorted({name for prompt in chosen for name in prompt.unread}):
            names = printable(", ".join(unread))
            click.echo(f'warning: beside a "prompt", only the fields in "request" are sent, and not {names}', err=True)
        with tqdm(total=len(chosen), unit="request", leave=False, disable=None) as bar:
            summary = summarize(await run_load(url, chosen, fields | extra_body, concurrency, api_key, bar.update))
        json_takes_stdout = json_file is not None and json_file.name in ("-", "<stdout>")
        click.echo(table(summary), err=json_takes_stdout)
        summary |= {"concurrency": concurrency, "label": label or url}
        if json_file:
            click.echo(json.dumps(summary, indent=2), json_file)
        if plot_file:
            plot_file.write(plot([summary, *compare]))

    if not run_until_signal(run()):
        raise click.Abort
