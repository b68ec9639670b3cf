"""The `outrider` command. Commands import torch only when they run, so that `--help` is instant."""

import logging
import os

import click

from outrider.cli.batch.command import batch
from outrider.cli.bench import bench
from outrider.cli.chat import chat
from outrider.cli.down import down
from outrider.cli.generate import generate
from outrider.cli.serve import serve
from outrider.cli.status import status
from outrider.cli.train import train
from outrider.version import __version__


@click.group(
    commands=[serve, generate, chat, batch, status, down, bench, train],
    context_settings={"show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, prog_name="outrider")
@click.pass_context
def main(context: click.Context) -> None:
    """A speculative-decoding LLM server: the same tokens, sooner."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    if context.invoked_subcommand != "serve":  # serve sets the level from its --log-level
        logging.getLogger("outrider.start").setLevel(logging.INFO)
