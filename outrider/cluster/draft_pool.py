"""The drafters, and which of them serves each request."""

from collections.abc import Sequence

from outrider.cluster.decoder import DecoderState
from outrider.cluster.draft_settings import DraftSettings
from outrider.cluster.link import WorkerLink
from outrider.cluster.mirror import Eviction
from outrider.cluster.shared_drafter import SharedDrafter
from outrider.cluster.trees import depths, without_scratch
from outrider.wire.bands import PRIORS
from outrider.wire.worker_pb2 import Proposal, ProposeTask


class DraftPool:
    def __init__(
        self,
        links: Sequence[WorkerLink],
        targets: Sequence[WorkerLink],
        settings: DraftSettings,
        vocab_size: int,
        eviction: Eviction | None = None,
    ) -> None:
        self.members = [SharedDrafter(link, eviction, self._is_sound) for link in links]
        self.settings = settings
        self.info = links[0].info  # as far as the draft method decides it, all have the same
        self.enabled = True
        self._targets = targets
        self._vocab_size = vocab_size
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

    def depth_left(self, state: DecoderState) -> int:
        """A draft leaves room for the target's own token, and stays within the drafter's context."""
        return max(0, min(state.request.max_tokens - state.output_len - 1, self.info.max_len - len(state.tokens)))

    @property
    def any_drafts_ahead(self) -> bool:
        return any(map(self.drafts_ahead, self.members))

    def drafts_ahead(self, drafter: SharedDrafter) -> bool:
        """Unless it is set, only where that takes no time from a target."""
        info = drafter.link.info
        if not info.drafts_ahead or self.settings.ahead is not None:
            return info.drafts_ahead and bool(self.settings.ahead)
        shares = [target.info.hardware_share for target in self._targets if target.info.hardware == info.hardware]
        drafters = sum(each.link.info.hardware == info.hardware for each in self.members)
        return not shares or sum(shares) + drafters * info.hardware_share < 1.001

    def _is_sound(self, proposal: Proposal, task: ProposeTask) -> bool:
        """What would crash the target must stop here."""
        tree = proposal.tree
        return (
            proposal.stored <= len(proposal.bands) == len(tree.tokens) - tree.scratch
            and len(tree.tokens) == len(tree.parents)
            and all(
                parent == i or (parent < i and not self.settings.chains_only) for i, parent in enumerate(tree.parents)
            )
            and max(depths(without_scratch(tree))) <= task.max_len
            and max(depths(tree)) <= task.scratch_depth
            and max(tree.tokens, default=0) < self._vocab_size
            and max(proposal.bands, default=0) < len(PRIORS)
            and all(self._is_sound(b.proposal, task) and not b.proposal.tree.scratch for b in proposal.branches)
        )
