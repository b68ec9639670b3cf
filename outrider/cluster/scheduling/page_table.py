"""One sequence's pages in one cache group of attention layers."""

from collections.abc import Iterable, Sequence

from outrider.cluster.scheduling.digests import PageDigests
from outrider.cluster.scheduling.page_pool import PagePool
from outrider.pages import PAGE_SIZE, Window, page_start, pages_for


def cached_prefixes(pool: PagePool, window: Window | None, digests: Iterable[bytes]) -> set[int]:
    """The lengths from which a sequence could go on, as far as this group is concerned. Full attention needs all the
    pages of a prefix, and windowed attention only the sinks and the last window."""
    lengths, last_missing = {0}, None
    for index, digest in enumerate(digests):
        length = (index + 1) * PAGE_SIZE
        if digest not in pool:
            if not window or index < pages_for(window.sinks):
                break
            last_missing = index
        elif last_missing is None or (window and last_missing in window.unseen_pages(length)):
            lengths.add(length)
    return lengths


class PageTable:
    def __init__(self, pool: PagePool, window: Window | None) -> None:
        self.pool, self.window = pool, window
        self.pages: list[int] = []
        self._freed = range(0)  # indices of the pages that have left the window, whose numbers are stale
        self._indexed = 0  # how many leading pages are full, and have been offered to the prefix cache
        self.sent = 0  # how many the worker knows of

    def start_from_cache(self, digests: PageDigests, length: int) -> None:
        """`length` must be one of the group's `cached_prefixes`."""
        self._freed = self._unseen(length)
        for index, digest in enumerate(digests.up_to(length)):
            page = 0 if index in self._freed else self.pool.acquire(digest)
            assert page is not None
            self.pages.append(page)
        self._indexed = len(self.pages)

    def fork(self, entries: int) -> "PageTable":
        """A table that shares the pages of the first `entries` entries."""
        child = PageTable(self.pool, self.window)
        child.pages, child._freed = self.pages[: pages_for(entries)], self._freed
        child._indexed, child.sent = min(self._indexed, entries // PAGE_SIZE), len(child.pages)
        self.pool.share(child._owned())
        return child

    @property
    def room(self) -> int:
        """How many entries it could have, given all the available pages."""
        return (len(self.pages) + self.pool.available) * PAGE_SIZE

    def still_needs(self, entries: int, reach: int) -> int:
        """How many more pages it will hold at once on its way to `entries`, if a call adds at most `reach`."""
        missing = pages_for(entries) - len(self.pages)
        if self.window:
            missing = min(missing, self.window.most_pages(reach) - (len(self.pages) - len(self._freed)))
        return max(0, missing)

    def grow(self, entries: int) -> None:
        """There must be `room` for them."""
        self.pages += [self.pool.allocate() for _ in range(pages_for(entries) - len(self.pages))]

    def take_unsent(self) -> tuple[int, list[int]]:
        """The index of the first page that the worker does not know of, and the pages from there on."""
        first, self.sent = self.sent, len(self.pages)
        return first, self.pages[first:]

    def index(self, digests: PageDigests, entries: int) -> None:
        """Offer the full pages among the first `entries` entries to the prefix cache. They must be final."""
        while self._indexed < min(len(self.pages), entries // PAGE_SIZE):
            self.pool.index(self.pages[self._indexed], digests[self._indexed])
            self._indexed += 1

    def slide(self, digests: PageDigests, position: int, resume_points: Sequence[int] | None) -> None:
        """Free the pages that no token from `position` on will read.

        They stay cached. Given `resume_points`, only the pages that a request needs to go on from one of those take
        their turn in the cache, and the others are reused first, so that one long prompt does not flush it.
        """
        # A later request can go on only from the start of a page, so the window that is kept ends there.
        unseen = self._unseen(page_start(position))
        if len(unseen) > len(self._freed):
            self.index(digests, position)
            for index in unseen[len(self._freed) :]:
                is_wanted = resume_points is None or any(self._is_read_at(index, point) for point in resume_points)
                self.pool.release([self.pages[index]], evict_first=not is_wanted)
            self._freed = unseen

    def release(self) -> None:
        self.pool.release(self._owned())

    def _owned(self) -> list[int]:
        return self.pages[: self._freed.start] + self.pages[self._freed.stop :]

    def _unseen(self, position: int) -> range:
        unseen = self.window.unseen_pages(position) if self.window else range(0)
        return unseen or range(0)  # an empty range may stop before it starts, which would upset a slice

    def _is_read_at(self, index: int, position: int) -> bool:
        return index < position // PAGE_SIZE and index not in self._unseen(position)
