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
from outrider.workers.drafters.on_device import Unread
from outrider.workers.sequences import CachedSequence


class HeadDrafter(GrowingDrafter):
    layout: ClassVar[type[HeadConfig]]  # recognises and reads the checkpoints of this kind of head
    features: Features  # what it reads of the target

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

    def describe(self, reply: ResetReply) -> None:
        reply.features.CopyFrom(self.features)

    def read_backlog(self, sequences: Sequence[CachedSequence]) -> None:
        """Read the sequences' `states`. Only a head that keeps a cache has anything to do."""


class LastStateDrafter(HeadDrafter):
    """For a head that reads only the target's newest hidden state, and so needs no cache."""

    def __init__(self, layers: Sequence[int], pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self.features = Features(layers=layers, newest_only=True)
        self._newest: dict[Draft, Tensor] = {}

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        ready = [draft for draft in drafts if draft.task.max_len and self.is_ready(draft.sequence)]
        self._newest = {draft: draft.sequence.states[-1].states[-1] for draft in ready}
        for draft in drafts:
            draft.sequence.states = []
        return ready

    def state(self, draft: Draft) -> Tensor:
        """The hidden state from which the target drew the root."""
        return self._newest[draft]

    def is_ready(self, sequence: CachedSequence) -> bool:
        return bool(sequence.states) and sequence.states[-1].end == len(sequence.history.tokens) - 1

    def take_unread(self, sequences: Sequence[CachedSequence], most: int) -> list[Unread]:
        unread = [Unread(each.history.tokens[-1:], each.states[-1].states[-1:]) for each in sequences]
        for sequence in sequences:
            sequence.states = []
        return unread
