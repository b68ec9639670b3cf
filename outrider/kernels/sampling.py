"""Each request's sampling settings, in a table that stays on the device. A row of logits names its entry there."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from outrider.kernels import transfer

_ENTRY = struct.Struct("<7f4x2Q")  # the fields of `Sampling` in order, with the addresses of the two tensors
ENTRY_WIDTH = _ENTRY.size // 4
_CAPACITY = 1024


@dataclass(eq=False)
class Sampling:
    """The edits apply first: the bias, then the penalties. A temperature of 0 is greedy, and ignores the filters."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    bias: Tensor | None = None  # [vocab], float32
    counts: Tensor | None = None  # [2 (in the prompt, in the output), vocab], float32; None for no penalties
    _slot: int = field(default=0, init=False)
    _generation: object = field(default=None, init=False)  # of the table in which it has that slot

    @cached_property
    def filters(self) -> int:
        """How many of top-k and top-p it uses."""
        return (self.top_k > 0) + (self.top_p < 1) if self.temperature else 0

    def entry(self) -> bytes:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (self.bias, self.counts)]
        filters = self.temperature, self.top_k, self.top_p, self.min_p
        return _ENTRY.pack(*filters, self.repetition, self.frequency, self.presence, *addresses)


class SamplingTable:
    """A cache: settings are uploaded when they are first used, and all are dropped when the table is full.

    Slot 0 is always greedy, for rows that are only padding.
    """

    def __init__(self, device: torch.device, vocab: int, most_in_a_pass: int = 0) -> None:
        self.vocab = vocab
        self.entries = torch.zeros((_CAPACITY + most_in_a_pass, ENTRY_WIDTH), device=device)
        self.edited: WeakValueDictionary[int, Sampling] = WeakValueDictionary()  # those with a bias or penalties
        self._generation, self._used = object(), 1

    def slots(self, settings: Sequence[Sampling]) -> list[int]:
        """They are valid until the next call."""
        if missing := [each for each in settings if each._generation is not self._generation]:
            missing = list(dict.fromkeys(missing))
            if self._used + len(missing) > len(self.entries):
                self._generation, self._used, missing = object(), 1, list(dict.fromkeys(settings))
                self.edited.clear()
            self._add(missing)
        return [each._slot for each in settings]

    def _add(self, settings: Sequence[Sampling]) -> None:
        first, self._used = self._used, self._used + len(settings)
        entries = np.frombuffer(bytearray().join(each.entry() for each in settings), np.float32)
        transfer.upload_into(self.entries[first : self._used], entries.reshape(-1, ENTRY_WIDTH))
        for slot, each in enumerate(settings, first):
            each._slot, each._generation = slot, self._generation
            if each.bias is not None or each.counts is not None:
                self.edited[slot] = each


class SampledRows(NamedTuple):
    """What the kernels need to know of each row of logits. The tensors are int32, contiguous, and on the device."""

    table: SamplingTable
    slots: Tensor  # [rows]
    keys: Tensor  # [rows, 2]: the low and the high word of the key of its noise
    paths: Tensor  # [rows, any]: drafted tokens, which count as output for the penalties; padded with -1
    filters: int = 2  # no row has more than so many of top-k and top-p

    @classmethod
    def of(
        cls,
        table: SamplingTable,
        settings: Sequence[Sampling],
        keys: Sequence[int] = (),
        paths: Sequence[Sequence[int]] = (),
    ) -> "SampledRows":
        """Uploads rows that the host has listed one by one."""
        words = np.array(keys or [0] * len(settings), np.uint64).view(np.int32).reshape(-1, 2)
        padded = np.full((len(settings), max(map(len, paths), default=0)), -1)
        for row, path in zip(padded, paths, strict=False):
            row[: len(path)] = path
        arrays = [np.array(table.slots(settings)), words, padded]
        slots, on_device, drafted = transfer.upload_packed(arrays, table.entries.device)
        return cls(table, slots, on_device, drafted, max((each.filters for each in settings), default=0))
