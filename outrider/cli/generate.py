"""`outrider generate`."""

from typing import TYPE_CHECKING, Any

import click

from outrider.cli.common import engine_options, run_until_signal
from outrider.config import EngineConfig

if TYPE_CHECKING:
    from outrider.results import Completion


@click.command()
@engine_options
@click.option("--prompt", required=True, help="Sent as a user's message, if the model has a chat template.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--max-tokens", type=int, help="[default: 256, or what the context has room for]")
@click.option("--temperature", type=float, default=0.0, help="0 is greedy.")
@click.option("--top-p", type=float)
@click.option("--top-k", type=int)
@click.option("--seed", type=int)
def generate(prompt: str, raw: bool, **flags: Any) -> None:
    """Stream one answer from MODEL, then print its speed and acceptance."""
    fields = {name: flags.pop(name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")}
    if not run_until_signal(_generate(EngineConfig(**flags), prompt, raw, fields)):
        raise click.Abort


async def _generate(config: EngineConfig, prompt: str, raw: bool, fields: dict[str, Any]) -> None:
    from outrider.api.schema import Chat, Message, Options, Text
    from outrider.launch import launch
    from outrider.results import Completion

    options = Options.parse(fields)
    async with launch(config) as engine:
        as_chat = engine.model.tokenizer.chat_template and not raw
        source = Chat(messages=[Message(role="user", content=prompt)]) if as_chat else Text(prompt=prompt)
        responses = []
        async for response in await engine.generate(source, options, default_max_tokens=256):
            click.echo(response.text, nl=False)
            responses.append(response)
        click.echo()
        click.echo(f"\n{describe(Completion.of(responses))}", err=True)


def describe(completion: "Completion") -> str:
    usage, timings, stats = completion.usage, completion.timings, completion.speculation
    lines = [f"prefill     {usage.prompt_tokens} tokens, {usage.prompt_tokens / timings.prefill:.1f} tokens/s"]
    if usage.completion_tokens > 1:
        speed = (usage.completion_tokens - 1) / timings.decode
        lines.append(f"decode      {usage.completion_tokens} tokens, {speed:.1f} tokens/s")
    if stats.drafted:
        share = f"{stats.accepted} of {stats.drafted} drafted tokens ({stats.acceptance_rate:.0%})"
        lines.append(f"acceptance  {share}, {stats.mean_accepted_length:.2f} tokens a round")
    else:
        lines.append("acceptance  nothing was drafted")
    return "\n".join(lines)
