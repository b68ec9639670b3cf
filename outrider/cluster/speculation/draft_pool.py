"""The draft workers, and which of them serves each request."""

from collections.abc import Sequence
from functools import partial

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.request import Request
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.proposal_checks import is_sound
from outrider.cluster.speculation.shared_drafter import SharedDrafter
from outrider.cluster.worker_client import WorkerClient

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
        check = partial(is_sound, settings=settings, vocab_size=vocab_size)
        self.members = [SharedDrafter(client, reach, check, settings.hidden_state_bytes) for client in clients]
        self.settings = settings
        self.info = clients[0].info  # read only for what the draft method decides, which is the same for all
        # Without a draft method, the members only serve external drafts, from inside the targets' processes.
        self.dedicated = [] if self.info.external_drafts_only else self.members
        self.enabled = True
        self._targets = targets
        self._assigned: dict[DecoderState, SharedDrafter] = {}

    def drafter_for(self, state: DecoderState) -> SharedDrafter:
        """The first call assigns one. A request stays with its drafter unless that fails while another is ready."""
        drafter = self._assigned.get(state)
        if drafter is None or (not drafter.ready and any(other.ready for other in self.members)):
            self.release(state)
            drafter = self._assigned[state] = self._choose(state)
            drafter.states.add(state)
        return drafter

    def release(self, state: DecoderState) -> None:
        if drafter := self._assigned.pop(state, None):
            drafter.release(state)

    def max_draft_len(self, request: Request) -> int:
        """0 if nothing is to be drafted for this request."""
        has_drafter = self.dedicated or request.settings.external_draft.tokens
        return self.settings.max_len_for(request) if self.enabled and has_drafter else 0

    def depth_left(self, state: DecoderState) -> int:
        """A draft must leave room in the output for the target's own token, and fit the drafter's context."""
        in_output = state.request.max_tokens - state.output_len - 1
        in_context = self.info.max_len - len(state.tokens)
        return max(0, min(in_output, in_context))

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
