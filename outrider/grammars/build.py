"""Compiles a grammar's source to the form that workers load. It may be slow or crash, so `process.py` runs it."""

import random
import time
import zlib
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outrider.grammars.bitmask import allowed_tokens
from outrider.grammars.matching import LarkMatcher, Matcher
from outrider.grammars.schemas import lark_grammar
from outrider.grammars.source import MAX_MESSAGE, CompiledGrammar, GrammarError, GrammarSource
from outrider.grammars.tagged_json import preferring_lark
from outrider.grammars.tokenizer import STACK_BYTES, LarkTokenizer
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Grammar

if TYPE_CHECKING:
    from outrider.grammars.structures import StructureCompiler

_MASK_SECONDS = 0.05
_MAX_LARK_BYTES = 32 << 20
_MAX_WARNINGS = 32


class GrammarBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = LarkTokenizer(vocabulary)

    def prepare(self, source: GrammarSource) -> None:
        """Starts the engine that the source needs. This does not count towards the grammar's time limit."""
        if preferring_lark(source).structure is not None:
            _ = self._structures

    def build(self, source: GrammarSource) -> CompiledGrammar:
        """The caller sets the grammar's key."""
        source, grammar = preferring_lark(source), Grammar()
        warnings: list[str] = []
        if source.structure is not None:
            grammar.compressed = self._structures.compile(source.structure, self._check_mask_speed, warnings)
        if not source.lark:
            return CompiledGrammar(grammar, _bounded(warnings))
        lark = lark_grammar(source)
        if len(lark.text) > _MAX_LARK_BYTES:
            raise GrammarError(f"the grammar is too large: it compiles to over {_MAX_LARK_BYTES >> 20} MiB")
        matcher = LarkMatcher(self._tokenizer, self._tokenizer.matcher_on_own_stack(lark.text, STACK_BYTES))
        if not len(self._allowed(matcher)):
            raise GrammarError("the grammar allows no text")
        grammar.lark = zlib.compress(lark.text.encode(), level=1)
        return CompiledGrammar(grammar, _bounded(warnings + lark.warnings), lark.parameter_types)

    @cached_property
    def _structures(self) -> "StructureCompiler":
        from outrider.grammars.structures import StructureCompiler  # xgrammar takes seconds to import

        return StructureCompiler(self._vocabulary)

    def _check_mask_speed(self, matcher: Matcher) -> None:
        """Samples a few random sentences, because some grammars compile quickly but are slow at every token."""
        started, tokens = time.process_time(), 0
        for seed in range(3):
            walker, rng = matcher.fork(), random.Random(seed)
            for _ in range(24):
                if walker.is_terminated() or not len(allowed := self._allowed(walker)):
                    break
                # Low token ids are favoured, because they include the punctuation that ends strings.
                walker.accept_token(int(rng.choice(allowed[: rng.choice([128, len(allowed)])])))
                tokens += 1
                if time.process_time() - started > 0.5 + tokens * _MASK_SECONDS:
                    raise GrammarError(f"the grammar is too slow: it takes over {_MASK_SECONDS * 1000:.0f} ms a token")
        if not tokens:
            raise GrammarError("the grammar allows no text")

    def _allowed(self, matcher: Matcher) -> NDArray[np.intp]:
        return np.flatnonzero(allowed_tokens(matcher, len(self._vocabulary)))


def _bounded(warnings: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(warnings))
    rest = [f"and {len(distinct) - _MAX_WARNINGS} more"] if len(distinct) > _MAX_WARNINGS else []
    return [warning[:MAX_MESSAGE] for warning in distinct[:_MAX_WARNINGS]] + rest
