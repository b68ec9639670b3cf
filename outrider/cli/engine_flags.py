"""The flags of every command that starts an engine."""

from collections.abc import Callable
from typing import Any

import click

from outrider.cli.command import section
from outrider.cli.common import POSITIVE, Command, Option, decorated
from outrider.cli.config_file import config_option
from outrider.config import BOUNDS, Amount, Count, EngineConfig, OneOf
from outrider.shapes import LONGEST_DRAFT, Schedule


def _field_section(title: str) -> Option:
    """Like `section`, but a flag takes its default from `EngineConfig`, and its type from the field's bounds."""

    def option(flag: str, most: int | None = None, **settings: Any) -> Callable[[Any], Any]:
        """`most` limits a count on the command line alone, where a huge one is likely to be a typing error."""
        name = flag.partition("/")[0].removeprefix("--").replace("-", "_")
        match BOUNDS.get(name):
            case Count() as count:
                settings["type"] = click.IntRange(1, most or count.most)
            case Amount() as amount:
                settings["type"] = click.FloatRange(0, amount.most, min_open=True)
            case OneOf(choices):
                settings["type"] = click.Choice(choices)
        if hasattr(EngineConfig, name):
            settings["default"] = getattr(EngineConfig, name)
        return section(title)(flag, **settings)

    return option


def _check_schedule(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        if text is not None:
            Schedule.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return text


def engine_options(model_required: bool = True) -> Callable[[Command], Command]:
    """Adds a flag for each field of `EngineConfig`, except those that only `serve` has."""
    model = _field_section("Model")
    speculation = _field_section("Speculation")
    chat = _field_section("Chat, tools and reasoning")
    batching = _field_section("Batching and memory")
    hardware = _field_section("Hardware")
    cluster = _field_section("Replicas and clusters")
    decorators = [
        click.argument("model", required=model_required),
        config_option("A YAML file with MODEL and any of these flags. The command line overrides it."),
        model("--revision", help="The branch, tag or commit of MODEL on the hub."),
        model("--lora", metavar="FOLDER_OR_NAME", help="A PEFT LoRA adapter, which is merged into MODEL as it loads."),
        model("--quantization", help="'none' keeps the checkpoint's own precision."),
        model(
            "--max-model-len",
            type=click.IntRange(min=2),
            help="The most tokens of prompt plus output.  [default: the model's]",
        ),
        model("--trust-remote-code", is_flag=True, help="Run Python code that comes with a checkpoint."),
        model("--attention-window", type=POSITIVE, help="Attend to this many tokens only, in bounded memory."),
        model(
            "--attention-sinks",
            type=click.IntRange(min=0),
            help="How many tokens of that window are the sequence's first.",
        ),
        speculation(
            "--draft",
            metavar="DRAFTER",
            help="A small model with the same tokenizer, an EAGLE-3, Medusa or ReDrafter head, ngram or lookahead.",
        ),
        speculation("--draft-ngram", is_flag=True, help="Add n-gram guesses to the drafter's."),
        speculation(
            "--draft-quantization",
            help="The drafter's quantization.  [default: int8 for a small model on a CPU, else as --quantization]",
        ),
        speculation(
            "--max-draft-len",
            type=click.IntRange(0, LONGEST_DRAFT),
            help="The deepest that a draft may be.  [default: 8, or more if the schedule needs it]",
        ),
        speculation(
            "--draft-len-schedule",
            metavar="BATCH:LEN,...",
            callback=_check_schedule,
            help="Draft lengths by batch size, such as 4:4,8:2,32:1.  [default: adaptive]",
        ),
        speculation(
            "--draft-width",
            help="The most children of a node; 1 gives chains.  [default: 4, or 1 where the length is fixed]",
        ),
        speculation("--max-draft-nodes", help="The most nodes in one draft tree.  [default: 16, or --max-draft-len]"),
        speculation("--lookahead", metavar="W,N,G", help="Lanes, n-gram length and guesses.  [default: 4,3,4]"),
        speculation(
            "--medusa-choices", metavar="JSON", help="A fixed tree, such as [[0],[0,0],[1]].  [default: by confidence]"
        ),
        speculation(
            "--draft-ahead/--no-draft-ahead",
            help="Draft while the target verifies.  [default: if the drafter has hardware of its own]",
        ),
        chat("--chat-template", metavar="FILE", help="A Jinja file, or its text, to replace the model's template."),
        chat("--tool-call-parser", metavar="NAME", help="The format of tool calls.  [default: from the template]"),
        chat(
            "--enable-auto-tool-choice", is_flag=True, expose_value=False, help="Accepted, as in vLLM. It is always on."
        ),
        chat("--reasoning-parser", metavar="NAME", help="The format of reasoning.  [default: from the template]"),
        chat(
            "--reasoning-config",
            metavar="JSON",
            help="The markers of reasoning: start, end, separator, answer_tags.  [default: from the template]",
        ),
        chat(
            "--allow-control-tokens",
            is_flag=True,
            help="Read the spelling of a control token in a message as that token. Only for callers that you trust.",
        ),
        batching(
            "--max-num-seqs",
            show_default=False,
            help="The most sequences that run on a target at once.  [default: 64, or 256 on a GPU]",
        ),
        batching("--max-waiting", type=click.IntRange(min=0), help="The most requests that may wait in the queue."),
        batching("--prefill-chunk", type=POSITIVE, help="Prompt tokens in a round.  [default: 66, or 2048 on a GPU]"),
        batching(
            "--kv-cache-tokens", type=POSITIVE, help="The size of each target's KV pool.  [default: from free memory]"
        ),
        batching(
            "--kv-cache-dtype",
            help="The target's keys and values: 'auto' is 16 bits, and 'fp8' or 'fp8_e4m3' is 8, on a GPU only.",
        ),
        batching("--gpu-memory-utilization", help="The share of a GPU that may be in use once the KV pool is made."),
        hardware("--device", help="Where the target runs."),
        hardware(
            "--draft-device",
            help="Where the drafter runs: 'cuda' is a GPU of its own, and 'shared' is the target's first GPU. "
            "A head that shares its target's device, which may be the CPU, runs in the target's process.",
        ),
        hardware("--tensor-parallel-size", most=64, help="Ranks that split the target."),
        hardware(
            "--threads",
            type=click.IntRange(1, 1024),
            help="CPU threads for each worker.  [default: its share of the physical cores]",
        ),
        hardware(
            "--deterministic", is_flag=True, help="Row-invariant GPU kernels: a seed then always gives the same text."
        ),
        hardware("--overlap/--no-overlap", help="Plan each round while the target computes the last."),
        hardware("--enforce-eager", is_flag=True, help="Use no CUDA graphs."),
        cluster("--data-parallel-size", most=1024, help="Replicas of the target."),
        cluster("--draft-replicas", most=1024, help="Replicas of the drafter, which the targets share."),
        cluster("--ray-address", help="Join this Ray cluster: 'auto' or HOST:PORT.  [default: a private Ray]"),
        cluster("--placement", metavar="JSON", help='Ray resources by role: {"draft": {"resources": {"small": 1}}}.'),
        cluster("--placement-timeout", help="Seconds to wait for those resources."),
        cluster("--worker-timeout", help="Seconds of silence after which a worker is replaced."),
        cluster("--worker-tls", is_flag=True, help="Encrypt the calls to workers."),
    ]
    return lambda command: decorated(command, decorators)
