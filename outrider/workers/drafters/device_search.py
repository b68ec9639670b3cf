"""Queueing a batch's drafts on the device: one upload, one graph for each padded size, and no wait."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.decoding.pipeline import Deferred, LogitsPipeline
from outrider.kernels import transfer
from outrider.kernels.layout import padded_tables
from outrider.kernels.steps import padded
from outrider.pages import PAGE_SIZE, pages_for
from outrider.wire.bands import PRIORS
from outrider.wire.trees import Trees
from outrider.wire.worker_pb2 import ProposeTask, ResetReply
from outrider.workers.drafters.device_growth import WIDEST_BEAM, DeviceGrowth, DraftInputs, DraftSize
from outrider.workers.drafters.interface import Drafter
from outrider.workers.drafters.on_device import DeviceDrafter, DeviceNeeds
from outrider.workers.sequences import CachedSequence

_STEPS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48)
_MOST_CAPTURED_ROWS = 2560  # in the first step; beyond that, launching takes little of the time


class SearchLimits(NamedTuple):
    sequences: int
    longest_draft: int
    max_nodes: int
    width: int  # the usual one of a tree that branches


class _Bucket(NamedTuple):
    growth: DeviceGrowth
    run: Callable[[], Tensor]


class DeviceSearch:
    """The last page of each cache group is kept from the coordinator, for the rows that are only padding."""

    def __init__(
        self, drafter: DeviceDrafter, pipeline: LogitsPipeline, needs: DeviceNeeds, limits: SearchLimits, resident: bool
    ) -> None:
        self.drafter, self._pipeline, self._needs, self._limits = drafter, pipeline, needs, limits
        self._resident = resident
        deepest = limits.longest_draft
        self._steps = [*(steps for steps in _STEPS if steps < deepest), deepest]
        self._sequences = [2**power for power in range((limits.sequences - 1).bit_length() + 1)]
        self.entries = _entries(deepest)
        largest, device = DraftSize(self._sequences[-1], deepest, 1), pipeline.kernels.device
        pages = transfer.aligned(pages_for(needs.positions + self.entries))
        self._tables = torch.zeros((len(needs.groups), largest.sequences, pages), dtype=torch.int32, device=device)
        rows = largest.sequences * largest.reads
        self._states = torch.zeros((rows, needs.feature_width), dtype=needs.dtype, device=device)
        room = len(transfer.pack(_blank_inputs(largest))) + self._tables.numel()
        self._packed = torch.zeros(room, dtype=torch.int32, device=device)
        self._buckets: dict[DraftSize, _Bucket] = {}
        sizes = map(DraftSize._make, itertools.product(self._sequences, self._steps, {1, limits.width}))
        for size in sorted(sizes, reverse=True):  # so that later graphs can reuse the memory of earlier ones
            if size.sequences * size.reads <= _MOST_CAPTURED_ROWS:
                growth = self._growth(size)
                replay = pipeline.kernels.graph(growth.compute, partial(self._fill_sample, size))
                self._buckets[size] = _Bucket(growth, replay)

    @classmethod
    def create(
        cls, drafter: Drafter, pipeline: LogitsPipeline, limits: SearchLimits, resident: bool
    ) -> "DeviceSearch | None":
        """None where waits cost nothing, since the host can then stop each draft as soon as it ceases to pay."""
        if not pipeline.kernels.queues_work or not isinstance(drafter, DeviceDrafter):
            return None
        needs = drafter.device_needs()
        if not needs or not limits.longest_draft:
            return None
        least = 2 * _entries(limits.longest_draft)
        if any(min(needs.positions, group.size * PAGE_SIZE) < least + PAGE_SIZE for group in needs.groups):
            return None
        return cls(drafter, pipeline, needs, limits, resident)

    def describe(self, reply: ResetReply) -> None:
        reply.drafts_on_device = True
        if self._needs.groups:
            reply.pages, reply.draft_entries = reply.pages - 1, self.entries
            for group in reply.groups:
                group.size -= 1

    def has_room(self, sequence: CachedSequence) -> bool:
        """A head starts afresh when its cache is full. A model leaves the very end of its context to the host."""
        if not self._needs.groups:
            return True
        used = len(sequence.history.tokens) if self.drafter.model else 0
        return used + self.entries <= min(self._needs.positions, sequence.capacity)

    def size_for(self, tasks: Iterable[ProposeTask], reads: int) -> DraftSize:
        """The bucket for these tasks, if each sequence has at most so many tokens to read."""
        tasks = list(tasks)
        kinds = {id(task): task for task in tasks}.values()
        steps = min(max(reads - 1, *map(self._steps_of, kinds)), self._steps[-1])
        width = max(task.width for task in kinds)
        sequences = padded(len(tasks), self._sequences)
        return DraftSize(sequences, padded(steps, self._steps), 1 if width <= 1 else max(width, self._limits.width))

    def queue(
        self,
        sequences: Sequence[CachedSequence],
        tasks: Sequence[ProposeTask],
        hit_rates: Sequence[float],
        downloads: transfer.Downloads,
    ) -> tuple[Deferred[Trees], int]:
        """Drafts after tokens that the host knows. Returns the trees, and how many steps they take."""
        unread = self.drafter.take_unread(sequences, self._steps[-1] + 1)
        lengths = np.array([len(each.tokens) for each in unread])
        size = self.size_for(tasks, int(lengths.max()))
        path = (lengths.cumsum() - lengths)[:, None] + np.minimum(np.arange(size.reads), lengths[:, None] - 1)
        tokens = np.array(list(itertools.chain.from_iterable(each.tokens for each in unread)))[path]
        bucket = self._upload(sequences, tasks, size, hit_rates, (path, tokens))
        if states := [each.states for each in unread if each.states is not None]:
            rows = torch.cat(states).index_select(0, torch.from_numpy(path.ravel())).to(self._needs.dtype)
            transfer.upload_into(self._states[: path.size], rows)
        for sequence, length in zip(sequences, lengths.tolist(), strict=True):
            self.drafter.mark_read(sequence, length, len(sequence.history.tokens) - 1)
        return _trees(downloads.add(bucket.run()), tasks), size.steps

    def queue_after(
        self,
        accepted: tuple[Tensor, Tensor, Tensor],
        sequences: Sequence[CachedSequence],
        tasks: Sequence[ProposeTask],
        size: DraftSize,
        hit_rates: Sequence[float],
        downloads: transfer.Downloads,
    ) -> Deferred[Trees]:
        """Drafts after a verify pass that is still queued. `accepted` has its paths, their tokens and hidden states."""
        bucket, (paths, tokens, states) = self._upload(sequences, tasks, size, hit_rates, None), accepted
        inputs, count = bucket.growth.inputs, len(sequences)
        inputs.path[:count] = paths
        inputs.tokens[:count] = tokens.view(count, -1)
        self._states[: count * size.reads] = states
        return _trees(downloads.add(bucket.run()), tasks)

    def _upload(
        self,
        sequences: Sequence[CachedSequence],
        tasks: Sequence[ProposeTask],
        size: DraftSize,
        hit_rates: Sequence[float],
        known: tuple[NDArray[Any], NDArray[Any]] | None,
    ) -> _Bucket:
        pipeline, count, histories = self._pipeline, len(sequences), [sequence.history for sequence in sequences]
        if uncounted := pipeline.uncounted(histories):
            pipeline.count(transfer.upload_packed(uncounted, pipeline.kernels.device))
        kinds = {id(task): task for task in tasks}
        limits = {key: (self._steps_of(task), max(1, task.width), task.repeatable) for key, task in kinds.items()}
        starts = [self.drafter.first_entry(sequence, self.entries) for sequence in sequences]

        settings, path, tokens, keys, rates = arrays = _blank_inputs(size)
        settings[:count, 0], settings[:count, 1] = pipeline.table.slots([each.sampling for each in histories]), starts
        settings[:count, 2:] = [limits[id(task)] for task in tasks]
        if known:
            path[:count], tokens[:count] = known
        noise = b"".join([history.noise_keys(size.reads + size.steps) for history in histories])
        keys[:count] = np.frombuffer(noise, np.int32).reshape(count, -1)
        rates.view(np.float32)[:] = hit_rates, PRIORS
        self._send(size, arrays, [[sequence.pages, *sequence.more_pages] for sequence in sequences], max(starts))
        if size not in self._buckets:
            growth = self._growth(size)
            self._buckets[size] = _Bucket(growth, growth.compute)
        return self._buckets[size]

    def _send(
        self, size: DraftSize, arrays: Sequence[NDArray[Any]], pages: Sequence[Sequence[Sequence[int]]], last_start: int
    ) -> None:
        """`pages` has each sequence's table in each cache group."""
        width, tables = pages_for(last_start + self.entries), []
        for index, group in enumerate(self._needs.groups):
            own = [*(by_group[index] for by_group in pages), *[array("i")] * (size.sequences - len(pages))]
            tables.append(padded_tables(own, group.size - 1, width)[:, :width])
        packed = transfer.pack([*arrays, *tables])
        first = len(packed) - sum([transfer.aligned(table.size) for table in tables])
        transfer.upload_into(self._packed[: len(packed)], packed)
        for index, table in enumerate(transfer.unpack(self._packed, tables, first)):
            self._tables[index, : size.sequences, :width] = table

    def _growth(self, size: DraftSize) -> DeviceGrowth:
        return DeviceGrowth(
            self.drafter,
            self._pipeline,
            self._needs,
            size,
            DraftInputs(*transfer.unpack(self._packed, _blank_inputs(size))),
            self._states[: size.sequences * size.reads],
            self._tables[:, : size.sequences],
            max_nodes=self._limits.max_nodes,
            reads_new_output=self._resident,
        )

    def _fill_sample(self, size: DraftSize, seed: int) -> None:
        """One sequence with pages of its own, so that no padding row races with it, and the rest padding."""
        rng = np.random.default_rng(seed)
        settings, path, tokens, _, rates = arrays = _blank_inputs(size)
        settings[0, 2:4] = min(size.steps, self.drafter.max_depth), size.width
        path[0], tokens[0] = np.arange(size.reads), rng.integers(self._pipeline.vocab_size, size=size.reads)
        rates.view(np.float32)[:] = PRIORS
        pages = [range(pages_for(self.entries))] * len(self._needs.groups)
        self._send(size, arrays, [pages], 0)
        self._states[: size.reads] = torch.from_numpy(rng.normal(size=(size.reads, self._needs.feature_width)))

    def _steps_of(self, task: ProposeTask) -> int:
        """Up to the first floor that no chance can reach."""
        floors = task.floors[:]
        steps = floors.index(math.inf) + 1 if math.inf in floors else task.max_len
        return min(steps, task.max_len, self.drafter.max_depth)


def _entries(steps: int) -> int:
    """The most cache entries that a draft fills for a sequence: those that it reads, and then its beams."""
    return steps + 1 + (steps - 1) * WIDEST_BEAM


def _blank_inputs(size: DraftSize) -> list[NDArray[np.int32]]:
    """On the host, as in `DraftInputs`. A row of zeros is a sequence that takes no step."""
    columns = (5, size.reads, size.reads, 2 * (size.reads + size.steps))
    return [*(np.zeros((size.sequences, width), np.int32) for width in columns), np.zeros((2, len(PRIORS)), np.int32)]


def _trees(fetched: Callable[[], NDArray[Any]], tasks: Sequence[ProposeTask]) -> Deferred[Trees]:
    most = np.array([task.max_nodes or task.max_len for task in tasks])

    def collect() -> Trees:
        nodes = fetched()[: len(tasks)]
        exists = (nodes[..., 0] >= 0) & (np.arange(nodes.shape[1]) < most[:, None])
        return Trees(exists.sum(1).tolist(), [0] * len(tasks), nodes[exists].tobytes())

    return collect
