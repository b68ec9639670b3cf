"""From a structural format to a compiled grammar. This may be slow or crash, so it runs in `process.py`."""

import json
import lzma
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xgrammar

from outrider.grammars.schema import GrammarError, Rewriter
from outrider.grammars.tokenizer import tokenizer_info
from outrider.text.vocabulary import Vocabulary

MAX_COMPILED_BYTES = 32 << 20  # before compression; a worker takes over a second to load that much
MAX_WHITESPACE = 16  # in a run, so that a model cannot stall in it
_MASK_SECONDS = 0.05
_ASCII = Vocabulary([*(bytes([byte]) for byte in range(128)), b""], frozenset({128}), frozenset({128}))

# xgrammar's strings of bounded length let control characters through, which JSON forbids.
_LAX_CHARACTER, _STRING_CHARACTER = r"[^\"\\\r\n]", r"[^\0-\x1f\"\\]"


@contextmanager
def _blaming_the_grammar() -> Iterator[None]:
    """Around a call of xgrammar, which refuses its input with exceptions of many kinds."""
    try:
        yield
    except (MemoryError, RecursionError):
        raise
    except Exception as error:
        raise GrammarError(explain(error)) from None


def _grammar(structure: Any) -> xgrammar.Grammar:
    with _blaming_the_grammar():
        return xgrammar.Grammar.from_structural_tag(json.dumps({"type": "structural_tag", "format": structure}))


def _walk(grammar: xgrammar.CompiledGrammar, size: int, seed: int, steps: int) -> Iterator[int]:
    """A random sentence's tokens, among which the first ids are likelier: punctuation leads out of strings."""
    matcher, rng = xgrammar.GrammarMatcher(grammar), random.Random(seed)
    words = np.zeros((1, (size + 31) // 32), np.int32)
    for _ in range(steps):
        matcher.fill_next_token_bitmask(words)
        allowed = np.flatnonzero(np.unpackbits(words.view(np.uint8), count=size, bitorder="little"))
        if not len(allowed):
            return
        token = int(rng.choice(allowed[: rng.choice([128, size])]))
        matcher.accept_token(token)
        yield token
        if matcher.is_terminated():
            return


class Builder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = len(vocabulary)
        self._compiler, self._ascii_compiler = (
            xgrammar.GrammarCompiler(tokenizer_info(v), max_threads=1, cache_enabled=False)
            for v in (vocabulary, _ASCII)
        )

    def build(self, structure: Any) -> bytes:
        """The compiled grammar, compressed: its masks repeat, so that tens of megabytes become a fraction of one."""
        grammar = _grammar(self._enforceable(structure))
        with _blaming_the_grammar():
            if '"json_schema"' in json.dumps(structure) and _LAX_CHARACTER in (text := str(grammar)):
                grammar = xgrammar.Grammar.from_ebnf(text.replace(_LAX_CHARACTER, _STRING_CHARACTER))
            compiled = self._compiler.compile_grammar(grammar)
        self._rehearse(compiled)
        serialized = compiled.serialize_json().encode()
        if len(serialized) > MAX_COMPILED_BYTES:
            raise GrammarError(f"the grammar is too large: it compiles to over {MAX_COMPILED_BYTES >> 20} MiB")
        return lzma.compress(serialized, preset=2)

    def _enforceable(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._enforceable(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get("type") == "json_schema":
            schema = Rewriter(node.get("json_schema", ""), self._spells).rewrite()
            return node | {"json_schema": schema, "max_whitespace_cnt": MAX_WHITESPACE}
        return {key: self._enforceable(value) for key, value in node.items()}

    def _rehearse(self, compiled: xgrammar.CompiledGrammar) -> None:
        """Some grammars are cheap to compile and slow at every token."""
        started, tokens = time.process_time(), 0
        for seed in range(3):
            for _ in _walk(compiled, self._size, seed, steps=24):
                tokens += 1
                if time.process_time() - started > 0.5 + tokens * _MASK_SECONDS:
                    raise GrammarError(f"the grammar is too slow: it takes over {_MASK_SECONDS * 1000:.0f} ms a token")
        if not tokens:
            raise GrammarError("the grammar allows no text")

    def _spells(self, pattern: str, meant: str) -> bool:
        """xgrammar applies a pattern to a string's JSON text, not to its value, so some give broken JSON."""
        try:
            grammar = _grammar({"type": "json_schema", "json_schema": {"type": "string", "pattern": pattern}})
            expected = re.compile(meant)
        except (GrammarError, re.error, OverflowError, ValueError) as error:
            raise GrammarError(f"the 'pattern' {meant!r} cannot be used: {explain(error)}") from None
        with _blaming_the_grammar():
            compiled = self._ascii_compiler.compile_grammar(grammar)
        for seed in range(40):
            tokens = list(_walk(compiled, len(_ASCII), seed, steps=400))
            try:
                if _ASCII.eos & set(tokens) and not expected.search(json.loads(_ASCII.spell(tokens).decode())):
                    return False
            except ValueError:
                return False
        return True


def explain(error: Exception) -> str:
    """Without the time and the source line with which xgrammar starts its messages."""
    return " ".join(re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error)).split())[:500] or "xgrammar cannot compile it"
