"""Having a back end build the operations that a layer's specs describe."""

from collections.abc import Callable
from typing import Any

from outrider.kernels.interface import Kernels
from outrider.kernels.operations import (
    AddNormSpec,
    Attention,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GateSpec,
    LinearSpec,
)
from outrider.kernels.program import Instruction, Operation


class OperationBuilder:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._builders: dict[type, Callable[[Any], Operation]] = {
            LinearSpec: kernels.linear,
            ExpertsSpec: kernels.experts,
            DeltaNetSpec: kernels.delta_net,
            AddNormSpec: kernels.add_norm,
            GateSpec: kernels.gate,
        }
        self._attention_of: dict[int, Attention] = {}
        self.caches: dict[str, list[Any]] = {}
        """The operations that have a cache of their own, by the name of their group's layout."""

    def build(self, instruction: Instruction[object], layer: int) -> Instruction[Operation]:
        spec, inputs, output = instruction
        if callable(spec):  # it needs no back end
            return Instruction(spec, inputs, output)
        if isinstance(spec, AttentionSpec):
            if spec.kv_layer is not None:
                return Instruction(self._kernels.attention(spec, self._attention_of[spec.kv_layer]), inputs, output)
            self._attention_of[layer] = self._kernels.attention(spec)
            operation: Operation = self._attention_of[layer]
        else:
            operation = self._builders[type(spec)](spec)
        if isinstance(spec, AttentionSpec | DeltaNetSpec):
            self.caches.setdefault(inputs[1], []).append(operation)
        return Instruction(operation, inputs, output)
