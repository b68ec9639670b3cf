"""The propose step of one target's round: who drafts, how far, and how much of each draft is verified.

A request's draft length is *fixed* if the request or a schedule sets it, and otherwise *adaptive*. There is a subclass
for each home of a drafter: `remote_drafting.py` and `resident_drafting.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from outrider.cluster.requests.decoder import DecoderState
from outrider.cluster.requests.outcome import Outcome
from outrider.cluster.scheduling.scheduler import Plan, Scheduler, Work
from outrider.cluster.speculation.draft_length import Budgets, DraftBudget, DraftLengthController, MaxLengths
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.hidden_state_demand import HiddenStateDemand
from outrider.cluster.speculation.probes import Probes
from outrider.cluster.speculation.verify_cost import PassShape, verify_cost_for
from outrider.shapes import LONGEST_DRAFT
from outrider.wire.trees import Trees
from outrider.wire.worker_pb2 import ExpertCounts, VerifyReply, VerifyRequest

_FIXED = [DraftBudget(length) for length in range(LONGEST_DRAFT + 1)]


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """What the propose step decided for one round."""

    works: Plan  # the part of the plan that is verified in it
    depths: Sequence[int]  # for each work, at least the depth of its tree
    shape: PassShape  # of its pass, as far as it is known
    wanted: Sequence[int] = ()  # the indices of the works whose hidden states a head is to get

    @cached_property
    def most_new_tokens(self) -> Mapping[DecoderState, int]:
        """For each sequence that decodes in it."""
        return {work.state: depth + 1 for work, depth in zip(self.works, self.depths, strict=True) if work.decodes}


class Drafting(ABC):
    """A drafter that is slow, late or dead costs only speed: its requests are decoded without drafts meanwhile."""

    needs_verdicts = False
    """Whether the next round's drafts have to wait for the verdicts of the round that was last proposed."""

    def __init__(self, pool: DraftPool, experts: ExpertCounts | None) -> None:
        """`experts` are the target's."""
        self._pool, self._settings = pool, pool.settings
        self._controller = DraftLengthController(verify_cost_for(experts or ExpertCounts()), pool.info.drafts_on_device)
        self._probes = Probes()
        self._demand = HiddenStateDemand(pool.info.features)

    @abstractmethod
    async def propose(self, plan: Plan, scheduler: Scheduler, overlaps: bool = False) -> Drafts:
        """It reserves pages for the trees. A round that `overlaps` the last one does not know its sequences' tokens."""

    @abstractmethod
    def write(self, drafts: Drafts, request: VerifyRequest) -> None:
        """Add the drafts to the round's call."""

    @abstractmethod
    def verified(self, drafts: Drafts, reply: VerifyReply) -> Trees:
        """The tree of each work."""

    @abstractmethod
    def learn(
        self, drafts: Drafts, reply: VerifyReply, outcomes: Sequence[Outcome], committed: Sequence[int], seconds: float
    ) -> None:
        """Called after the commit, with how many tokens each work has added, and how long the target took."""

    def expected_seconds(self, drafts: Drafts) -> float:
        """How long the target should take for a round, or 0 if that is not known yet."""
        return self._controller.verify_cost(drafts.shape)

    def release(self, state: DecoderState) -> None:
        for part in (self._controller, self._probes, self._demand):
            part.forget(state)

    def _split_by_length(self, works: Iterable[Work], batch_size: int) -> tuple[Budgets, MaxLengths]:
        """Of these requests, the budgets of the fixed ones that draft, and the longest drafts of the adaptive."""
        fixed, adaptive, scheduled = {}, {}, self._settings.scheduled_length(batch_size)
        for work in works:
            if max_len := self._pool.max_len(state := work.state):
                length = scheduled if state.request.draft_len is None else state.request.draft_len
                if length is None:
                    adaptive[state] = max_len
                elif length:
                    fixed[state] = _FIXED[length if length < max_len else max_len]
        return fixed, adaptive

    def _update_demand(
        self, plan: Plan, available: Plan, expected_batch_size: int, budgets: Container[DecoderState]
    ) -> Collection[DecoderState]:
        """Work out who is going to draft at the coming batch size, so that a head gets their hidden states.

        Only the `available` works have a head to go to. Returns the requests that have stopped.
        """
        fixed, adaptive = self._split_by_length(available, expected_batch_size)
        probed = (self._probes.due, self._probes.in_flight)
        drafting = {*fixed, *(w.state for w in available if w.state in budgets or w.state in probed)}
        # Who drafts in a round with prefills says little about who will draft after them.
        if prefilling := [work.state for work in plan if not work.may_draft]:
            untried = adaptive.keys() & prefilling
            drafting |= self._controller.likely_to_draft(adaptive, decoding(expected_batch_size), untried)
        return self._demand.update(plan, drafting, adaptive)

    def _learn_acceptance(
        self,
        works: Plan,
        proposals: Trees,
        proposed: Collection[DecoderState],
        outcomes: Sequence[Outcome],
        committed: Sequence[int],
    ) -> None:
        """Requests that set their own length need no estimates, except to rank the verdicts to draft ahead for."""
        if not self._pool.any_drafts_ahead and all(work.state.request.draft_len is not None for work in works):
            return
        longest = self._pool.longest_draft
        states = [
            w.state if w.may_draft and n and longest(w.state.request) else None
            for w, n in zip(works, committed, strict=True)
        ]
        if any(states):
            tokens = [outcome.tokens[:count] for outcome, count in zip(outcomes, committed, strict=True)]
            self._controller.learn(states, proposals, proposed, tokens)


def shape_of(works: Plan, nodes: int = 0) -> PassShape:
    return PassShape(len(works), sum([work.end - work.start for work in works]) + nodes)


def decoding(batch_size: int) -> PassShape:
    """The shape of a pass with no prefill and no drafts."""
    return PassShape(sequences=batch_size, rows=batch_size)
