"""A vocabulary as each grammar engine takes it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from outrider.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import xgrammar

STACK_BYTES = 32 << 20
"""For compiling a Lark grammar. Workers take twice as much, so what has not crashed the compiler cannot crash them."""

_STACK_SIZE_LOCK = threading.Lock()  # the size is a setting of the whole process
_LONGEST = 1000  # bytes of a token; llguidance cannot index one of over 1024
_MARKER = 0xFF  # starts a special token in llguidance, and is no part of any UTF-8


def tokenizer_info(vocabulary: Vocabulary) -> "xgrammar.TokenizerInfo":
    """To xgrammar a token without text is special and never allowed, which keeps chat markup out of strings."""
    import xgrammar  # it imports torch, which takes seconds that a JSON schema need not wait for

    pieces = [vocabulary.text(token) for token in range(len(vocabulary))]
    return xgrammar.TokenizerInfo(pieces, stop_token_ids=sorted(vocabulary.eos))


class LarkTokenizer:
    """For llguidance, which takes only tokens. So that it can take any text, a token for each byte is added."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size = len(vocabulary)
        self.eos = vocabulary.eos
        unusable = {token for token, piece in enumerate(vocabulary.pieces) if _MARKER in piece or piece[_LONGEST:]}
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
        """Check its `is_error`."""
        limits = LLParserLimits(
            max_items_in_row=50_000,
            initial_lexer_fuel=20_000_000,
            step_lexer_fuel=4_000_000,
            step_max_items=2_000_000,
            verbose_errors=False,
        )
        # Forcing would allow only one spelling of a fixed text, where the model may prefer another.
        return LLMatcher(self._tokenizer, '%llguidance {"no_forcing": true}\n' + lark, log_level=0, limits=limits)

    def matcher_on_own_stack(self, lark: str, stack_bytes: int) -> LLMatcher:
        """llguidance recurses through the rules, and crashes if the stack runs out. Default sizes vary."""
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
