"""What the heads have in common that read only the target's newest hidden state."""

from collections.abc import Sequence

from torch import Tensor

from outrider.decoding.pipeline import LogitsPipeline
from outrider.wire.worker_pb2 import Features, ResetReply
from outrider.workers.drafters.growth import GrowingDrafter
from outrider.workers.drafters.interface import Draft
from outrider.workers.features import unpack_states


class LastStateDrafter(GrowingDrafter):
    def __init__(self, layers: Sequence[int], pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self._features = Features(layers=layers, newest_only=True)

    def describe(self, reply: ResetReply) -> None:
        reply.features.CopyFrom(self._features)

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        return [draft for draft in drafts if draft.task.max_len and _is_current(draft)]

    def state(self, draft: Draft) -> Tensor:
        """The hidden state from which the target drew the root."""
        return unpack_states(draft.task.hidden_states[-1])[-1]


def _is_current(draft: Draft) -> bool:
    newest = draft.task.hidden_states[-1:]
    return any(states.first_position + states.positions == len(draft.history.tokens) - 1 for states in newest)
