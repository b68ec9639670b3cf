"""What a drafter provides so that its whole draft can be queued on its device, without a wait between the steps."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels.layout import Layout
from outrider.pages import CacheGroup
from outrider.workers.drafters.growth import GrowingDrafter
from outrider.workers.sequences import CachedSequence


class DeviceNeeds(NamedTuple):
    groups: Sequence[CacheGroup] = ()  # of its attention, with their sizes
    positions: int = 0  # how many entries a sequence can have in them
    feature_width: int = 0  # of the hidden states that it reads
    dtype: torch.dtype = torch.float32  # in which it takes those


class Unread(NamedTuple):
    """What a sequence's first step takes in. The last token is the root."""

    tokens: Sequence[int]
    states: Tensor | None = None  # for each token, the target's hidden states from which it was drawn


class DeviceDrafter(GrowingDrafter):
    """A draft first *reads* what is new in its sequence, and then *advances* a level of nodes at a time. Both give an
    *output* for each row, which is all that the drafter needs in order to go on from there.

    Those methods, and `predict`, may only queue operations on their arguments, because a graph will replay them.
    """

    @abstractmethod
    def device_needs(self) -> DeviceNeeds | None:
        """None if this checkpoint, or these flags, need the host after all."""

    @abstractmethod
    def read(self, tokens: Tensor, states: Tensor, layouts: Sequence[Layout], roots: Tensor) -> Tensor:
        """Returns the outputs of the rows `roots`."""

    @abstractmethod
    def advance(self, tokens: Tensor, parents: Tensor, layouts: Sequence[Layout]) -> Tensor:
        """`parents` has the output of each node's parent."""

    @abstractmethod
    def predict(self, outputs: Tensor, depth: int) -> Tensor:
        """The logits after nodes of this depth."""

    # The rest is the host's bookkeeping around a draft.

    def is_ready(self, sequence: CachedSequence) -> bool:
        """Whether it has all that it needs to read up to the sequence's last token."""
        return True

    @abstractmethod
    def take_unread(self, sequences: Sequence[CachedSequence], most: int) -> list[Unread]:
        """A sequence that is more than `most` tokens behind first catches up, in a pass of its own."""

    def first_entry(self, sequence: CachedSequence, entries: int) -> int:
        """Where in its cache the tokens that are read next go, in a draft that fills so many entries."""
        return 0

    def mark_read(self, sequence: CachedSequence, count: int, next_position: int) -> None:
        """It has read `count` tokens, and with them the hidden states before `next_position`."""
