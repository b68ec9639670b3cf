import random

import pytest

from outrider.cluster.scheduling.page_pool import PagePool


@pytest.mark.parametrize("seed", range(10))
def test_pages_are_conserved_and_an_indexed_page_keeps_its_content(seed):
    rng, pool, held, content, hits = random.Random(seed), PagePool(12), [], {}, 0
    for _ in range(1500):
        digest = bytes([rng.randrange(20)])
        if held and rng.random() < 0.45:
            pool.release([held.pop(rng.randrange(len(held)))])
        elif (page := pool.acquire(digest)) is not None:
            assert content[page] == digest
            held.append(page)
            hits += 1
        elif pool.available:
            page = pool.allocate()
            assert page not in held
            held.append(page)
            content[page] = digest
            if rng.random() < 0.7:
                pool.index(page, digest)
        assert pool.in_use == len(set(held)) == pool.size - pool.available
    assert hits > 100


def test_the_end_of_the_oldest_sequence_is_evicted_first():
    pool = PagePool(4)
    for names in ([b"a0", b"a1"], [b"b0", b"b1"]):
        pages = [pool.allocate() for _ in names]
        for page, name in zip(pages, names, strict=True):
            pool.index(page, name)
        pool.release(pages)
    pool.allocate()
    assert [pool.acquire(name) is not None for name in (b"a0", b"a1", b"b0", b"b1")] == [True, False, True, True]
