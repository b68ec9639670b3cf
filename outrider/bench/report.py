"""A run's figures, as JSON and as a table."""

import statistics
from collections.abc import Sequence
from typing import Any

from outrider.acceptance import COUNTS, acceptance_ratios
from outrider.bench.load import Run, Sample

_COLUMNS = {
    "requests": ("requests", "d"),
    "tokens": ("tokens", "d"),
    "decode_tok_s": ("decode tok/s", ".1f"),
    "prefill_tok_s": ("prefill tok/s", ".1f"),
    "median_first_token_s": ("first token s", ".2f"),
    "tokens_per_pass": ("tok/pass", ".2f"),
    "unforced_tokens_per_pass": ("unforced", ".2f"),
    "acceptance_rate": ("accepted", ".0%"),
    "mean_accepted_length": ("tok/round", ".2f"),
}


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _figures(samples: Sequence[Sample]) -> dict[str, Any]:
    """Decoding is the tokens after the first over the time after the first. Prefill leaves out cached tokens."""
    tokens = sum(s.output_tokens for s in samples)
    counts = {name: sum(s.speculation.get(name, 0) for s in samples) for name in COUNTS} | {"tokens": tokens}
    return {
        "requests": len(samples),
        "tokens": tokens,
        "cached_tokens": sum(s.cached_tokens for s in samples),
        "decode_tok_s": _ratio(tokens - len(samples), sum(s.decode_seconds for s in samples)),
        "prefill_tok_s": _ratio(
            sum(s.prompt_tokens - s.cached_tokens for s in samples), sum(s.first_token_seconds for s in samples)
        ),
        "median_first_token_s": statistics.median(s.first_token_seconds for s in samples),
        **acceptance_ratios(**counts),
    }


def summarize(run: Run) -> dict[str, Any]:
    overall = _figures(run.samples)
    categories = dict.fromkeys(sample.category for sample in run.samples)
    return {
        "model": run.model,
        **overall,
        "seconds": run.seconds,
        "output_tok_s": overall["tokens"] / run.seconds,
        "phase_shares": {p: _ratio(each, sum(run.phase_seconds.values())) for p, each in run.phase_seconds.items()},
        "by_category": {name: _figures([s for s in run.samples if s.category == name]) for name in categories},
    }


def table(summary: dict[str, Any]) -> str:
    rows = [["category", *(title for title, _ in _COLUMNS.values())]]
    for name, figures in [*summary["by_category"].items(), ("all", summary)]:
        cells = ("-" if figures[key] is None else format(figures[key], style) for key, (_, style) in _COLUMNS.items())
        rows.append([name, *cells])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
    total = f"{summary['output_tok_s']:.1f} output tokens/s over {summary['seconds']:.1f} s"
    lines += ["", f"{total}; {summary['cached_tokens']} prompt tokens were cached"]
    if shares := [f"{phase} {share:.1%}" for phase, share in summary["phase_shares"].items() if share is not None]:
        lines.append(f"of the rounds' time: {', '.join(shares)}")
    return "\n".join(lines)
