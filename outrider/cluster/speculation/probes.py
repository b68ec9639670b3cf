"""Probes: a request for which drafting has stopped paying tries the drafter again now and then, within a budget."""

from collections.abc import Collection, Container

from outrider.cluster.requests.decoder import DecoderState

_SHARE = 0.01  # of the target's time, which may be lost on probes


class Probes:
    """One request is probed at a time, and a probe starts only while the credit is positive."""

    def __init__(self) -> None:
        self.due: DecoderState | None = None  # chosen, but the drafter has not been asked yet
        self.in_flight: DecoderState | None = None  # asked for, until its round has been committed
        self.credit = 0.0  # in seconds

    def choose(self, candidates: Collection[DecoderState], drafting: Container[DecoderState]) -> DecoderState | None:
        """The request to probe in this round, if any. One that is due stays so until its probe starts."""
        if self.due not in candidates:
            idle = (state for state in candidates if state not in drafting)
            self.due = next(idle, None) if self.credit > 0 else None
        return self.due

    def may_catch_up(self, state: DecoderState) -> bool:
        """Whether the drafter may read the tokens that it lacks, so that this request can be probed."""
        return state is self.due and self.credit > 0

    def start(self) -> None:
        self.in_flight, self.due = self.due, None

    def earn(self, verify_seconds: float) -> None:
        """Called after each round. A debt is carried over, but credit that was not used is not."""
        self.credit = min(self.credit, 0) + _SHARE * verify_seconds

    def charge(self, drafter_seconds: float) -> None:
        self.credit -= drafter_seconds

    def finish(self, seconds_saved: float) -> None:
        """A probe that was accepted repays its cost, or some of it. One that was rejected adds the cost of its rows."""
        self.credit += seconds_saved
        self.in_flight = None

    def forget(self, state: DecoderState) -> None:
        if self.due is state:
            self.due = None
