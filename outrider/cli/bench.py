"""`outrider bench`."""

import json
from pathlib import Path
from typing import IO, Any

import click
from tqdm import tqdm

from outrider.bench.load import run_load
from outrider.bench.prompts import BUILT_IN, read_prompts
from outrider.bench.report import summarize, table
from outrider.cli.common import POSITIVE
from outrider.cli.signals import run_until_signal


def _json_object(_context: click.Context, _option: click.Parameter, text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise click.BadParameter("must be a JSON object") from None


@click.command()
@click.argument("url", default="http://127.0.0.1:8000")
@click.argument("prompts", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=BUILT_IN)
@click.option("--concurrency", type=POSITIVE, default=1, help="Requests in flight.")
@click.option("--limit", type=POSITIVE, help="Use only the first so many prompts.")
@click.option("--max-tokens", type=POSITIVE, default=96)
@click.option("--temperature", type=float, default=0.0)
@click.option("--seed", type=int, default=1)
@click.option("--model", help="[default: the first that the server lists]")
@click.option("--extra-body", metavar="JSON", default="{}", callback=_json_object, help="More fields for each request.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option(
    "--json", "json_file", type=click.File("w", lazy=False), help="Also write the figures here; - is standard output."
)
def bench(
    url: str,
    prompts: Path,
    concurrency: int,
    limit: int | None,
    extra_body: dict[str, Any],
    api_key: str | None,
    json_file: IO[str] | None,
    **fields: Any,
) -> None:
    """Time the OpenAI-compatible server at URL.

    PROMPTS has a JSON object on each line, with "prompt" and optionally "category" and "request" (more request
    fields). A .txt file has a prompt on each line. A few prompts are built in.
    """

    async def run() -> None:
        chosen = read_prompts(prompts)[:limit]
        with tqdm(total=len(chosen), unit="request", leave=False, disable=None) as bar:
            summary = summarize(await run_load(url, chosen, fields | extra_body, concurrency, api_key, bar.update))
        click.echo(table(summary), err=json_file is not None and json_file.name == "<stdout>")
        if json_file:
            click.echo(json.dumps(summary | {"concurrency": concurrency}, indent=2), json_file)

    if not run_until_signal(run()):
        raise click.Abort
