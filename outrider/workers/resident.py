"""A draft head in the target's own process. Its hidden states never leave the device.

Each call queues the next round's drafts behind its verify pass, so they arrive with the verdicts, and the following
call verifies them. A request with a grammar needs the host at each step, and so is drafted when that call begins.
"""

import math
import time
from collections.abc import Sequence

import numpy as np

from outrider.kernels import transfer
from outrider.wire.bands import PRIORS
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import ProposeTask, ResetReply, ResidentDrafts, ResidentReport, VerifyRequest
from outrider.workers.drafters.head import HeadDrafter
from outrider.workers.hidden_states import StateRun
from outrider.workers.proposer import Proposer, tasks_of
from outrider.workers.sequences import CachedSequence, Walk
from outrider.workers.verify_pass import VerifyPass


class ResidentHead:
    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer

    def describe(self) -> ResetReply:
        return self.proposer.describe()

    def trees(self, request: VerifyRequest, sequences: Sequence[CachedSequence], report: ResidentReport) -> Trees:
        """What this call is to verify: a tree for each sequence."""
        orders, first_step = request.drafts, len(request.tasks)
        tasks, hit_rates = tasks_of(orders.budgets), orders.hit_rates[:] or PRIORS
        pages = orders.pages[:]
        for index, page in zip(pages[::2], pages[1::2], strict=True):
            sequences[index].head_view.pages.append(page)

        proposals, on_host = [FlatTree()] * len(sequences), {}
        rooms = [0] * len(sequences)  # in tokens of output, besides the target's own
        for index, (sequence, task) in enumerate(zip(sequences, tasks, strict=True)):
            queued, sequence.queued_draft = sequence.queued_draft, None
            if index < first_step or sequence.has_ended:
                continue
            rooms[index] = min(task.max_len, sequence.tokens_left - 1)
            if queued is not None and task.max_len:
                proposals[index] = self.proposer.with_other_guesses(sequence.head_view, task, queued, hit_rates)
            elif task.max_len or sequence.head_view.states:
                on_host[index] = sequence.head_view, task
        if on_host:
            started = time.perf_counter()
            made, report.steps = self.proposer.on_host(list(on_host.values()), hit_rates)
            report.seconds = time.perf_counter() - started
            for index, proposal in zip(on_host, made, strict=True):
                proposals[index] = FlatTree.proposed(proposal)

        proposed = Trees.join(proposals)
        verified = _trimmed(proposed, orders, hit_rates, rooms)
        verified = verified.first([sequence.capacity - sequence.end for sequence in sequences])
        verified.write(report.trees)
        if verified is not proposed:
            proposed.write(report.proposals)
        return verified

    def plan(
        self, request: VerifyRequest, verify: VerifyPass, indices: Sequence[int], keeping: Sequence[int]
    ) -> "NextDrafts":
        """`indices` has the index in the call of each sequence of the pass. The head reads those in `keeping`."""
        tasks = tasks_of(request.drafts.budgets)
        by_place = {place: tasks[indices[place]] for place in keeping}
        return NextDrafts(self.proposer, verify, by_place, request.drafts.hit_rates[:] or PRIORS)


class NextDrafts:
    """The head's part of one call, after the verify pass."""

    def __init__(
        self, proposer: Proposer, verify: VerifyPass, tasks: dict[int, ProposeTask], hit_rates: Sequence[float]
    ) -> None:
        head = proposer.drafters[-1]
        assert isinstance(head, HeadDrafter)
        self._head, self._search, self._pass, self._hit_rates = head, proposer.search, verify, hit_rates
        self._views = {index: verify.sequences[index].head_view for index in tasks}
        drawing = [index for index in tasks if index in verify.tree_of]
        self._tasks = {index: tasks[index] for index in drawing if proposer.fits_device(self._views[index])}
        self._on_host = [index for index in drawing if index not in self._tasks]
        self.path_length = 0
        if self._search and self._tasks:
            self._size = self._search.size_for(self._tasks.values(), max(verify.trees.shape.guess_depths) + 1)
            self.path_length = self._size.reads

    def queue(self) -> None:
        verify, layers = self._pass, self._head.features.layers[:]
        stop = transfer.stopwatch(verify.drawn.device)
        prompts = [
            i for i in self._views if verify.sequences[i].end - verify.sequences[i].start > (i in verify.tree_of)
        ]
        if prompts and not self._head.features.newest_only:
            for index in prompts:
                states = verify.prompt_states(index, layers)
                assert states is not None
                self._views[index].states.append(StateRun(verify.sequences[index].start, states))
            self._head.read_backlog([self._views[index] for index in prompts])
        if self._search and self._tasks:
            paths = verify.paths_of(self._tasks)
            rows, views = paths.view(-1), [self._views[index] for index in self._tasks]
            accepted = paths, verify.drawn.index_select(0, rows), verify.states_at(rows, layers)
            tasks = list(self._tasks.values())
            self._drafts = self._search.queue_after(
                accepted, views, tasks, self._size, self._hit_rates, verify.downloads
            )
        if self._on_host:
            self._path_states = verify.states_at(verify.paths.view(-1), layers)
        self._seconds = stop()

    def collect(self, walks: Sequence[Walk], report: ResidentReport) -> None:
        verify, length = self._pass, self._pass.paths.shape[1]
        if self._search and self._tasks:
            for index, tree in zip(self._tasks, self._drafts().split(), strict=True):
                sequence, count = verify.sequences[index], len(walks[index].nodes)
                sequence.queued_draft = tree
                self._search.drafter.mark_read(self._views[index], count, sequence.end - 1 + count)
            report.steps += self._size.steps
        for index in self._on_host:
            first = verify.tree_of[index] * length
            states = self._path_states[first : first + len(walks[index].nodes)]
            self._views[index].states.append(StateRun(verify.sequences[index].end - 1, states))
        report.seconds += self._seconds()


def _trimmed(proposed: Trees, orders: ResidentDrafts, hit_rates: Sequence[float], rooms: Sequence[int]) -> Trees:
    """Without the nodes that are deeper than their sequence's room, or that do not repay their cost."""
    if not proposed.data:
        return proposed
    shape = proposed.shape
    if not orders.prices and all(map(int.__le__, shape.guess_depths, rooms)):
        return proposed
    keep = shape.depths <= np.array(rooms)[shape.tree_of]
    if orders.prices:
        is_adaptive = np.array([bool(kind.floors) for kind in orders.budgets.kinds])[orders.budgets.kind_of[:]]
        optional = keep & is_adaptive[shape.tree_of] & (shape.numbers > 0)
        prices = np.interp(np.arange(len(keep) + 1), orders.node_counts[:], orders.prices[:], right=math.inf)
        keep = keep & ~optional | proposed.worth_verifying(optional, hit_rates, prices)
    return proposed.select(keep)
