"""The back end that says what each operation means: plain torch, on any device, and slow.

It is not row-invariant, because torch picks its summation order by shape.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.interface import DrawRule, Draws, Guesses, Mover, RowEdit, Step, StepSpec
from outrider.kernels.operations import (
    AddNorm,
    AddNormSpec,
    Attention,
    AttentionSpec,
    DeltaNet,
    DeltaNetSpec,
    Experts,
    ExpertsSpec,
    Gate,
    GateSpec,
    Linear,
    LinearSpec,
)
from outrider.kernels.reference.attention import ReferenceAttention
from outrider.kernels.reference.delta_net import ReferenceDeltaNet
from outrider.kernels.reference.experts import ReferenceExperts
from outrider.kernels.reference.linear import ReferenceAddNorm, ReferenceGate, ReferenceLinear
from outrider.kernels.reference.logits import apply_edit, noisy_scores
from outrider.kernels.transfer import upload
from outrider.kernels.weights import WeightFormat


class ReferenceKernels:
    """Also the base of the other back ends, which replace what they do better."""

    def __init__(self, device: torch.device) -> None:
        self.name, self.device = "reference", device
        self.warnings: list[str] = []

    def activation_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else checkpoint

    def bytes_per_weight(self, checkpoint: torch.dtype, format: WeightFormat) -> float:
        return format.bytes_per_weight(self.activation_dtype(checkpoint))

    def linear(self, spec: LinearSpec) -> Linear:
        return ReferenceLinear(spec, self.device, self.activation_dtype(spec.weight.values.dtype))

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        return ReferenceAttention(spec, self.device, self.activation_dtype(spec.dtype), shared)

    def experts(self, spec: ExpertsSpec) -> Experts:
        return ReferenceExperts(spec, self.device, self.activation_dtype(spec.down[0].weight.values.dtype))

    def delta_net(self, spec: DeltaNetSpec) -> DeltaNet:
        return ReferenceDeltaNet(spec, self.device)

    def add_norm(self, spec: AddNormSpec) -> AddNorm:
        return ReferenceAddNorm(spec, self.device)

    def gate(self, spec: GateSpec) -> Gate:
        return ReferenceGate(spec)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        def move(sources: Tensor, destinations: Tensor) -> None:
            for layer in layers:
                layer.keys[destinations] = layer.keys[sources]
                layer.values[destinations] = layer.values[sources]

        return move

    def step(self, spec: StepSpec) -> Step:
        return spec.eagerly

    def process(self, logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            scores = logits[:, :vocab].to(torch.float32, copy=True)
        else:
            padded = functional.pad(logits.float(), (1, 0), value=-math.inf)
            scores = padded.gather(1, (columns[:vocab] + 1).expand(len(logits), -1))
        for row, edit in zip(scores, edits, strict=True):
            apply_edit(row, edit)
        return scores

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        noisy = torch.stack([*map(noisy_scores, scores, rules)]) if rules else scores.clone()
        shares, tokens, confidences = noisy.softmax(1), [], []
        for _ in range(count):
            tokens.append(best := noisy.argmax(1, keepdim=True))
            confidences.append(shares.gather(1, best))
            noisy.scatter_(1, best, -math.inf)
            shares.scatter_(1, best, confidences[-1] * 0)
        return Draws(torch.cat(tokens, 1).int(), torch.cat(confidences, 1))

    def accept(self, draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
        drawn, paths = draws.tolist(), []
        for root, tokens, parents in trees:
            path = [0]
            for node, (token, parent) in enumerate(zip(tokens, parents, strict=True), 1):
                if parent == path[-1] and token == drawn[root + parent]:
                    path.append(node)
            paths.append(path + path[-1:] * (depth + 1 - len(path)))
        return upload(paths, draws.device).view(len(trees), depth + 1)
