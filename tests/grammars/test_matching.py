"""A matcher that walks a draft's tree, forwards and back, answers as one that has only gone forwards."""

import random

import numpy as np
import pytest

from outrider.decoding.guide import Guide
from outrider.grammars.source import GrammarSource, SchemaRule
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Reasoning
from tests.support.grammars import Grammars
from tests.support.schemas import INTEGER, STRING, obj

WORDS = [b'{"', b'":', b'",', b'"}', b'":"', b"ab", b"<c>", b"</c>", b'", "', b"\xc3", b"\xa9", b"\xff", b"12"]
PIECES = [*(bytes([byte]) for byte in b'{}[]":, abc<>/12\\n'), *WORDS, b"<|start|>", b"<|end|>", b"<|stop|>"]
VOCABULARY = Vocabulary(PIECES, frozenset(range(len(PIECES))[-3:]), frozenset(range(len(PIECES))[-2:]))
VALUE = SchemaRule(
    {"anyOf": [obj(a=STRING, ab=INTEGER), obj(b=STRING, c={"type": "array", "items": STRING | {"maxLength": 2}})]},
    any_order=True,
)
SOURCES = [
    GrammarSource("start: value", {"value": VALUE}),
    GrammarSource('start: (to value "</c>")* TEXT\nto[lazy]: TEXT "<c>"\nTEXT: /(?s:.*)/', {"value": VALUE}),
    GrammarSource("start: value", {"value": VALUE}, {"type": "regex", "pattern": r'\{"[abc]{0,3}'}),
]


def allowed(matcher):
    words = np.zeros((1, (len(PIECES) + 31) // 32), np.int32)
    matcher.fill_next_token_bitmask(words)
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), count=len(PIECES), bitorder="little")).tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_rolling_back_and_forking_leave_no_trace(source):
    language, rng = Grammars(VOCABULARY).compile(source), random.Random(0)
    for _ in range(12):
        matcher, tokens = language.start(), []
        for _ in range(120):
            if tokens and (matcher.is_terminated() or rng.random() < 0.15):
                steps = rng.randint(1, min(4, len(tokens)))
                matcher.rollback(steps)
                del tokens[-steps:]
            fresh = language.start()
            assert all(map(fresh.accept_token, tokens))
            expected = allowed(fresh)
            if rng.random() < 0.6:  # a mask is not asked for at every step, and one may be cached
                assert allowed(matcher) == expected, VOCABULARY.spell(tokens)
            if rng.random() < 0.1:
                matcher = matcher.fork()
            token = rng.choice(expected if rng.random() < 0.8 else range(len(PIECES)))
            assert matcher.accept_token(token) == (token in expected), VOCABULARY.spell([*tokens, token])
            tokens += [token] if token in expected else []


def test_a_mask_after_a_rollback_is_not_the_one_of_the_abandoned_branch():
    """Both strings leave the lexer in one state at one depth, but only after one of them may the object close."""
    language = Grammars(VOCABULARY).compile(
        GrammarSource("start: value", {"value": SchemaRule({"anyOf": [obj(a=STRING), obj(b=STRING, c=STRING)]})})
    )
    matcher = language.start()
    assert matcher.accept_string(b'{"a":"ab')
    assert PIECES.index(b'"}') in allowed(matcher)
    matcher.rollback(1)
    assert matcher.accept_string(b'{"b":"ab')
    assert PIECES.index(b'"}') not in allowed(matcher)


def guide(source, start):
    matcher = Grammars(VOCABULARY).compile(source).start()
    assert matcher.accept_string(start)
    return Guide(VOCABULARY, Reasoning(), matcher)


def test_the_text_that_must_come_next():
    inside_key = guide(GrammarSource("start: v", {"v": SchemaRule(obj(abc=INTEGER))}), b'{"a')
    before = inside_key.mask().tolist()
    assert inside_key.forced_text() == b'bc"'
    assert inside_key.mask().tolist() == before


@pytest.mark.parametrize(
    "source",
    [
        GrammarSource("start: v", {"v": SchemaRule(STRING | {"pattern": "^(a{30000}){30000}$"})}),
        GrammarSource(structure={"type": "grammar", "grammar": 'root ::= ["] x{999}\nx ::= y{999}\ny ::= "a"{999}'}),
    ],
)
def test_the_text_that_must_come_next_is_bounded(source):
    assert guide(source, b'"').forced_text() == b"a" * 128


def test_a_token_that_is_too_long_for_llguidance_is_left_out():
    vocabulary = Vocabulary([b'"', b"a" * 1000, b"b" * 5000, b"<|end|>"], frozenset({3}), frozenset({3}))
    language = Grammars(vocabulary).compile(GrammarSource("start: v", {"v": SchemaRule(STRING)}))
    assert (language.allows([0, 1, 0]), language.allows([0, 2, 0])) == (True, False)
