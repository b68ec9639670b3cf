"""What workers need of a language model, native or not."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span
from outrider.wire.worker_pb2 import ResetReply


class Output(NamedTuple):
    logits: Tensor  # [rows asked for, vocab]
    hidden_states: dict[int, Tensor]  # [rows, hidden] for each layer asked for, as in the wire's Features


class Model(Protocol):
    kernels: Kernels
    layers_computed: int  # keeps rising during a pass

    def describe(self) -> ResetReply:
        """The fields that say what its cache can do."""

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], hidden_layers: Sequence[int] = ()
    ) -> Output:
        """Compute a row for each token, laid out as `spans` says, and cache it."""

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None: ...
