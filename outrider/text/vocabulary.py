"""The bytes that each token stands for."""

import bisect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from outrider.errors import StartupError

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def _decoded_pieces(tokenizer: Any, size: int) -> list[bytes]:
    """Returns each token's bytes.

    Each is decoded between two other tokens, because decoders trim the ends of a text.
    """
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        raise StartupError(f"{type(tokenizer).__name__} is not supported: it is not built on the tokenizers library")
    decode = backend.decoder.decode if backend.decoder else " ".join
    before = len(decode(["a"]))
    after = len(decode(["a", "a"])) - before
    alphabet = _byte_level_alphabet()
    pieces, whole = [], {}
    for index, token in enumerate(map(backend.id_to_token, range(size))):
        if token is None:
            pieces.append(b"")
            continue
        framed = decode(["a", token, "a"])
        text = framed[before : len(framed) - after]
        if _REPLACEMENT in text and _REPLACEMENT not in token:
            pieces.append(_partial_characters(token, text, alphabet))
        else:
            pieces.append(text.encode())
            whole[index] = text
    _check_concatenation(tokenizer, whole)
    return pieces


def _partial_characters(token: str, text: str, alphabet: Mapping[str, int]) -> bytes:
    """Recovers the bytes of a token that is not valid UTF-8 by itself, which the decoded `text` has lost."""
    if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    piece = bytes(alphabet[character] for character in token if character in alphabet)
    if len(piece) != len(token) or piece.decode(errors="replace") != text:
        raise StartupError(f"its decoder is not supported: the bytes of the token {token!r} cannot be derived")
    return piece


def _check_concatenation(tokenizer: Any, texts: Mapping[int, str]) -> None:
    """Output is streamed token by token, so a token's text must not depend on its neighbours."""
    first = next(iter(texts))
    ids = [first, first, *texts]
    decoded = tokenizer.decode([first, *ids, first], skip_special_tokens=False, clean_up_tokenization_spaces=False)
    if "".join(texts[index] for index in ids) not in decoded:
        decoder = f"{type(tokenizer.backend_tokenizer.decoder).__name__} in {type(tokenizer).__name__}"
        raise StartupError(f"its decoder ({decoder}) is not supported: a token's text depends on its neighbours")


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[bytes]
    control: frozenset[int]  # tokens that are left out of the output's text, and that no grammar allows
    eos: frozenset[int]
    # Special tokens of tool calls, which grammars treat as text, and which are hidden without tools.
    markup: frozenset[int] = frozenset()

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        size: int,
        eos: Collection[int],
        visible: Collection[str] = (),
        markup: Collection[str] = (),
    ) -> "Vocabulary":
        """Special tokens become control tokens, except those in `visible` and those that occur in a `markup` text."""
        pieces, added = _decoded_pieces(tokenizer, size), tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special and token.content not in visible}
        ends = frozenset(token for token in eos if token < size)
        control = {index for index, piece in enumerate(pieces) if index in special or not piece}
        marking = {index for index in control & special if any(added[index].content in text for text in markup)} - ends
        return cls(pieces, frozenset((control | ends) - marking), ends, frozenset(marking))

    def __len__(self) -> int:
        return len(self.pieces)

    def text(self, token: int) -> bytes:
        """Returns the token's text as a grammar sees it, which is empty for a control token."""
        return b"" if token in self.control else self.pieces[token]

    def output_text(self, token: int, markers: Collection[bytes]) -> bytes:
        """Returns the token's text in the output. A special token has none, unless it is part of one of `markers`."""
        piece, is_special = self.pieces[token], token in self.control or token in self.markup
        return b"" if is_special and not any(piece in marker for marker in markers) else piece

    def is_plain(self, token: int) -> bool:
        return token not in self.control and token not in self.markup

    @cached_property
    def plain_texts(self) -> dict[int, Any]:
        """Where the readers of outputs note the texts of plain tokens that consist of whole characters."""
        return {}

    def spell(self, tokens: Sequence[int]) -> bytes:
        """Returns the text of the tokens, including control tokens."""
        return b"".join(self.pieces[token] for token in tokens)

    def prefixes_of(self, text: bytes) -> Iterator[int]:
        """Returns the tokens that are a prefix of `text`, longest first."""
        heads = (text[:length] for length in range(min(len(text), 128), 0, -1))
        return (self._ids[head] for head in heads if head in self._ids)

    def extensions_of(self, text: bytes) -> Iterator[int]:
        """Yields the tokens that begin with `text`."""
        index = bisect.bisect_left(self._sorted, text)
        while index < len(self._sorted) and self._sorted[index].startswith(text):
            yield self._ids[self._sorted[index]]
            index += 1

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces)}

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)
