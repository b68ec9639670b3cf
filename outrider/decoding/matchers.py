"""Matchers for grammars that were compiled elsewhere."""

import lzma
import threading
from collections import OrderedDict

import xgrammar

from outrider.grammars.tokenizer import tokenizer_info
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Grammar

_CACHE_BYTES = 128 << 20


class Matchers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer_info(vocabulary)
        self._grammars: OrderedDict[str, xgrammar.CompiledGrammar] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def start(self, grammar: Grammar) -> xgrammar.GrammarMatcher:
        return xgrammar.GrammarMatcher(self.load(grammar))

    def load(self, grammar: Grammar) -> xgrammar.CompiledGrammar:
        """A grammar that is not cached can take a second, during which other threads may use those that are."""
        with self._lock:
            if grammar.key in self._grammars:
                self._grammars.move_to_end(grammar.key)
                return self._grammars[grammar.key]
        serialized = grammar.compiled or lzma.decompress(grammar.compressed)
        compiled = xgrammar.CompiledGrammar.deserialize_json(serialized.decode(), self._tokenizer)
        with self._lock:
            while sum(cached.memory_size_bytes for cached in self._grammars.values()) > _CACHE_BYTES:
                self._grammars.popitem(last=False)
            return self._grammars.setdefault(grammar.key, compiled)
