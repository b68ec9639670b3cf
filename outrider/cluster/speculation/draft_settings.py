"""The limits that the server's flags and a request's own fields put on a draft."""

from dataclasses import dataclass
from functools import cached_property

from outrider.shapes import ADAPTIVE_WIDTH, Schedule

MOST_VERDICTS = 16  # that a drafter prepares for when it drafts ahead, for one request
HIDDEN_STATE_BYTES = 32 << 20  # the most that a target keeps for one request, or that a head takes in one call


@dataclass(frozen=True, kw_only=True, eq=False)
class DraftSettings:
    max_draft_len: int = 8
    schedule: Schedule | None = None
    catch_up_chunk: int = 128  # how many committed tokens a drafter that is behind reads in one call
    width: int | None = None
    max_nodes: int = 16
    chains_only: bool = False  # set if some worker's cache cannot hold a tree
    ahead: bool | None = None  # whether to draft ahead; None leaves it to the hardware
    scratch_nodes: int = 0  # that a proposal may have besides `max_nodes`
    hidden_state_positions: int = 2**20  # how many fit in `HIDDEN_STATE_BYTES`

    @cached_property
    def max_inline_lag(self) -> int:
        """How far behind a drafter may be and still catch up within the call that drafts, while the round waits."""
        return max(16, self.max_draft_len + 2)

    def scheduled_length(self, batch_size: int) -> int | None:
        """For requests that set none of their own. None leaves it to the draft-length controller."""
        return self.schedule(batch_size) if self.schedule else None

    def tree_shape(self, width: int | None, max_len: int, may_branch: bool) -> tuple[int, int]:
        """The width, and the most nodes, given a request's own `width`.

        By default a draft branches only if its length is adaptive, because only then is it trimmed to what pays. A
        draft that is made ahead does not, because the drafter's rows are better spent on more verdicts.
        """
        width = width or self.width or (ADAPTIVE_WIDTH if may_branch and not self.schedule else 1)
        if width == 1 or self.chains_only or not max_len:
            return 1, min(max_len, self.max_nodes)
        return width, self.max_nodes
