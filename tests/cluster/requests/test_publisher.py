import asyncio

import pytest

from outrider.cluster.requests import publisher
from tests.support.local import local_engine, random_tokens, until

FIELDS = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def one_update_in_hours(monkeypatch):
    monkeypatch.setattr(publisher, "_MOST_UPDATES_PER_SECOND", 1e-4)
    monkeypatch.setattr(publisher, "_LONGEST_PAUSE", 1e4)


async def updates_of(generation):
    return [list(update.token_ids) async for update in generation.updates()]


async def test_beyond_the_rate_rounds_share_an_update_but_neither_end_of_a_stream_waits(target, one_update_in_hours):
    async with local_engine(target) as local:
        for seed in range(2):  # the first uses up the rate for hours
            updates = await updates_of(await local.start(random_tokens(9, seed), **FIELDS))
        assert len(updates) == 2
        assert len(updates[0]) < 10
        assert updates[0] + updates[1] == (await local.complete(random_tokens(9, 1), **FIELDS)).token_ids


class Group:
    published = 0

    def __init__(self, is_streamed):
        self._is_streamed = is_streamed

    def publish(self):
        self.published += 1
        return self._is_streamed


async def test_what_is_held_back_goes_out_without_another_round():
    groups, sender = [Group(is_streamed=True) for _ in range(100)], publisher.Publisher()
    for count in (1, 2):
        sender.add(groups)
        sender.add(groups[:5])
        await until(lambda: groups[-1].published == count)  # noqa: B023
    assert {group.published for group in groups} == {2}


async def test_requests_that_do_not_stream_use_none_of_the_rate(one_update_in_hours):
    group, sender = Group(is_streamed=False), publisher.Publisher()
    for _ in range(3):
        sender.add([group])
        await asyncio.sleep(0.001)
    assert group.published == 3
