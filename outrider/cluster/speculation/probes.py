"""A request that has stopped drafting tries the drafter again now and then, within a budget."""

from collections.abc import Collection, Container

from outrider.cluster.requests.decoder import DecoderState

_SHARE = 0.01  # of the target's time, which may go to a drafter that does not pay


class Probes:
    def __init__(self) -> None:
        self.due: DecoderState | None = None
        self.under_way: DecoderState | None = None  # until its guess is judged
        self.credit = 0.0  # seconds

    def choose(self, candidates: Collection[DecoderState], drafting: Container[DecoderState]) -> DecoderState | None:
        if self.due not in candidates:
            self.due = next((s for s in candidates if s not in drafting), None) if self.credit > 0 else None
        return self.due

    def may_catch_up(self, state: DecoderState) -> bool:
        return state is self.due and self.credit > 0

    def start(self) -> None:
        self.due, self.under_way = None, self.due

    def earn(self, verify_seconds: float) -> None:
        """Debt carries over; savings do not."""
        self.credit = min(self.credit, 0) + _SHARE * verify_seconds

    def settle(self, saved_seconds: float) -> None:
        """A probe that hit has paid its way, or some of it."""
        self.credit, self.under_way = self.credit + saved_seconds, None

    def forget(self, state: DecoderState) -> None:
        if self.due is state:
            self.due = None
