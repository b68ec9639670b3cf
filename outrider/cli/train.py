"""`outrider train`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
from tqdm import tqdm

from outrider.cli.command import OutriderCommand
from outrider.cli.common import POSITIVE, PRECISION, Command
from outrider.config import Device
from outrider.errors import OutriderError
from outrider.startup.start_log import StartLog
from outrider.training.settings import Method, TrainSettings

_ABOVE_ZERO = click.FloatRange(0, 1e9, min_open=True)


def _option(name: str, kind: Any, text: str | None = None) -> Callable[[Command], Command]:
    return click.option(f"--{name.replace('_', '-')}", type=kind, default=getattr(TrainSettings, name), help=text)


@click.command(cls=OutriderCommand)
@click.argument("model")
@click.argument("prompts", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The head's folder.")
@_option("method", click.Choice(get_args(Method)))
@_option(
    "answers", click.Path(dir_okay=False, path_type=Path), "Where to keep MODEL's answers.  [default: in the output]"
)
@_option("max_tokens", click.IntRange(min=2), "The most tokens in an answer.")
@_option("max_model_len", POSITIVE, "Prompts that leave no room for an answer within this are skipped.")
@_option("depth", click.IntRange(1, 16), "How many tokens ahead the head learns to guess.")
@_option("draft_vocab_size", POSITIVE, "The head learns only this many of the commonest tokens.")
@_option("epochs", _ABOVE_ZERO)
@_option("max_minutes", _ABOVE_ZERO, "Fit the schedule into this much training time, if the epochs would take longer.")
@_option("batch_size", POSITIVE, "Answers in a step.")
@_option("learning_rate", _ABOVE_ZERO, "[default: by method and size]")
@_option("held_out", click.FloatRange(0, 0.5), "The share of the prompts to measure on, up to 256.")
@_option("seed", click.IntRange(0, 2**63 - 1))
@_option("revision", str, "The branch, tag or commit of MODEL on the hub.")
@_option("lora", str, "A PEFT LoRA adapter for MODEL, as for `outrider serve`.")
@_option("quantization", PRECISION, "MODEL's quantization, while its answers and hidden states are computed.")
@_option("device", click.Choice(get_args(Device)))
def train(**flags: Any) -> None:
    """Fit a draft head to MODEL, on its own answers to PROMPTS. Run it again to resume.

    PROMPTS is a file as for `outrider bench`, each line with a "prompt". Serve the result with --draft OUTPUT.
    """
    with StartLog("importing torch and transformers"):
        from outrider.training.run import train

    try:
        settings = TrainSettings(**flags)
        result = train(settings, lambda line: tqdm.write(line, sys.stderr))
    except (OutriderError, OSError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(
        f"saved {settings.output}: {result.accepted_length:.2f} tokens a round held out, as chains of {settings.depth}"
        f" ({result.with_shuffled_features:.2f} with shuffled hidden states)"
    )
