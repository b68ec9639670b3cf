"""A program that was written against a release keeps working."""

from pathlib import Path

import pytest

from tests.released.surface import REQUIRES, surface

RELEASES = sorted((Path(__file__).parents[1] / "data").glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    return set((request.param / "surface.txt").read_text().splitlines())


def test_nothing_that_was_released_has_gone_or_changed(released):
    assert sorted(fact for fact in released - surface() if REQUIRES not in fact) == []


def test_nothing_that_was_released_requires_more(released):
    requirements = [fact for fact in surface() - released if REQUIRES in fact]
    assert sorted(fact for fact in requirements if fact.partition(REQUIRES)[0] in released) == []
