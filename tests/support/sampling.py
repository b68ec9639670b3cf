"""Draws from rules that are listed row by row."""

from typing import NamedTuple

from outrider.kernels.sampling import SampledRows, Sampling, SamplingTable


class DrawRule(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    noise_key: int = 0
    min_p: float = 0.0


def draw(kernels, scores, rules, count=1):
    settings = [Sampling(rule.temperature, rule.top_k, rule.top_p, rule.min_p) for rule in rules]
    table = SamplingTable(scores.device, scores.shape[1], len(rules))
    return kernels.draw(scores, SampledRows.of(table, settings, [rule.noise_key for rule in rules]), count)
