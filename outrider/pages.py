"""The arithmetic of KV pages, on which the coordinator and the workers must agree.

A sequence's cache is a list of *entries*. Its page table maps each entry to a *slot* of the pool.
"""

from collections.abc import Sequence

PAGE_SIZE = 16


def pages_for(entries: int) -> int:
    return -(-entries // PAGE_SIZE)


def slot_of(pages: Sequence[int], entry: int) -> int:
    return pages[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE
