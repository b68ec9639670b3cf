"""What the drafters that run a draft head have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from outrider.config import EngineConfig
from outrider.decoding.pipeline import LogitsPipeline
from outrider.models.heads import Head, HeadConfig
from outrider.wire.worker_pb2 import Features, ResetReply
from outrider.workers.drafters.growth import GrowingDrafter
from outrider.workers.drafters.interface import Draft, Drafter, DrafterContext
from outrider.workers.features import unpack_states


class HeadDrafter(GrowingDrafter):
    layout: ClassVar[type[HeadConfig]]  # recognises and reads the checkpoints of this kind of head

    @classmethod
    def check_flags(cls, head: Head[Any], flags: EngineConfig) -> None:
        """Raises `StartupError` if a flag does not suit this head. It is called before any worker starts."""

    @classmethod
    def create(cls, context: DrafterContext) -> Drafter:
        assert context.head
        return cls.load(context.head, context)

    @classmethod
    @abstractmethod
    def load(cls, head: Head[Any], context: DrafterContext) -> Self:
        """`head.config` is an instance of `layout`."""


class LastStateDrafter(HeadDrafter):
    """For a head that reads only the target's newest hidden state, and so needs no cache."""

    def __init__(self, layers: Sequence[int], pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self._features = Features(layers=layers, newest_only=True)

    def describe(self, reply: ResetReply) -> None:
        reply.features.CopyFrom(self._features)

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        return [draft for draft in drafts if draft.task.max_len and _has_newest_state(draft)]

    def state(self, draft: Draft) -> Tensor:
        """The hidden state from which the target drew the root."""
        return unpack_states(draft.task.hidden_states[-1])[-1]


def _has_newest_state(draft: Draft) -> bool:
    if not draft.task.hidden_states:
        return False
    newest = draft.task.hidden_states[-1]
    return newest.first_position + newest.positions == len(draft.history.tokens) - 1
