"""Compiles a regular expression, a choice, an EBNF grammar or a structural tag with xgrammar."""

import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import xgrammar

from outrider.grammars.matching import Matcher
from outrider.grammars.restating import enforceable
from outrider.grammars.source import GrammarError, Structure
from outrider.grammars.tokenizer import tokenizer_info
from outrider.text.vocabulary import Vocabulary

MAX_COMPILED_BYTES = 32 << 20  # before compression; a worker takes over a second to load that much

_CORRECTIONS = {  # to the EBNF that xgrammar writes for a JSON schema
    # xgrammar allows no backslash in a string with a pattern, but our patterns spell out their own escapes.
    '$", json_string=true)': '$")',
    # A string of bounded length could have control characters, which JSON forbids.
    r"[^\"\\\r\n]": r"[^\0-\x1f\"\\]",
}


class StructureCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._compiler = xgrammar.GrammarCompiler(tokenizer_info(vocabulary), max_threads=1, cache_enabled=False)

    def compile(self, structure: Structure, check_speed: Callable[[Matcher], None], warnings: list[str]) -> bytes:
        """The result is compressed. Its masks repeat, so tens of megabytes shrink to less than one."""
        tag = json.dumps({"type": "structural_tag", "format": enforceable(structure, warnings)})
        with _as_grammar_error():
            grammar = xgrammar.Grammar.from_structural_tag(tag)
            if '"json_schema"' in tag:
                grammar = _corrected(grammar)
            compiled = self._compiler.compile_grammar(grammar)
        check_speed(xgrammar.GrammarMatcher(compiled))
        serialized = compiled.serialize_json().encode()
        if len(serialized) > MAX_COMPILED_BYTES:
            raise GrammarError(f"the grammar is too large: it compiles to over {MAX_COMPILED_BYTES >> 20} MiB")
        return lzma.compress(serialized, preset=2)


def _corrected(grammar: xgrammar.Grammar) -> xgrammar.Grammar:
    text = original = str(grammar)
    for wrong, right in _CORRECTIONS.items():
        text = text.replace(wrong, right)
    return grammar if text == original else xgrammar.Grammar.from_ebnf(text)


@contextmanager
def _as_grammar_error() -> Iterator[None]:
    """Wraps calls to xgrammar, which refuses bad input with exceptions of many types."""
    try:
        yield
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # its message starts with a timestamp and a source location
        message = re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error)).strip()
        raise GrammarError(message or "xgrammar cannot compile it") from None
