"""A mixture of experts."""

import torch
from torch import Tensor

from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import ExpertsSpec
from outrider.kernels.reference.linear import ReferenceLinear


def best_experts(scores: Tensor, top_k: int) -> Tensor:
    """[rows, top_k], the best first."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :top_k]


class ReferenceExperts:
    def __init__(self, spec: ExpertsSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._gate_up = [ReferenceLinear(expert, device, dtype) for expert in spec.gate_up]
        self._down = [ReferenceLinear(expert, device, dtype) for expert in spec.down]
        self._top_k, self._renormalize, self._counter = spec.top_k, spec.renormalize, spec.counter
        self._scales = spec.scales.to(device, copy=True)

    def __call__(self, x: Tensor, scores: Tensor, layout: RowLayout, residual: Tensor | None = None) -> Tensor:
        chosen, scores = best_experts(scores, self._top_k), scores.float()
        shares = scores.gather(1, chosen).softmax(1) if self._renormalize else scores.softmax(1).gather(1, chosen)
        shares = shares * self._scales[chosen]
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            out[rows] += self._down[expert](self._gate_up[expert](x[rows])) * shares[rows, places, None]
            self._counter += 1
        return (out if residual is None else out + residual).to(x.dtype)
