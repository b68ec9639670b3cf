"""Checks which texts a grammar allows, with the real engines and no server."""

import re
from functools import cache

import numpy as np

from outrider.decoding.matchers import Matchers
from outrider.grammars.bitmask import allowed_tokens
from outrider.grammars.build import GrammarBuilder
from outrider.grammars.source import GrammarSource, SchemaRule
from outrider.text.vocabulary import Vocabulary

BYTES = Vocabulary(
    [*(bytes([byte]) for byte in range(256)), b"<|im_start|>", b"<|im_end|>"], frozenset({256, 257}), frozenset({257})
)


class Grammars:
    """Compiles grammars for one vocabulary. Reuse it, because creating one takes a second for a real vocabulary."""

    def __init__(self, vocabulary=BYTES):
        self.vocabulary = vocabulary
        self._builder, self._matchers, self._count = GrammarBuilder(vocabulary), Matchers(vocabulary), 0

    def compile(self, source):
        compiled = self._builder.build(GrammarSource.decode(source.encode("grammar")))
        self._count += 1
        compiled.grammar.key = str(self._count)
        return Language(self.vocabulary, self._matchers, compiled)


class Language:
    def __init__(self, vocabulary, matchers, compiled):
        self.vocabulary, self._matchers, self.compiled = vocabulary, matchers, compiled
        self.warnings = compiled.warnings

    def start(self):
        return self._matchers.start(self.compiled.grammar)

    def allows(self, text):
        """Whether `text` is a complete answer.

        It may be a list of tokens. In a string, control tokens are recognised.
        """
        matcher = self.start()
        if isinstance(text, str):
            control = {self.vocabulary.pieces[token]: token for token in self.vocabulary.control}
            found = [re.escape(piece) for piece in control if piece and piece in text.encode()]
            parts = re.split(b"(" + b"|".join(found) + b")", text.encode()) if found else [text.encode()]
            text = [control.get(part, part) for part in parts if part]
        steps = (matcher.accept_string(p) if isinstance(p, bytes) else matcher.accept_token(p) for p in text)
        return all(steps) and (matcher.is_terminated() or matcher.accept_token(min(self.vocabulary.eos)))

    def sentence(self, rng, limit=600):
        """Returns a random sentence, or None if it did not end within `limit` tokens.

        It fails the test at a dead end.
        """
        size, matcher, tokens = len(self.vocabulary), self.start(), []
        weights = np.array([_weight(piece) for piece in self.vocabulary.pieces])
        while len(tokens) < limit:
            allowed = np.flatnonzero(allowed_tokens(matcher, size))
            assert len(allowed), f"a dead end after {self.vocabulary.spell(tokens)}"
            token = int(rng.choices(allowed, weights[allowed])[0])
            assert matcher.accept_token(token)
            if matcher.is_terminated():
                return self.vocabulary.spell(tokens).decode()
            tokens.append(token)
        return None


def _weight(piece):
    if piece == b'"':
        return 30
    if piece in b"]},@.a" or len(piece) > 1:
        return 10
    return 0.3 if piece.isspace() or not piece.isascii() else 1


@cache
def byte_grammars():
    return Grammars()


def schema_language(schema, **options):
    """`options` are those of a `SchemaRule`."""
    return byte_grammars().compile(GrammarSource("start: value", {"value": SchemaRule(schema, **options)}))


def for_xgrammar(structure):
    """The same structural format, in a form that is not translated to Lark."""
    return {"type": "sequence", "elements": [structure]}


def in_a_structural_tag(schema):
    return byte_grammars().compile(
        GrammarSource(structure=for_xgrammar({"type": "json_schema", "json_schema": schema}))
    )
