"""The coordinator's record of what one worker holds, from which it writes the deltas of each call."""

from dataclasses import dataclass, field

from outrider.cluster.decoder import DecoderState
from outrider.cluster.page_pool import PagePool, page_digest
from outrider.cluster.trees import follow
from outrider.pages import PAGE_SIZE, pages_for
from outrider.wire.worker_pb2 import Call, Rewind, SequenceSettings, SequenceUpdate, Tree


@dataclass
class _Held:
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of the leading pages, which are full and final
    computed: int = 0  # entries that hold committed tokens, in their places
    tree: Tree = field(default_factory=Tree)  # the nodes in the entries after those
    tokens_sent: int = 0
    pages_sent: int = 0

    def next_digest(self, tokens: list[int]) -> bytes:
        start = len(self.digests) * PAGE_SIZE
        return page_digest(self.digests[-1] if self.digests else b"", tokens[start : start + PAGE_SIZE])

    def rewind(self, tokens: list[int]) -> Rewind:
        """Keep the nodes that have since been committed, but for the last token: it is the next root."""
        since = tokens[self.computed : min(len(tokens) - 1, self.computed + len(self.tree.tokens))]
        entries = [self.computed + node - 1 for node in follow(self.tree, since)]
        in_place = sum(entry == place for place, entry in enumerate(entries, self.computed))
        return Rewind(keep=self.computed + in_place, path=entries[in_place:])


class CacheMirror:
    """Serves the target and the drafter alike, for one epoch. A request that the worker does not hold,
    whether it is new, was preempted or outlived a crash, is rebuilt from its tokens in the same way."""

    def __init__(self, epoch: int, pages: int) -> None:
        self.epoch = epoch
        self.pool = PagePool(pages)
        self._held: dict[DecoderState, _Held] = {}
        self._released: list[int] = []
        self._serial = 0

    def reserve(self, state: DecoderState, entries: int) -> bool:
        """Make room for this many entries. A new request starts from whatever prefix is cached."""
        held = self._held.get(state) or self._cached_prefix(state.tokens)
        missing = pages_for(entries) - len(held.pages)
        if missing > self.pool.available:
            if state not in self._held:
                self.pool.release(held.pages)
            return False
        held.pages += [self.pool.allocate() for _ in range(missing)]
        self._held[state] = held
        return True

    def room(self, state: DecoderState) -> int:
        """How many entries a request that is held could have."""
        return (len(self._held[state].pages) + self.pool.available) * PAGE_SIZE

    def computed(self, state: DecoderState) -> int:
        """How many of a request's tokens the worker need not compute again."""
        if state not in self._held:
            return 0
        rewind = self._held[state].rewind(state.tokens)
        return rewind.keep + len(rewind.path)

    def release(self, state: DecoderState) -> None:
        if held := self._held.pop(state, None):
            self._index(held, state.tokens, held.rewind(state.tokens).keep)
            self.pool.release(held.pages)
            if held.tokens_sent:
                self._released.append(state.id)

    def next_call(self) -> Call:
        self._serial += 1
        released, self._released = self._released, []
        return Call(epoch=self.epoch, serial=self._serial, released=released)

    def update(self, state: DecoderState, end: int) -> SequenceUpdate:
        """What to tell the worker so that it computes up to `end`. `acknowledge` its reply."""
        held, request = self._held[state], state.request
        settings = SequenceSettings(prompt_len=len(request.prompt), sampling=request.sampling)
        update = SequenceUpdate(
            id=state.id,
            settings=None if held.tokens_sent else settings,
            rewind=held.rewind(state.tokens),
            append=state.tokens[held.tokens_sent :],
            first_page=held.pages_sent,
            pages=held.pages[held.pages_sent :],
            end=end,
        )
        held.computed, held.tree = update.rewind.keep, Tree()
        held.tokens_sent, held.pages_sent = len(state.tokens), len(held.pages)
        return update

    def acknowledge(self, state: DecoderState, end: int, stored: Tree) -> None:
        """The worker now holds the tokens up to `end`, and after them the nodes of `stored`."""
        held = self._held.get(state)
        if held and held.tokens_sent:  # or else it was released while the call was under way
            held.computed, held.tree = end, stored
            self._index(held, state.tokens, end)

    def _cached_prefix(self, tokens: list[int]) -> _Held:
        held = _Held()
        while held.computed + PAGE_SIZE < len(tokens):  # the last token is always computed, for its logits
            digest = held.next_digest(tokens)
            if (page := self.pool.acquire(digest)) is None:
                break
            held.pages.append(page)
            held.digests.append(digest)
            held.computed += PAGE_SIZE
        return held

    def _index(self, held: _Held, tokens: list[int], computed: int) -> None:
        for page in held.pages[len(held.digests) : computed // PAGE_SIZE]:
            held.digests.append(held.next_digest(tokens))
            self.pool.index(page, held.digests[-1])
