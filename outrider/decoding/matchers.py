"""Loads and caches compiled grammars in a worker, and starts matchers for them."""

import lzma
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import xgrammar
from cachetools import LRUCache

from outrider.grammars.matching import EitherMatcher, LarkMatcher, Matcher
from outrider.grammars.tokenizer import STACK_BYTES, LarkTokenizer, tokenizer_info
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Grammar

_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class _Loaded:
    starters: list[Callable[[], Matcher]]  # one for each engine
    size: int  # approximate bytes of memory


def _cached_size(loaded: _Loaded) -> int:
    """A grammar that is larger than the whole cache is still kept, or else a round would have to load it."""
    return min(loaded.size, _CACHE_BYTES)


class Matchers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._xgrammar_tokenizer = tokenizer_info(vocabulary)
        self._lark_tokenizer = LarkTokenizer(vocabulary)
        self._grammars: LRUCache[str, _Loaded] = LRUCache(_CACHE_BYTES, getsizeof=_cached_size)
        self._lock = threading.Lock()

    def start(self, grammar: Grammar) -> Matcher:
        matchers = [start() for start in self.load(grammar).starters]
        return matchers[0] if len(matchers) == 1 else EitherMatcher(matchers)

    def load(self, grammar: Grammar) -> _Loaded:
        """Loading can take a second, so the lock is released meanwhile, and other threads can use cached grammars."""
        with self._lock:
            if grammar.key in self._grammars:
                return self._grammars[grammar.key]
        loaded = self._read(grammar)
        with self._lock:
            return self._grammars.setdefault(grammar.key, loaded)

    def _read(self, grammar: Grammar) -> _Loaded:
        starters: list[Callable[[], Matcher]] = []
        size = 0
        if grammar.lark:
            text = zlib.decompress(grammar.lark).decode()
            matcher = self._lark_tokenizer.matcher_on_own_stack(text, 2 * STACK_BYTES)
            starters.append(LarkMatcher(self._lark_tokenizer, matcher).fork)
            size += (1 << 20) + 100 * len(text)
        if grammar.compiled or grammar.compressed or not grammar.lark:
            serialized = grammar.compiled or lzma.decompress(grammar.compressed)
            compiled = xgrammar.CompiledGrammar.deserialize_json(serialized.decode(), self._xgrammar_tokenizer)
            starters.append(lambda: xgrammar.GrammarMatcher(compiled))
            size += compiled.memory_size_bytes
        return _Loaded(starters, size)
