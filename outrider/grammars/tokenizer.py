"""Converts a vocabulary to the form that each grammar engine takes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from outrider.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import xgrammar

STACK_BYTES = 32 << 20
"""The compiler's stack for a Lark grammar. Workers use twice as much, so a grammar that compiled cannot crash them."""

_STACK_SIZE_LOCK = threading.Lock()  # the size is a setting of the whole process
_MAX_TOKEN_BYTES = 1000  # llguidance cannot index a token of over 1024 bytes
_MARKER = 0xFF  # starts a special token in llguidance, and never occurs in UTF-8


def tokenizer_info(vocabulary: Vocabulary) -> "xgrammar.TokenizerInfo":
    """xgrammar never allows a token without text, which keeps control tokens out of strings."""
    import xgrammar  # it imports torch, which takes seconds that a JSON schema need not wait for

    pieces = [vocabulary.text(token) for token in range(len(vocabulary))]
    return xgrammar.TokenizerInfo(pieces, stop_token_ids=sorted(vocabulary.eos))


class LarkTokenizer:
    """A tokenizer for llguidance, which consumes only tokens. It adds a token for each byte, so any text can be fed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size = len(vocabulary)
        self.eos = vocabulary.eos
        unusable = {
            token for token, piece in enumerate(vocabulary.pieces) if _MARKER in piece or len(piece) > _MAX_TOKEN_BYTES
        }
        special = unusable | vocabulary.control
        pieces = [b"\xff<[%d]>" % token if token in special else p for token, p in enumerate(vocabulary.pieces)]
        pieces += [bytes([byte]) for byte in range(_MARKER)]
        ends = sorted(vocabulary.eos) or [len(pieces)]
        pieces.append(b"\xff<[%d]>" % len(pieces))  # ends the output, if the model has no token for that
        fields = {"tokens": pieces, "eos_token_id": ends[0], "bos_token_id": None}
        source = _Callable(**fields, special_token_ids=[*special, len(pieces) - 1], encode=self.byte_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=ends)

    def byte_tokens(self, text: bytes) -> list[int]:
        return [self.size + byte for byte in text]

    def matcher(self, lark: str) -> LLMatcher:
        """The caller must check the result's `is_error`."""
        limits = LLParserLimits(
            max_items_in_row=50_000,
            initial_lexer_fuel=20_000_000,
            step_lexer_fuel=4_000_000,
            step_max_items=2_000_000,
            verbose_errors=False,
        )
        # Forcing would allow only one tokenisation of a fixed text, and the model may prefer another.
        return LLMatcher(self._tokenizer, '%llguidance {"no_forcing": true}\n' + lark, log_level=0, limits=limits)

    def matcher_on_own_stack(self, lark: str, stack_bytes: int) -> LLMatcher:
        """llguidance recurses through the rules and crashes if the stack runs out, and default stack sizes vary."""
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(stack_bytes)
                try:
                    job = pool.submit(self.matcher, lark)
                finally:
                    threading.stack_size(usual)
            return job.result()


class _Callable(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(self.encode(text))
