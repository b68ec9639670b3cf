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
from outrider.kernels.layout import Span
from outrider.models.heads import Head
from outrider.models.heads.eagle import EagleConfig
from outrider.models.heads.eagle_head import EagleHead
from outrider.pages import PAGE_SIZE
from outrider.wire.worker_pb2 import ResetReply
from outrider.workers.drafters.growth import Step
from outrider.workers.drafters.head import HeadDrafter
from outrider.workers.drafters.interface import Draft, DrafterContext
from outrider.workers.features import unpack_states

Outputs = dict[tuple[int, ...], Tensor]


@dataclass
class _Context:
    entries: int = 0  # in the head's cache, of which the last is the root's
    next_position: int = 0  # the first whose features have not been read
    outputs: Outputs = field(default_factory=dict)  # of the root and this round's nodes, by path


class EagleDrafter(HeadDrafter):
    layout = EagleConfig

    def __init__(self, head: EagleHead, pipeline: LogitsPipeline) -> None:
        super().__init__(pipeline)
        self._head, self.columns = head, head.columns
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
        reply.features.layers.extend(self._head.config.layers)

    def catch_up(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        """The features of position t go in beside token t + 1."""
        tokens, features, spans, readers = [], [], [], []
        for draft in drafts:
            context = draft.sequence.private.get(_Context)
            if not (unread := self._unread(draft, context)):
                continue
            room = max(1, self._head.max_entries - draft.max_nodes)
            if context.entries + len(unread) > room:  # start afresh, as after a gap
                context.entries, unread = 0, unread[-room:]
            spans.append(Span(draft.sequence.pages, context.entries, len(unread)))
            tokens += [draft.history.tokens[position + 1] for position, _ in unread]
            features += [row for _, row in unread]
            context.entries += len(unread)
            readers.append((context, len(tokens) - 1))
        if readers:
            outputs = self._head.forward(tokens, self._head.fuse(torch.stack(features)), spans)
            for context, row in readers:
                context.outputs = {(): outputs[row].clone()}
        return [draft for draft in drafts if self._is_ready(draft)]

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

    def _unread(self, draft: Draft, context: _Context) -> list[tuple[int, Tensor]]:
        """The (position, features) pairs that the head has not read. A replay reports some positions twice."""
        unread = []
        for states in draft.task.hidden_states:
            for position, row in enumerate(unpack_states(states), states.first_position):
                if context.next_position <= position < len(draft.history.tokens) - 1:
                    unread.append((position, row))
                    context.next_position = position + 1
        return unread

    def _is_ready(self, draft: Draft) -> bool:
        context = draft.sequence.private.get(_Context)
        fits = 0 < context.entries <= self._head.max_entries - draft.max_nodes
        return bool(draft.task.max_len) and fits and context.next_position == len(draft.history.tokens) - 1
