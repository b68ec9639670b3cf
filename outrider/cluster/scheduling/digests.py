"""The keys of the prefix cache: a chain of hashes over a sequence's full pages."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

from outrider.cluster.requests.request import Request
from outrider.pages import PAGE_SIZE


def cache_key(request: Request) -> bytes:
    """Whatever, besides their tokens, two requests must have in common to share cached pages and states."""
    return request.cache_salt.encode(errors="surrogatepass")


class PageDigests:
    """A page's digest identifies its tokens, all earlier tokens, and the cache key. Each is computed on first use."""

    def __init__(self, key: bytes, tokens: Sequence[int]) -> None:
        """`tokens` is the sequence's own list, which may grow but never changes otherwise."""
        self._tokens = tokens
        # The key is hashed with another function than the pages, so that no key can collide with a page.
        self._chain = [hashlib.blake2b(key, digest_size=16, person=b"cache_key").digest()]

    def __getitem__(self, page: int) -> bytes:
        chain = self._chain
        for start in range((len(chain) - 1) * PAGE_SIZE, (page + 1) * PAGE_SIZE, PAGE_SIZE):
            tokens = array("I", self._tokens[start : start + PAGE_SIZE])
            chain.append(hashlib.blake2b(chain[-1] + tokens.tobytes(), digest_size=16).digest())
        return chain[page + 1]

    def of_prefix(self, length: int) -> bytes:
        """The digest of the page that ends after `length` tokens."""
        return self[length // PAGE_SIZE - 1]

    def up_to(self, length: int) -> Iterator[bytes]:
        """The digests of the full pages among the first `length` tokens."""
        return (self[page] for page in range(length // PAGE_SIZE))

    def fork(self, tokens: Sequence[int], shared: int) -> "PageDigests":
        """The digests of another sequence with the same key, whose first `shared` tokens are the same."""
        child = PageDigests(b"", tokens)
        child._chain = self._chain[: shared // PAGE_SIZE + 1]
        return child
