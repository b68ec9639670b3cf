"""What an error offers in place of an unknown name."""

import pytest

from outrider.errors import nearest, unknown_key

KNOWN = ["temperature", "max_tokens", "min_p", "top_p", "top_k", "n", "seed", "draft", "early_stopping", "min_replicas"]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("temprature", "temperature"),
        ("tempreture", "temperature"),
        ("maxTokens", "max_tokens"),
        ("max-token", "max_tokens"),
        ("topP", "top_p"),
        ("sede", "seed"),
        ("seeds", "seed"),
        ("drafter", "draft"),
        *((name, None) for name in ("guided_json", "dtype", "top_a", "min_k", "m", "", "max_replicas", "x" * 10**6)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_name_that_is_really_near_is_offered(name, meant):
    assert nearest(name, KNOWN) == meant


def test_an_equivalent_comes_before_a_near_name():
    assert unknown_key("drafter", KNOWN, "a.") == "a.drafter is not a known key; the nearest is a.draft"
    assert unknown_key("drafter", KNOWN, equivalents={"drafter": "seed"}) == "drafter is not a known key; use seed"
    assert unknown_key("dtype", []) == "dtype is not a known key"
