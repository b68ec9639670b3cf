"""Making int8 exact for a sequence's first token.

That token's activations are a hundred times the others': an early layer writes them and a late one takes them away
again, and rounding would leave a large remainder. So one such token is passed through the model while it loads, and
each matrix is told the input that reaches it, for which it then gets a correction of rank one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from outrider.kernels.layout import Span, upload_layouts
from outrider.kernels.operations import ExpertsSpec, LinearSpec
from outrider.kernels.program import HIDDEN, Instruction, Operation, first_values, run
from outrider.kernels.reference.experts import best_experts
from outrider.kernels.reference.linear import ReferenceLinear
from outrider.kernels.weights import Weight
from outrider.pages import CacheGroup


class Calibration:
    """It keeps one step ahead of the building, so that each weight is read from disk once."""

    def __init__(self, embedded: Tensor, groups: Sequence[CacheGroup]) -> None:
        """`embedded` is the first token's row of input."""
        layouts, _ = upload_layouts([Span([0], 0, 1)], groups, embedded.device)
        self._values: dict[str, Any] = first_values(embedded, layouts)

    def calibrated(self, instruction: Instruction[object]) -> Instruction[object]:
        spec, inputs = instruction.operation, [self._values[name] for name in instruction.inputs]
        if isinstance(spec, LinearSpec):
            spec = replace(spec, exact_for=inputs[0][0])
        elif isinstance(spec, ExpertsSpec):
            spec = _calibrated_experts(spec, x=inputs[0], scores=inputs[1])
        return instruction._replace(operation=spec)

    def advance(self, built: Instruction[Operation]) -> None:
        run([built], self._values)

    def calibrated_head(self, head: LinearSpec) -> LinearSpec:
        return replace(head, exact_for=self._values[HIDDEN][0])


def _calibrated_experts(spec: ExpertsSpec, x: Tensor, scores: Tensor) -> ExpertsSpec:
    """Only the experts that the token chooses have an input for their down projection."""
    down = list(spec.down)
    for expert in best_experts(scores, spec.top_k)[0].tolist():
        exact = replace(spec.gate_up[expert], weight=Weight(spec.gate_up[expert].weight.values))
        down[expert] = replace(down[expert], exact_for=ReferenceLinear(exact, x.device, x.dtype)(x)[0])
    return replace(spec, gate_up=[replace(gate_up, exact_for=x[0]) for gate_up in spec.gate_up], down=down)
