"""What the commands that start an engine share: its flags, and a clean way to stop."""

import asyncio
import functools
import signal
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import click

from outrider.config import LONGEST_DRAFT, MOST_DRAFT_NODES, WIDEST_DRAFT, EngineConfig, Schedule
from outrider.errors import OutriderError

if TYPE_CHECKING:
    from outrider.results import Chunk

Command = TypeVar("Command", bound=Callable[..., Any])

POSITIVE = click.IntRange(min=1)
_SAMPLING = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "seed": int,
    "thinking_token_budget": int,
}
PRECISION = click.Choice(["none", "int8"])


def _check_schedule(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        if text is not None:
            Schedule.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return text


def engine_options(model_required: bool = True) -> Callable[[Command], Command]:
    """The fields of `EngineConfig`."""
    option = click.option
    decorators = [
        click.argument("model", required=model_required),
        option(
            "--draft",
            metavar="DRAFTER",
            help="A small model with the same tokenizer, an EAGLE-3, Medusa or ReDrafter head, ngram or lookahead.",
        ),
        option("--draft-ngram", is_flag=True, help="Add n-gram guesses to the drafter's."),
        option("--quantization", type=PRECISION, default="none", help="'none' is the checkpoint's own precision."),
        option("--draft-quantization", type=PRECISION, help="The drafter's.  [default: as --quantization]"),
        option(
            "--max-draft-len", type=click.IntRange(0, LONGEST_DRAFT), help="[default: 8, or the schedule's longest]"
        ),
        option(
            "--draft-len-schedule",
            metavar="BATCH:LEN,...",
            callback=_check_schedule,
            help="Draft lengths by batch size, such as 4:4,8:2,32:1.  [default: adaptive]",
        ),
        option(
            "--draft-width",
            type=click.IntRange(1, WIDEST_DRAFT),
            help="The most children of a node; 1 gives chains.  [default: 4, or 1 where the length is fixed]",
        ),
        option("--max-draft-nodes", type=click.IntRange(1, MOST_DRAFT_NODES), help="In one tree.  [default: 16]"),
        option("--lookahead", metavar="W,N,G", help="Lanes, n-gram length and guesses.  [default: 4,3,4]"),
        option(
            "--medusa-choices", metavar="JSON", help="A fixed tree, such as [[0],[0,0],[1]].  [default: by confidence]"
        ),
        option("--max-model-len", type=click.IntRange(min=2), help="Prompt plus output.  [default: the model's]"),
        option("--kv-cache-tokens", type=POSITIVE, help="Each worker's KV pool.  [default: from free memory]"),
        option("--max-num-seqs", type=POSITIVE, default=EngineConfig.max_num_seqs, help="Requests that run at once."),
        option("--max-waiting", type=click.IntRange(min=0), default=EngineConfig.max_waiting, help="Queued ones."),
        option("--prefill-chunk", type=POSITIVE, help="Prompt tokens in a round.  [default: 66, or 2048 on a GPU]"),
        option("--revision", help="The branch, tag or commit of MODEL on the hub."),
        option("--chat-template", metavar="FILE", help="A Jinja template, or its text, to use for the model's own."),
        option(
            "--reasoning-config",
            metavar="JSON",
            help="start, end, separator, answer_tags.  [default: from the template]",
        ),
        option("--attention-window", type=POSITIVE, help="Attend to this many tokens only, in bounded memory."),
        option("--attention-sinks", type=click.IntRange(min=0), default=4, help="How many of them are the first."),
        option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto"),
        option(
            "--draft-device",
            type=click.Choice(["auto", "cpu", "cuda", "shared"]),
            default="auto",
            help="'cuda' is a GPU of its own, and 'shared' the target's first.",
        ),
        option("--tensor-parallel-size", type=click.IntRange(1, 64), default=1, help="Ranks that split the target."),
        option("--gpu-memory-utilization", type=click.FloatRange(0, 1, min_open=True), default=0.9),
        option(
            "--deterministic", is_flag=True, help="Row-invariant GPU kernels: a seed then always gives the same text."
        ),
        option("--enforce-eager", is_flag=True, help="Use no CUDA graphs."),
        option("--threads", type=click.IntRange(1, 1024), help="For each worker.  [default: the physical cores]"),
    ]
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def sampling_options(command: Command) -> Command:
    for name, kind in reversed(_SAMPLING.items()):
        command = click.option(f"--{name.replace('_', '-')}", type=kind)(command)
    return command


def split_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the request's fields out of a command's flags, leaving the engine's."""
    return {name: value for name in _SAMPLING if (value := flags.pop(name)) is not None}


def describe(last: "Chunk") -> str:
    usage, timings, stats = last.usage, last.timings, last.speculation
    assert usage and timings and stats
    computed = usage.prompt_tokens - usage.cached_tokens
    lines = [f"prefill     {computed} tokens, {computed / timings.prefill:.1f} tokens/s"]
    if timings.decode:
        speed = (usage.completion_tokens - 1) / timings.decode
        lines.append(f"decode      {usage.completion_tokens} tokens, {speed:.1f} tokens/s")
    if stats.drafted:
        share = f"{stats.accepted} of {stats.drafted} drafted tokens ({stats.acceptance_rate:.0%})"
        lines.append(f"acceptance  {share}, {stats.mean_accepted_length:.2f} tokens a round")
    else:
        lines.append("acceptance  nothing was drafted")
    return "\n".join(lines)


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
