"""The back end that says what each operation means: plain torch, on any device, and slow.

It is not row-invariant, because torch picks its summation order by shape.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.interface import Draws, Masks, Mover, Step, StepSpec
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
from outrider.kernels.reference.logits import apply_edits, noisy_scores, rules_of
from outrider.kernels.sampling import SampledRows, SamplingTable
from outrider.kernels.transfer import upload
from outrider.kernels.weights import WeightFormat


class ReferenceKernels:
    """Also the base of the other back ends, which replace what they do better."""

    queues_work = False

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
        return Step(spec, self.device)

    def graph(self, compute: Callable[[], Tensor], fill: Callable[[int], None]) -> Callable[[], Tensor]:
        return compute

    def process(
        self, logits: Tensor, rows: SampledRows, vocab: int, columns: Tensor | None = None, masks: Masks | None = None
    ) -> Tensor:
        edited = rows.table.edited
        edits = {row: edited[slot] for row, slot in enumerate(rows.slots.tolist()) if slot in edited} if edited else {}
        if columns is None:
            scores = logits[:, :vocab].to(torch.float32, copy=bool(edits or masks))
        else:
            padded = functional.pad(logits.float(), (1, 0), value=-math.inf)
            scores = padded.gather(1, (columns[:vocab] + 1).expand(len(logits), -1))
        for row, sampling in edits.items():
            apply_edits(scores[row], sampling, rows.paths[row])
        for row, allowed in (masks or {}).items():
            scores[row].masked_fill_(upload(~allowed, scores.device, bool), -math.inf)
        return scores

    def count(self, table: SamplingTable, slots: Tensor, tokens: Tensor) -> None:
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            counts = table.edited[slot].counts
            assert counts is not None
            counts[1, token] += 1

    def draw(self, scores: Tensor, rows: SampledRows, count: int = 1) -> Draws:
        noisy = torch.stack([*map(noisy_scores, scores, rules_of(rows))]) if len(scores) else scores.clone()
        shares, tokens, confidences = noisy.softmax(1), [], []
        for _ in range(count):
            tokens.append(best := noisy.argmax(1, keepdim=True))
            confidences.append(shares.gather(1, best))
            noisy.scatter_(1, best, -math.inf)
            shares.scatter_(1, best, confidences[-1] * 0)
        return Draws(torch.cat(tokens, 1).int(), torch.cat(confidences, 1))

    def accept(self, draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
        drawn, nodes, paths = draws.tolist(), list(zip(tokens.tolist(), parents.tolist(), strict=True)), []
        for root, end in itertools.pairwise(bounds.tolist()):
            path = [root]
            for row in range(root + 1, end):
                if nodes[row] == (drawn[path[-1]], path[-1] - root):
                    path.append(row)
            paths.append((path + path[-1:] * length)[:length])
        return upload(paths, draws.device, np.int32).view(len(paths), length)
