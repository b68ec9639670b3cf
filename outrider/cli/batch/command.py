"""`outrider batch`: its flags, and the choice between an engine of its own and a running server."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outrider.cli.command import OutriderCommand
from outrider.cli.common import POSITIVE, json_object
from outrider.cli.connection import api_key_option
from outrider.cli.engine_flags import engine_options
from outrider.cli.sampling import pop_request_fields, sampling_options
from outrider.cli.signals import run_until_signal
from outrider.config import EngineConfig
from outrider.errors import OutriderError

if TYPE_CHECKING:
    from outrider.cli.batch.servers import LocalEngine, RunningServer

SOME_ROWS_FAILED = 3  # the exit status; click has 1 for an error and 2 for bad usage

_DEFAULT_URL = "http://127.0.0.1:8000"


@click.command(cls=OutriderCommand)
@click.option(
    "--input",
    "--input-file",
    "-i",
    "input_file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with a request on each line.",
)
@click.option(
    "--output",
    "--output-file",
    "-o",
    "output_file",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file that gets a result for each request, in the same order.",
)
@click.option("--overwrite", is_flag=True, help="Start afresh instead of resuming an existing output.")
@click.option("--raw", is_flag=True, help='Continue each "prompt" as it is, without the chat template.')
@click.option(
    "--extra-body", metavar="JSON", default="{}", callback=json_object, help="Fields for rows that lack them."
)
@click.option("--concurrency", type=POSITIVE, help="Requests in flight.  [default: what MODEL runs at once, or 64]")
@click.option("--url", help=f"The running server's URL.  [default: {_DEFAULT_URL}]")
@api_key_option("The running server's API key.")
@sampling_options
@engine_options(model_required=False)
def batch(
    input_file: Path,
    output_file: Path,
    overwrite: bool,
    raw: bool,
    extra_body: dict[str, Any],
    concurrency: int | None,
    url: str | None,
    api_key: str | None,
    **flags: Any,
) -> None:
    """Answer a file of requests with MODEL, or without it, with a running server. Run it again to resume.

    The input is one of OpenAI's batch files, or has a JSON object on each line with "prompt" or "messages" and any
    other request fields. The output is in OpenAI's format. A bad row fails alone, and the exit status is then 3.
    """
    from outrider.cli.batch.job import Job
    from outrider.cli.batch.results import ResultsFile
    from outrider.cli.batch.rows import RowReader
    from outrider.cli.batch.servers import LocalEngine

    defaults = pop_request_fields(flags) | extra_body
    try:
        is_stream = output_file == Path("-") or (output_file.exists() and not output_file.is_file())
        if is_stream or not input_file.is_file():
            raise OutriderError("the input and the output must be regular files, since they are read twice")
        if output_file.exists() and output_file.samefile(input_file):
            raise OutriderError("the output must be another file than the input")
        server = _server(flags, url, api_key)
        lora = server.config.lora if isinstance(server, LocalEngine) else None
        rows = RowReader(input_file, server.models(), defaults, raw, lora)
        with ResultsFile(output_file, overwrite) as results:
            job = Job(rows, results)
            if not run_until_signal(job.run(server, concurrency)):
                raise OutriderError("stopped; run the same command again to resume")
    except (OutriderError, OSError) as error:
        raise click.ClickException(str(error)) from error
    if job.progress.failed:
        raise SystemExit(SOME_ROWS_FAILED)


def _server(flags: dict[str, Any], url: str | None, api_key: str | None) -> "LocalEngine | RunningServer":
    from outrider.cli.batch.servers import LocalEngine, RunningServer

    source = click.get_current_context().get_parameter_source
    if flags["model"] and not url:
        return LocalEngine(EngineConfig(**flags))
    for name in flags:
        if source(name) is click.core.ParameterSource.COMMANDLINE:
            problem = "give MODEL or --url, not both" if name == "model" else f"--{name.replace('_', '-')} needs MODEL"
            raise click.UsageError(problem)
    return RunningServer(url or _DEFAULT_URL, api_key)
