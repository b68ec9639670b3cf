"""Editing a row of logits, and the scores from which a token is drawn."""

import math

import torch
from torch import Tensor

from outrider.kernels.interface import DrawRule, RowEdit
from outrider.kernels.noise import gumbel_noise
from outrider.kernels.transfer import upload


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


def apply_edit(scores: Tensor, edit: RowEdit) -> None:
    if edit.bias is not None:
        scores += edit.bias
    if edit.counts is not None:
        path = upload(edit.path, scores.device)
        in_output = edit.counts[1].index_add(0, path, scores.new_ones(len(path)))
        lowered = torch.where(scores < 0, scores * edit.repetition, scores / edit.repetition)
        scores.copy_(torch.where(edit.counts[0] + in_output > 0, lowered, scores))
        scores -= in_output * edit.frequency + in_output.sign() * edit.presence
    if edit.allowed is not None:
        scores.masked_fill_(upload(~edit.allowed, scores.device, bool), -math.inf)
