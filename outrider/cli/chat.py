"""`outrider chat`."""

import contextlib
import importlib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from outrider.cli.command import OutriderCommand
from outrider.cli.connection import client_options, connect
from outrider.cli.engine_flags import engine_options
from outrider.cli.figures import describe
from outrider.cli.sampling import pop_request_fields, sampling_options
from outrider.errors import OutriderError, RequestError
from outrider.startup.start_log import StartLog

if TYPE_CHECKING:
    from outrider.client import Client
    from outrider.llm import LLM
    from outrider.results import Chunk

_HELP = "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves."


@click.command(cls=OutriderCommand)
@client_options
@click.option("--system", help="A system message.")
@sampling_options
@engine_options(model_required=False)
def chat(system: str | None, **flags: Any) -> None:
    """Talk to MODEL, or without it, to a running server.

    Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.
    """
    lora_source = click.get_current_context().get_parameter_source("lora")
    if lora_source is click.core.ParameterSource.COMMANDLINE and not flags["model"]:
        raise click.UsageError("--lora needs MODEL")
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # importing it gives `input` line editing and history
    fields = pop_request_fields(flags)
    connection = {name: flags.pop(name) for name in ("address", "api_key", "tls", "tls_ca")}
    try:
        with _start(flags) if flags["model"] else connect(**connection) as engine:
            _converse(engine, [{"role": "system", "content": system}] if system else [], fields)
    except OutriderError as error:
        raise click.ClickException(str(error)) from error


def _start(flags: dict[str, Any]) -> "LLM":
    with StartLog("importing transformers"):
        from outrider.llm import LLM
    return LLM(**flags)


def _converse(engine: "LLM | Client", opening: list[dict[str, str]], fields: dict[str, Any]) -> None:
    messages = list(opening)
    click.echo(f"Talking to {engine.status()['model']}. {_HELP}", err=True)
    while True:
        try:
            line = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            return click.echo()
        if line in ("/exit", "/quit"):
            return None
        if line == "/clear":
            messages = list(opening)
        elif re.fullmatch(r"/(\w*|\?)", line):  # a path, or a sentence that starts with one, is for the model
            click.echo(_HELP if line in ("/help", "/?") else f"{line} is not a command. {_HELP}", err=True)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                with contextlib.closing(engine.stream(messages=asked, **fields)) as chunks:
                    if answer := _show(chunks):
                        messages = [*asked, {"role": "assistant", "content": answer}]
            except RequestError as error:  # the conversation is kept, to be tried again
                click.echo(f"Error: {error}", err=True)


def _show(chunks: Iterable["Chunk"]) -> str:
    """Prints an answer as it streams, with its reasoning dimmed. Returns the text received before any Ctrl-C."""
    answer, was_thinking = "", False
    try:
        for chunk in chunks:
            click.secho(chunk.reasoning, nl=False, dim=True)
            was_thinking = was_thinking or bool(chunk.reasoning.strip())
            if was_thinking and chunk.text and not answer:
                click.echo()  # the answer starts on a line of its own
            click.echo(chunk.text, nl=False)
            answer += chunk.text
            if chunk.finish_reason:
                click.echo()
                click.secho(describe(chunk), dim=True, err=True)
    except KeyboardInterrupt:
        click.echo()
    return answer
