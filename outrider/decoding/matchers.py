"""Matchers for grammars that were compiled elsewhere."""

import lzma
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

    def start(self, grammar: Grammar) -> xgrammar.GrammarMatcher:
        if grammar.key not in self._grammars:
            while sum(cached.memory_size_bytes for cached in self._grammars.values()) > _CACHE_BYTES:
                self._grammars.popitem(last=False)
            serialized = lzma.decompress(grammar.compiled).decode()
            compiled = xgrammar.CompiledGrammar.deserialize_json(serialized, self._tokenizer)
            self._grammars[grammar.key] = compiled
        self._grammars.move_to_end(grammar.key)
        return xgrammar.GrammarMatcher(self._grammars[grammar.key])
