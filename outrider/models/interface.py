"""What workers need of a language model, native or not."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span
from outrider.pages import CacheGroup


class Output(NamedTuple):
    logits: Tensor  # [rows asked for, vocab]
    hidden_states: dict[int, Tensor]  # [rows, hidden] for each layer asked for, as in the wire's Features
    experts_read: Tensor | None = None  # how many (layer, expert) pairs the pass used: one integer, on the device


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
        self, tokens: Sequence[int], spans: Sequence[Span], logit_rows: Sequence[int], taps: Sequence[int] = ()
    ) -> Output:
        """Compute a row for each token, laid out as `spans` says, and cache it."""

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        """Copy KV entries from slots to slots, or in a recurrent group whole states."""
