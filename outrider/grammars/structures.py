"""Compiling a structural format with xgrammar: a regular expression, a choice, an EBNF or a structural tag."""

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
    # It lets no backslash into a string with a pattern. Ours spell out the escapes that they allow.
    '$", json_string=true)': '$")',
    # A string of bounded length could have control characters, which JSON forbids.
    r"[^\"\\\r\n]": r"[^\0-\x1f\"\\]",
}


class StructureCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._compiler = xgrammar.GrammarCompiler(tokenizer_info(vocabulary), max_threads=1, cache_enabled=False)

    def compile(self, structure: Structure, rehearse: Callable[[Matcher], None], warnings: list[str]) -> bytes:
        """The result is compressed: its masks repeat, so that tens of megabytes become a fraction of one."""
        tag = json.dumps({"type": "structural_tag", "format": enforceable(structure, warnings)})
        with _blaming_the_grammar():
            grammar = xgrammar.Grammar.from_structural_tag(tag)
            if '"json_schema"' in tag:
                grammar = _corrected(grammar)
            compiled = self._compiler.compile_grammar(grammar)
        rehearse(xgrammar.GrammarMatcher(compiled))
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
def _blaming_the_grammar() -> Iterator[None]:
    """Around a call of xgrammar, which refuses its input with exceptions of many kinds."""
    try:
        yield
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # its message starts with the time and a line of its source
        message = re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error)).strip()
        raise GrammarError(message or "xgrammar cannot compile it") from None
