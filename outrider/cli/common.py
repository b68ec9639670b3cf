"""What the commands that start an engine share: its flags, and a clean way to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import click

from outrider.config import EngineConfig, Schedule
from outrider.errors import OutriderError

Command = TypeVar("Command", bound=Callable[..., Any])

POSITIVE = click.IntRange(min=1)
_PRECISION = click.Choice(["none", "int8"])


def _check_schedule(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        if text is not None:
            Schedule.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return text


def engine_options(command: Command) -> Command:
    """The fields of `EngineConfig`."""
    option = click.option
    decorators = [
        click.argument("model"),
        option("--draft", metavar="MODEL", help="A small model with the same tokenizer. Without it, decode plainly."),
        option("--quantization", type=_PRECISION, default="none", help="'none' is the checkpoint's own precision."),
        option("--draft-quantization", type=_PRECISION, help="The drafter's.  [default: as --quantization]"),
        option("--max-draft-len", type=click.IntRange(0, 64), help="[default: 8, or the schedule's longest]"),
        option(
            "--draft-len-schedule",
            metavar="BATCH:LEN,...",
            callback=_check_schedule,
            help="Draft lengths by batch size, such as 4:4,8:2,32:1.  [default: adaptive]",
        ),
        option("--max-model-len", type=click.IntRange(min=2), help="Prompt plus output.  [default: the model's]"),
        option("--kv-cache-tokens", type=POSITIVE, help="Each worker's KV pool.  [default: from free memory]"),
        option("--max-num-seqs", type=POSITIVE, default=EngineConfig.max_num_seqs, help="Requests that run at once."),
        option("--max-waiting", type=click.IntRange(min=0), default=EngineConfig.max_waiting, help="Queued ones."),
        option("--prefill-chunk", type=POSITIVE, help="Prompt tokens in a round.  [default: 66, or 2048 on a GPU]"),
        option("--revision", help="The branch, tag or commit of MODEL on the hub."),
        option("--chat-template", metavar="FILE", help="A Jinja template, or its text, to use for the model's own."),
        option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto"),
        option("--threads", type=click.IntRange(1, 1024), help="For each worker.  [default: the physical cores]"),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def run_until_signal(work: Coroutine[Any, Any, None]) -> bool:
    """Run `work`, cancelling it on the first signal to stop. Returns whether it ran to its end."""

    async def supervised() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    try:
        return asyncio.run(supervised())
    except OutriderError as error:
        raise click.ClickException(str(error)) from error
