"""The draft workers, and which of them serves each request."""

from collections.abc import Sequence
from functools import partial

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.request import Request
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.hidden_state_backlog import HiddenStateBacklog
from outrider.cluster.speculation.proposal_checks import read_proposals
from outrider.cluster.speculation.shared_drafter import SharedDrafter
from outrider.cluster.worker_client import WorkerClient

_KEPT_CHUNKS = 4  # of hidden states that a head has yet to catch up on
_WHOLE_DEVICE = 1.001  # shares of a device add up to 1, but for rounding


class DraftPool:
    def __init__(
        self,
        clients: Sequence[WorkerClient],
        targets: Sequence[WorkerClient],
        settings: DraftSettings,
        vocab_size: int,
        reach: int = 0,
    ) -> None:
        """There are no `clients` if each target has a resident head."""
        # This is read only for what the draft method decides, which is the same for all.
        self.info = clients[0].info if clients else targets[0].info.resident_head
        self.settings = settings
        self.kept_positions = min(_KEPT_CHUNKS * settings.catch_up_chunk, settings.hidden_state_positions)
        """The most hidden states that a target keeps for one request."""
        if self.info.features.newest_only:
            self.kept_positions = 1
        read = partial(read_proposals, settings=settings, vocab_size=vocab_size)
        self.members = [
            SharedDrafter(client, reach, read, HiddenStateBacklog(self.kept_positions), settings.hidden_state_positions)
            for client in clients
        ]
        self._has_method, self._context = not self.info.external_drafts_only, self.info.max_len
        # Without a draft method, the members only serve external drafts, from inside the targets' processes.
        self.dedicated = self.members if self._has_method else []
        self.enabled = True
        self._targets = targets
        self._assigned: dict[DecoderState, SharedDrafter] = {}

    def drafter_for(self, state: DecoderState) -> SharedDrafter:
        """The first call assigns one. A request stays with its drafter unless that fails while another is ready."""
        drafter = self._assigned.get(state)
        if drafter is None or (len(self.members) > 1 and not drafter.ready and any(d.ready for d in self.members)):
            self.release(state)
            drafter = self._assigned[state] = self._choose(state)
            drafter.states.add(state)
        return drafter

    def release(self, state: DecoderState) -> None:
        if drafter := self._assigned.pop(state, None):
            drafter.release(state)

    def longest_draft(self, request: Request) -> int:
        """0 if nothing is to be drafted for this request."""
        if not self.enabled or request.draft_len == 0 or not (self._has_method or request.has_external_draft):
            return 0
        longest, cap = self.settings.max_draft_len, request.max_draft_len
        return longest if cap is None or cap > longest else cap

    def max_len(self, state: DecoderState) -> int:
        """The deepest that its next draft may be."""
        longest, length = self.longest_draft(state.request), len(state.tokens)
        if length + longest < state.request.longest and length + longest <= self._context:
            return longest
        return min(longest, self.depth_left(state))

    def depth_left(self, state: DecoderState) -> int:
        """A draft must leave room in the output for the target's own token, and fit the drafter's context."""
        return max(0, min(state.request.longest - 1, self._context) - len(state.tokens))

    @property
    def any_drafts_ahead(self) -> bool:
        return any(map(self.drafts_ahead, self.members))

    def drafts_ahead(self, drafter: SharedDrafter) -> bool:
        """Unless a flag decides, a drafter drafts ahead if that takes no cores or GPU time from a target."""
        info = drafter.client.info
        if not info.drafts_ahead:
            return False
        if self.settings.ahead is not None:
            return self.settings.ahead
        shares = [target.info.hardware_share for target in self._targets if target.info.hardware == info.hardware]
        drafters = [each for each in self.members if each.client.info.hardware == info.hardware]
        return not shares or sum(shares) + len(drafters) * info.hardware_share < _WHOLE_DEVICE

    def _choose(self, state: DecoderState) -> SharedDrafter:
        """A ready drafter if there is one, and then by its load and the prefix that it has cached."""
        if len(self.members) == 1:
            return self.members[0]
        return min(self.members, key=lambda d: (not d.ready, d.cache.cost(state, len(d.states))))
