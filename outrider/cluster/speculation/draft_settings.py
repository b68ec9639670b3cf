"""What the server's settings and a request's own allow a draft to be."""

from dataclasses import dataclass

from outrider.cluster.requests.request import Request
from outrider.shapes import Schedule

MOST_VERDICTS = 16  # that a drafter prepares for ahead, for one request
HIDDEN_STATE_BYTES = 32 << 20  # of hidden states, kept for one request or sent in one call
_ADAPTIVE_WIDTH = 4


@dataclass(frozen=True)
class DraftSettings:
    max_draft_len: int = 8
    schedule: Schedule | None = None
    catch_up_chunk: int = 128  # tokens in one call
    width: int | None = None
    max_nodes: int = 16
    chains_only: bool = False  # a worker's cache takes no branches
    ahead: bool | None = None  # None leaves it to the hardware
    scratch_nodes: int = 0  # in a proposal, besides `max_nodes`
    hidden_state_bytes: int = HIDDEN_STATE_BYTES

    @property
    def max_inline_lag(self) -> int:
        """How many tokens the drafter may catch up on while a round waits for it."""
        return max(16, self.max_draft_len + 2)

    def cap(self, request: Request) -> int:
        if request.draft_len == 0:
            return 0
        return self.max_draft_len if request.max_draft_len is None else min(self.max_draft_len, request.max_draft_len)

    def given_length(self, request: Request, batch_size: int) -> int | None:
        """None leaves it to the measurements."""
        if request.draft_len is not None:
            return request.draft_len
        return self.schedule(batch_size) if self.schedule else None

    def shape(self, request: Request, max_len: int, is_ahead: bool = False) -> tuple[int, int]:
        """The width and the nodes. Where nobody has said, only a tree that will be trimmed to fit its cost branches.

        Ahead, the drafter's rows are better spent on more verdicts.
        """
        is_adaptive = self.given_length(request, 1) is None and not is_ahead
        width = request.draft_width or self.width or (_ADAPTIVE_WIDTH if is_adaptive else 1)
        if width == 1 or self.chains_only or not max_len:
            return 1, min(max_len, self.max_nodes)
        return width, self.max_nodes
