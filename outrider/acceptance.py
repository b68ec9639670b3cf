"""The ratios that say how well speculation works, for the server, the clients and the benchmarks alike."""

from typing import TypedDict

COUNTS = ("rounds", "drafted", "accepted", "passes", "tokens", "forced")
"""The statistics that the ratios are computed from."""


class AcceptanceRatios(TypedDict):
    """Each is None while there is nothing to divide by."""

    acceptance_rate: float | None
    mean_accepted_length: float | None
    tokens_per_pass: float | None
    unforced_tokens_per_pass: float | None


def acceptance_ratios(
    *, rounds: int, drafted: int, accepted: int, passes: int, tokens: int, forced: int
) -> AcceptanceRatios:
    """`rounds` counts the target's passes that verified a draft, and `passes` counts all of them."""
    return AcceptanceRatios(
        acceptance_rate=accepted / drafted if drafted else None,
        mean_accepted_length=mean_accepted_length(accepted, rounds) if rounds else None,
        tokens_per_pass=tokens / passes if passes else None,
        unforced_tokens_per_pass=(tokens - forced) / passes if passes else None,
    )


def mean_accepted_length(accepted: int, rounds: int) -> float:
    """The tokens that a round with a draft commits: those that it accepts, and one of the target's own."""
    return 1 + accepted / rounds
