"""Editing a row of logits, and the scores from which a token is drawn."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels.noise import gumbel_noise
from outrider.kernels.sampling import SampledRows, Sampling


class DrawRule(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise_key: int = 0


def rules_of(rows: SampledRows) -> list[DrawRule]:
    filters = rows.table.entries[rows.slots, :4].tolist()
    keys = [low % 2**32 | high % 2**32 << 32 for low, high in rows.keys.tolist()]
    return [DrawRule(t, int(k), p, least, key) for (t, k, p, least), key in zip(filters, keys, strict=True)]


def filtered_scores(logits: Tensor, rule: DrawRule) -> Tensor:
    """One row's logits after temperature, which must not be 0, and the filters."""
    scores = (logits - logits.max()) / rule.temperature
    if 0 < rule.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(rule.top_k).values[-1], -torch.inf)
    if rule.top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(0).cumsum(0) < rule.top_p).sum().clamp(max=len(scores) - 1)
        scores = scores.masked_fill(scores < ranked.gather(0, last[None]), -torch.inf)
    if rule.min_p > 0:
        scores = scores.masked_fill(scores < math.log(rule.min_p), -torch.inf)
    return scores


def noisy_scores(logits: Tensor, rule: DrawRule) -> Tensor:
    if rule.temperature == 0:
        return logits
    return filtered_scores(logits, rule) + gumbel_noise(rule.noise_key, torch.arange(len(logits), device=logits.device))


def apply_edits(scores: Tensor, sampling: Sampling, path: Tensor) -> None:
    if sampling.bias is not None:
        scores += sampling.bias
    if sampling.counts is not None:
        in_output = sampling.counts[1].index_add(0, path.clamp(min=0), (path >= 0).float())
        lowered = torch.where(scores < 0, scores * sampling.repetition, scores / sampling.repetition)
        scores.copy_(torch.where(sampling.counts[0] + in_output > 0, lowered, scores))
        scores -= in_output * sampling.frequency + in_output.sign() * sampling.presence
