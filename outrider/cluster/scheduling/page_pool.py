"""The allocator and prefix index of one cache group. In a recurrent group, its pages are the slots of states."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Each page is in use (it has references), cached (none, but it is indexed), or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return self.size - self.available

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._references[page] = 1
        return page

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    def acquire(self, digest: bytes) -> int | None:
        """Take a reference to the page with this content, if there is one."""
        page = self._page_of.get(digest)
        if page is not None:
            self._cached.pop(page, None)
            self._references[page] += 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        """Take one more reference to each of these pages, which are in use."""
        references = self._references
        for page in pages:
            references[page] += 1

    def index(self, page: int, digest: bytes) -> None:
        """Add a full page to the prefix cache, in place of any unused duplicate. It must never be written again."""
        self.evict(digest)
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def evict(self, digest: bytes) -> None:
        """Make the page with this content blank, if it is cached."""
        page = self._page_of.get(digest)
        if page is not None and page in self._cached:
            del self._cached[page], self._page_of[digest], self._digest_of[page]
            self._blank.append(page)

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        """With `evict_first`, the pages that stay cached are reused before all other cached pages."""
        references = self._references
        for page in reversed(pages):  # a sequence's end is evicted before its start, which more requests share
            references[page] -= 1
            if not references[page]:
                if page in self._digest_of:
                    self._cached[page] = None
                    self._cached.move_to_end(page, last=not evict_first)
                else:
                    self._blank.append(page)
