"""What workers need of a language model, native or not."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span
from outrider.pages import CacheGroup

Indices = Sequence[int] | NDArray[Any]

Moves = Mapping[int, tuple[Sequence[int], Sequence[int]]]
"""By cache group, the slots to copy from and the slots to copy to."""


class Output(NamedTuple):
    """Its hidden states and extras last only until the model's next pass."""

    logits: Tensor  # [rows asked for, vocab]
    hidden_states: dict[int, Tensor]  # [rows, hidden] for each layer asked for, as in the wire's Features
    experts_read: Tensor | None = None  # how many (layer, expert) pairs the pass used: one integer, on the device
    extras: Sequence[Tensor] = ()


class ExpertCounts(NamedTuple):
    total: int  # (layer, expert) pairs
    per_row: int  # how many of those one row uses
    weight_share: float  # the experts' share of the bytes of all matrices


class Abilities(NamedTuple):
    pages: int
    max_len: int
    cache: Literal["paged", "private", "checkpointed"] = "paged"  # as in the wire's CacheKind
    runs_on: str = ""  # the name to report in place of the kernels'
    warnings: Sequence[str] = ()
    rank_pids: Sequence[int] = ()
    groups: Sequence[CacheGroup] = ()  # of a native model; the first has `pages`
    experts: ExpertCounts | None = None


class Model(Protocol):
    kernels: Kernels
    vocab_size: int  # how many tokens it embeds

    @property
    def progress(self) -> int:
        """Rises with each pass, and within a long one with each layer."""

    def abilities(self) -> Abilities: ...

    def forward(
        self,
        tokens: Indices,
        spans: Sequence[Span],
        logit_rows: Indices,
        taps: Sequence[int] = (),
        moves: Moves | None = None,
        extras: Sequence[NDArray[Any]] = (),
    ) -> Output:
        """Make the `moves`. Then compute a row for each token, laid out as `spans` says, and cache it.

        `extras` are the caller's own arrays of integers, which reach the device in the pass's one upload.
        """

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        """Copy KV entries from slots to slots, or in a recurrent group whole states."""
