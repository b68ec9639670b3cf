"""`outrider generate`."""

from typing import Any

import click

from outrider.cli.command import OutriderCommand
from outrider.cli.engine_flags import engine_options
from outrider.cli.figures import describe
from outrider.cli.sampling import pop_request_fields, sampling_options
from outrider.cli.signals import run_until_signal
from outrider.config import EngineConfig


@click.command(cls=OutriderCommand)
@click.option("--prompt", required=True, help="Sent as a user's message, if the model has a chat template.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@sampling_options
@engine_options()
def generate(prompt: str, raw: bool, **flags: Any) -> None:
    """Stream one answer from MODEL, then print its tokens for each pass of the target, its speed and its acceptance.

    Unless told otherwise it is greedy, and stops after 256 tokens.
    """
    if prompt != prompt.encode(errors="replace").decode():
        raise click.BadParameter("is not valid UTF-8", param_hint="--prompt")
    fields = {"temperature": 0.0} | pop_request_fields(flags)
    if not run_until_signal(_generate(flags, prompt, raw, fields)):
        raise click.Abort


async def _generate(flags: dict[str, Any], prompt: str, raw: bool, fields: dict[str, Any]) -> None:
    from outrider.api.schema.options import RequestOptions
    from outrider.api.schema.prompts import RawPrompt
    from outrider.results import Chunk
    from outrider.startup.launch import launch

    options = RequestOptions.parse(fields)
    async with launch(EngineConfig(**flags)) as engine:
        source = RawPrompt(prompt=prompt) if raw else engine.model.as_user_turn(prompt)
        async for response in await engine.generate(source, options, default_max_tokens=256):
            click.secho(response.reasoning, nl=False, dim=True, err=True)
            click.echo(response.text, nl=False)
        click.echo()
        click.echo(f"\n{describe(Chunk.of(response))}", err=True)
