"""Classic p/q acceptance (rejection sampling) of an external draft, for callers who ask for it.

It is implemented as another way for the target to draw. The draw is the draft's token with probability min(1, p/q), and
otherwise comes from max(p - q, 0), where that token has no mass. The usual acceptance walk then accepts exactly what
p/q would, however many rounds the draft is spread over.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.decoding.history import History
from outrider.kernels.noise import gumbel_noise
from outrider.kernels.reference.logits import DrawRule, filtered_scores
from outrider.kernels.transfer import upload


def classic_draw(scores: Tensor, history: History, path: Sequence[int]) -> Tensor | None:
    """Returns the token, or None if the usual draw applies: when greedy, past the draft's end, or after a rejection."""
    draft, index = history.settings.external_draft, history.output_len(path)
    sampling = history.sampling
    if not sampling.temperature or not 0 <= index < len(draft.distributions):
        return None
    if [*history.tokens[history.settings.prompt_len :], *path] != draft.tokens[:index]:
        return None

    token, given = draft.tokens[index], draft.distributions[index]
    rule = DrawRule(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    p = filtered_scores(scores, rule).double().softmax(0)
    dense = np.zeros(len(p))
    dense[list(given.tokens)] = list(given.probabilities)
    q = upload(dense, p.device, np.float64)
    # Both choices use fresh noise, because the caller may have sampled the draft with the same seed.
    uniform = history.noise_key(path, " accept") / 2**64
    noise = gumbel_noise(history.noise_key(path, " residual"), torch.arange(len(p), device=p.device))
    residual = (p - q).clamp(min=0)
    return torch.where((uniform * q[token] < p[token]) | ~residual.any(), token, (residual.log() + noise).argmax())
