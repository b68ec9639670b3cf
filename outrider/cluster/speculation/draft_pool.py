"""The drafters, and which of them serves each request."""

from collections.abc import Sequence
from functools import partial

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.request import Request
from outrider.cluster.scheduling.kv_cache_manager import Eviction
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.proposal_checks import is_sound
from outrider.cluster.speculation.shared_drafter import SharedDrafter
from outrider.cluster.worker_client import WorkerClient


class DraftPool:
    def __init__(
        self,
        clients: Sequence[WorkerClient],
        targets: Sequence[WorkerClient],
        settings: DraftSettings,
        vocab_size: int,
        eviction: Eviction | None = None,
    ) -> None:
        check = partial(is_sound, settings=settings, vocab_size=vocab_size)
        self.members = [SharedDrafter(client, eviction, check, settings.hidden_state_bytes) for client in clients]
        self.settings = settings
        self.info = clients[0].info  # as far as the draft method decides it, all have the same
        # Without a draft method, the members only serve external drafts, from inside the targets' processes.
        self.dedicated = [] if self.info.external_drafts_only else self.members
        self.enabled = True
        self._targets = targets
        self._serving: dict[DecoderState, SharedDrafter] = {}

    def of(self, state: DecoderState) -> SharedDrafter:
        """Chosen by load and cached prefix. A request stays with it unless it fails."""
        drafter = self._serving.get(state)
        if drafter is None or (not drafter.ready and any(other.ready for other in self.members)):
            self.release(state)
            drafter = self.members[0]
            if len(self.members) > 1:
                drafter = min(self.members, key=lambda d: (not d.ready, d.cache.cost(state, len(d.states))))
            drafter.states.add(state)
            self._serving[state] = drafter
        return drafter

    def release(self, state: DecoderState) -> None:
        if drafter := self._serving.pop(state, None):
            drafter.release(state)

    def max_draft_len(self, request: Request) -> int:
        """0 if nothing is to be drafted for this request."""
        has_drafter = self.dedicated or request.settings.external_draft.tokens
        return self.settings.cap(request) if self.enabled and has_drafter else 0

    def depth_left(self, state: DecoderState) -> int:
        """A draft leaves room for the target's own token, and stays within the drafter's context."""
        return max(0, min(state.request.max_tokens - state.output_len - 1, self.info.max_len - len(state.tokens)))

    @property
    def any_drafts_ahead(self) -> bool:
        return any(map(self.drafts_ahead, self.members))

    def drafts_ahead(self, drafter: SharedDrafter) -> bool:
        """Unless it is set, only where that takes no time from a target."""
        info = drafter.client.info
        if not info.drafts_ahead or self.settings.ahead is not None:
            return info.drafts_ahead and bool(self.settings.ahead)
        shares = [target.info.hardware_share for target in self._targets if target.info.hardware == info.hardware]
        drafters = sum(each.client.info.hardware == info.hardware for each in self.members)
        return not shares or sum(shares) + drafters * info.hardware_share < 1.001
