"""The flags that several commands share."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from outrider.cli.config_file import read_config
from outrider.config import API_KEY_VARIABLE, LONGEST_DRAFT, MOST_DRAFT_NODES, WIDEST_DRAFT, EngineConfig, Schedule

if TYPE_CHECKING:
    from outrider.client import Client
    from outrider.results import Chunk

Command = TypeVar("Command", bound=Callable[..., Any])

POSITIVE = click.IntRange(min=1)
SECONDS = click.FloatRange(0, min_open=True)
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


def _load_config(context: click.Context, _option: click.Parameter, file: Path | None) -> None:
    """One file serves every command: each takes those of `serve`'s settings that it has."""
    root = context.find_root().command
    assert isinstance(root, click.Group)
    try:
        context.default_map = settings = read_config(file, root.commands["serve"]) if file else {}
    except (ValueError, OSError) as error:
        raise click.ClickException(f"cannot use {file}: {error}") from None
    if file:  # for a command that calls that server
        from outrider.wire.transport import host_and_port

        host = settings.get("host", "0.0.0.0")
        host = "127.0.0.1" if host == "0.0.0.0" else "::1" if host == "::" else host
        settings["address"] = host_and_port(host, settings.get("grpc_port", 50051))
        settings["tls_ca"] = settings.get("ssl_certfile")


def config_option(meaning: str) -> Callable[[Command], Command]:
    file = click.Path(exists=True, dir_okay=False, path_type=Path)
    return click.option("--config", type=file, is_eager=True, expose_value=False, callback=_load_config, help=meaning)


def _check_key(_context: click.Context, _option: click.Parameter, key: str | None) -> str | None:
    key = os.environ.get(API_KEY_VARIABLE) if key is None else key  # click takes an empty variable for an unset one
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise click.BadParameter("must be printable ASCII without spaces, and not empty")
    return key


def api_key_option(meaning: str) -> Callable[[Command], Command]:
    return click.option("--api-key", envvar=API_KEY_VARIABLE, show_envvar=True, callback=_check_key, help=meaning)


def client_options(command: Command) -> Command:
    """The arguments of `connect`."""
    decorators = [
        click.option("--address", default="127.0.0.1:50051", help="The server's gRPC address."),
        api_key_option("The server's."),
        click.option("--tls", is_flag=True, help="The server has a certificate that this system trusts."),
        click.option(
            "--tls-ca", type=click.Path(exists=True, dir_okay=False), help="Or one that this file vouches for."
        ),
    ]
    return _decorated(command, decorators)


def connect(address: str, api_key: str | None, tls: bool, tls_ca: str | None, timeout: float | None = None) -> "Client":
    from outrider.client import Client

    return Client(address, timeout=timeout, api_key=api_key, tls=tls_ca or tls)


def _decorated(command: Command, decorators: Sequence[Callable[[Command], Command]]) -> Command:
    return functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def engine_options(model_required: bool = True) -> Callable[[Command], Command]:
    """The fields of `EngineConfig`."""
    option = click.option
    decorators = [
        click.argument("model", required=model_required),
        config_option("A YAML file with MODEL and any of these flags. The command line overrides it."),
        option(
            "--draft",
            metavar="DRAFTER",
            help="A small model with the same tokenizer, an EAGLE-3, Medusa or ReDrafter head, ngram or lookahead.",
        ),
        option("--draft-ngram", is_flag=True, help="Add n-gram guesses to the drafter's."),
        option("--quantization", type=PRECISION, default="none", help="'none' is the checkpoint's own precision."),
        option(
            "--draft-quantization",
            type=PRECISION,
            help="The drafter's.  [default: int8 for a small model on a CPU, else as --quantization]",
        ),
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
        option("--kv-cache-tokens", type=POSITIVE, help="Each target's KV pool.  [default: from free memory]"),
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
        option("--trust-remote-code", is_flag=True, help="Run Python code that comes with a checkpoint."),
        option("--data-parallel-size", type=click.IntRange(1, 1024), default=1, help="Replicas of the target."),
        option("--draft-replicas", type=click.IntRange(1, 1024), default=1, help="Drafters, which the targets share."),
        option(
            "--draft-ahead/--no-draft-ahead",
            default=None,
            help="Draft while the target verifies.  [default: if the drafter has hardware of its own]",
        ),
        option("--ray-address", help="Join this Ray cluster: 'auto' or HOST:PORT.  [default: a private Ray]"),
        option("--placement", metavar="JSON", help='Ray resources by role: {"draft": {"resources": {"small": 1}}}.'),
        option(
            "--placement-timeout",
            type=SECONDS,
            default=EngineConfig.placement_timeout,
            help="Seconds to wait for them.",
        ),
        option(
            "--worker-timeout",
            type=SECONDS,
            default=EngineConfig.worker_timeout,
            help="Seconds of silence after which a worker is replaced.",
        ),
        option("--worker-tls", is_flag=True, help="Encrypt the calls to workers."),
    ]
    return lambda command: _decorated(command, decorators)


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
