"""The limits that the server's flags and a request's own fields put on a draft."""

from dataclasses import dataclass

from outrider.cluster.requests.request import Request
from outrider.shapes import Schedule

MOST_VERDICTS = 16  # that a drafter prepares for when it drafts ahead, for one request
HIDDEN_STATE_BYTES = 32 << 20  # the most that are buffered for one request, or sent in one call
_ADAPTIVE_WIDTH = 4


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    max_draft_len: int = 8
    schedule: Schedule | None = None
    catch_up_chunk: int = 128  # how many committed tokens a drafter that is behind reads in one call
    width: int | None = None
    max_nodes: int = 16
    chains_only: bool = False  # set if some worker's cache cannot hold a tree
    ahead: bool | None = None  # whether to draft ahead; None leaves it to the hardware
    scratch_nodes: int = 0  # that a proposal may have besides `max_nodes`
    hidden_state_bytes: int = HIDDEN_STATE_BYTES

    @property
    def max_inline_lag(self) -> int:
        """How far behind a drafter may be and still catch up within the call that drafts, while the round waits."""
        return max(16, self.max_draft_len + 2)

    def max_len_for(self, request: Request) -> int:
        if request.draft_len == 0:
            return 0
        return self.max_draft_len if request.max_draft_len is None else min(self.max_draft_len, request.max_draft_len)

    def fixed_length(self, request: Request, batch_size: int) -> int | None:
        """The length that the request or the schedule sets. None leaves it to the draft-length controller."""
        if request.draft_len is not None:
            return request.draft_len
        return self.schedule(batch_size) if self.schedule else None

    def tree_shape(self, request: Request, max_len: int, is_ahead: bool = False) -> tuple[int, int]:
        """The width, and the most nodes.

        By default a draft branches only if its length is adaptive, because only then is it trimmed to what pays. A
        draft that is made ahead does not, because the drafter's rows are better spent on more verdicts.
        """
        may_branch = self.fixed_length(request, 1) is None and not is_ahead
        width = request.draft_width or self.width or (_ADAPTIVE_WIDTH if may_branch else 1)
        if width == 1 or self.chains_only or not max_len:
            return 1, min(max_len, self.max_nodes)
        return width, self.max_nodes
