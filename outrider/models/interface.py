"""What workers need of a language model, native or not."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span


class Output(NamedTuple):
    logits: Tensor  # [rows asked for, vocab]
    hidden_states: dict[int, Tensor]  # [rows, hidden] for each layer asked for, as in the wire's Features


class Abilities(NamedTuple):
    pages: int
    max_len: int
    cache: Literal["paged", "private", "checkpointed"] = "paged"  # as in the wire's CacheKind
    runs_on: str = ""  # if not on the kernels
    warnings: Sequence[str] = ()
    rank_pids: Sequence[int] = ()


class Model(Protocol):
    kernels: Kernels

    @property
    def progress(self) -> int:
        """Rises with each pass, and within a long one with each layer."""

    def abilities(self) -> Abilities: ...

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], taps: Sequence[int] = ()
    ) -> Output:
        """Compute a row for each token, laid out as `spans` says, and cache it."""

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None: ...
