"""Drafting with an EAGLE-3 head.

The head's cache has an entry for each position whose features have arrived, packed from the start of the sequence's
pages. Features that were missed leave no gap in it: the head simply goes on from the next that come.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from outrider.config import EngineConfig
from outrider.decoding.pipeline import LogitsPipeline
from outrider.errors import StartupError
from outrider.kernels.layout import Layout, Span
from outrider.models.heads import Head
from outrider.models.heads.eagle import EagleConfig
from outrider.models.heads.eagle_head import EagleHead
from outrider.pages import PAGE_SIZE
from outrider.wire.worker_pb2 import Features, ResetReply
from outrider.workers.drafters.growth import Step
from outrider.workers.drafters.head import HeadDrafter
from outrider.workers.drafters.interface import Draft, DrafterContext
from outrider.workers.drafters.on_device import DeviceDrafter, DeviceNeeds, Unread
from outrider.workers.hidden_states import StateRun
from outrider.workers.sequences import CachedSequence

Outputs = dict[tuple[int, ...], Tensor]


@dataclass
class _Context:
    entries: int = 0  # in the head's cache, of which the last is the root's
    next_position: int = 0  # the first whose features have not been read
    outputs: Outputs = field(default_factory=dict)  # of the root and this round's nodes, by path


class EagleDrafter(HeadDrafter, DeviceDrafter):
    layout = EagleConfig

    def __init__(self, head: EagleHead, pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self._head, self.columns = head, head.columns
        self.features = Features(layers=head.config.layers)
        self.max_depth = head.config.window or self.max_depth  # the kernels take no tree deeper than a window

    @classmethod
    def check_flags(cls, head: Head[EagleConfig], flags: EngineConfig) -> None:
        context_len = flags.attention_window or flags.max_model_len or head.target.config.max_positions
        nodes = flags.max_draft_nodes
        if nodes and 2 * nodes > context_len:
            raise StartupError(f"--max-draft-nodes {nodes} takes over half of the head's context of {context_len}")

    @classmethod
    def load(cls, head: Head[EagleConfig], context: DrafterContext) -> "EagleDrafter":
        max_entries = min(context.max_len, context.pages * PAGE_SIZE)
        if window := context.flags.window:
            max_entries = min(max_entries, window.size)
        tensors = head.tensors()
        builder = context.builder(tensors)
        return cls(EagleHead(head.config, tensors, head.target, builder, context.pages, max_entries), context.pipeline)

    def describe(self, reply: ResetReply) -> None:
        reply.pages, reply.max_entries = self._head.pages, self._head.max_entries
        super().describe(reply)

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        # A draft on the device begins by reading, so one that only catches up leaves it the newest position.
        waiting = {d.sequence for d in drafts if not d.task.max_len and self._pipeline.kernels.queues_work}
        self._read_all_but_newest([draft.sequence for draft in drafts if draft.sequence in waiting])
        self._read({draft.sequence: draft.max_nodes for draft in drafts if draft.sequence not in waiting})
        return [draft for draft in drafts if self._can_extend(draft)]

    def read_backlog(self, sequences: Sequence[CachedSequence]) -> None:
        self._read(dict.fromkeys(sequences, 0))

    def logits(self, steps: Mapping[Draft, Step]) -> Tensor:
        """A node goes in beside its parent's output, so nodes that other drafters gave take a pass for each depth."""
        contexts = {draft: draft.sequence.private.get(_Context) for draft in steps}
        for depth in sorted({len(node.path) for step in steps.values() for node in step.fresh} - {0}):
            spans: list[Span] = []
            rows: list[tuple[Outputs, tuple[int, ...]]] = []
            for draft, step in steps.items():
                if nodes := [node for node in step.fresh if len(node.path) == depth]:
                    stored = len(step.earlier) + step.fresh.index(nodes[0])
                    start = contexts[draft].entries - 1 + stored
                    spans.append(Span(draft.sequence.pages, start, 0, step.masks(draft, nodes), stored))
                    rows += zip(itertools.repeat(contexts[draft].outputs), (node.path for node in nodes))
            features = torch.stack([outputs[path[:-1]] for outputs, path in rows])
            computed = self._head.forward([path[-1] for _, path in rows], features, spans)
            for (outputs, path), output in zip(rows, computed, strict=True):
                outputs[path] = output
        wanted = [contexts[draft].outputs[node.path] for draft, step in steps.items() for node in step.frontier]
        return self._head.logits(torch.stack(wanted))

    def device_needs(self) -> DeviceNeeds:
        head = self._head
        return DeviceNeeds(head.groups, head.max_entries, len(head.config.layers) * head.config.target_size, head.dtype)

    def read(self, tokens: Tensor, states: Tensor, layouts: Sequence[Layout], roots: Tensor) -> Tensor:
        return self._head.compute(tokens, self._head.fuse(states), layouts)[roots]

    def advance(self, tokens: Tensor, parents: Tensor, layouts: Sequence[Layout]) -> Tensor:
        return self._head.compute(tokens, parents, layouts)

    def predict(self, outputs: Tensor, depth: int) -> Tensor:
        return self._head.logits(outputs)

    def is_ready(self, sequence: CachedSequence) -> bool:
        root = len(sequence.history.tokens) - 1
        return bool(sequence.states) and sequence.private.get(_Context).next_position < sequence.states[-1].end == root

    def take_unread(self, sequences: Sequence[CachedSequence], most: int) -> list[Unread]:
        self._read_all_but_newest([each for each in sequences if sum(len(run.states) for run in each.states) > most])
        return [self._take(sequence) for sequence in sequences]

    def first_entry(self, sequence: CachedSequence, entries: int) -> int:
        context = sequence.private.get(_Context)
        if context.entries + entries > self._capacity(sequence):  # start afresh, as after a gap
            context.entries = 0
        return context.entries

    def mark_read(self, sequence: CachedSequence, count: int, next_position: int) -> None:
        context = sequence.private.get(_Context)
        context.entries, context.next_position, context.outputs = context.entries + count, next_position, {}

    def _read(self, spare_entries: Mapping[CachedSequence, int]) -> None:
        """Read all that these sequences have, and leave each so many entries for a draft."""
        tokens: list[int] = []
        features, spans, readers = [], [], []
        for sequence, spare in spare_entries.items():
            (new, states), room = self._take(sequence), max(1, self._capacity(sequence) - spare)
            if states is None or not sequence.pages:
                continue
            count = min(len(new), room)
            spans.append(Span(sequence.pages, self.first_entry(sequence, len(new) + spare), count))
            tokens += new[-count:]
            features.append(states[-count:])
            context = sequence.private.get(_Context)
            context.entries += count
            readers.append((context, len(tokens) - 1))
        if readers:
            outputs = self._head.forward(tokens, self._head.fuse(torch.cat(features)), spans)
            for context, row in readers:
                context.outputs = {(): outputs[row].clone()}

    def _read_all_but_newest(self, sequences: Sequence[CachedSequence]) -> None:
        newest = {sequence: sequence.states[-1] for sequence in sequences if sequence.states}
        for sequence, run in newest.items():
            sequence.states[-1] = StateRun(run.first_position, run.states[:-1])
        self.read_backlog(list(newest))
        for sequence, run in newest.items():
            sequence.states = [StateRun(run.end - 1, run.states[-1:])]

    def _take(self, sequence: CachedSequence) -> Unread:
        """The features of position t go in beside token t + 1. A replay reports some positions twice."""
        context, known = sequence.private.get(_Context), sequence.history.tokens
        tokens, parts = [], []
        for run in sequence.states:
            first, end = max(run.first_position, context.next_position), min(run.end, len(known) - 1)
            if first < end:
                tokens += known[first + 1 : end + 1]
                parts.append(run.states[first - run.first_position : end - run.first_position])
                context.next_position = end
        sequence.states = []
        return Unread(tokens, torch.cat(parts) if len(parts) > 1 else next(iter(parts), None))

    def _capacity(self, sequence: CachedSequence) -> int:
        return min(self._head.max_entries, sequence.capacity)

    def _can_extend(self, draft: Draft) -> bool:
        context = draft.sequence.private.get(_Context)
        fits = () in context.outputs and context.entries + draft.max_nodes <= self._capacity(draft.sequence)
        return bool(draft.task.max_len) and fits and context.next_position == len(draft.history.tokens) - 1
