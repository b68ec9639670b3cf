"""Formatting speeds and speculation statistics for the terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outrider.results import Chunk, SpeculationStats


def describe(last: "Chunk") -> str:
    """The statistics that are printed after an answer, from its last chunk."""
    usage, timings, stats = last.usage, last.timings, last.speculation
    assert usage and timings and stats
    if not usage.completion_tokens and last.stop_reason == "timeout":
        return f"timed out before the first token, after {timings.queue:.1f} s in the queue"
    computed = usage.prompt_tokens - usage.cached_tokens
    lines = [f"target      {describe_passes(stats)}"] if stats.passes else []
    lines.append(f"prefill     {computed} tokens, {computed / timings.prefill:.1f} tokens/s")
    if timings.decode:
        speed = (usage.completion_tokens - 1) / timings.decode
        lines.append(f"decode      {usage.completion_tokens} tokens, {speed:.1f} tokens/s")
    lines.append(f"acceptance  {describe_drafts(stats)}")
    lines += [f"warning     {printable(warning)}" for warning in last.warnings]
    return "\n".join(lines)


def describe_passes(stats: "SpeculationStats") -> str:
    """`stats` must count at least one pass."""
    overall = f"{stats.tokens_per_pass:.2f} tokens a pass ({stats.tokens} in {stats.passes})"
    if not stats.forced:
        return overall
    return f"{overall}, or {stats.unforced_tokens_per_pass:.2f} without the {stats.forced} forced"


def describe_drafts(stats: "SpeculationStats") -> str:
    if not stats.drafted:
        return "nothing was drafted"
    share = f"{stats.accepted} of {stats.drafted} drafted tokens ({stats.acceptance_rate:.0%})"
    return f"{share}, in {stats.rounds} of the passes"


def printable(text: str) -> str:
    """A message may quote a request, whose line breaks and escape codes must not act on a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
