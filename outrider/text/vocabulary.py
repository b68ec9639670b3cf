"""The bytes that each token stands for."""

import bisect
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def _sentencepiece_bytes(token: str) -> bytes:
    return bytes.fromhex(token[3:5]) if re.fullmatch(r"<0x[0-9A-F]{2}>", token) else token.replace("▁", " ").encode()


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[bytes]
    control: frozenset[int]  # tokens that are no part of the output's text, and that no grammar allows
    eos: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Any, size: int, eos: Collection[int], visible: Collection[str] = ()) -> "Vocabulary":
        """Special tokens are control tokens, but for those in `visible`."""
        decoder = json.loads(tokenizer.backend_tokenizer.to_str())["decoder"]
        alphabet = _byte_level_alphabet() if "ByteLevel" in json.dumps(decoder) else None
        added = tokenizer.added_tokens_decoder
        pieces = []
        for index, token in enumerate(tokenizer.convert_ids_to_tokens(list(range(size)))):
            if token is None or index in added:
                pieces.append((token or "").encode())
            elif alphabet:
                pieces.append(bytes(alphabet[c] for c in token) if alphabet.keys() >= set(token) else token.encode())
            else:
                pieces.append(_sentencepiece_bytes(token))
        special = {index for index, token in added.items() if token.special and token.content not in visible}
        ends = frozenset(token for token in eos if token < size)
        control = {index for index, piece in enumerate(pieces) if index in special or not piece}
        return cls(pieces, frozenset(control | ends), ends)

    def __len__(self) -> int:
        return len(self.pieces)

    def text(self, token: int, markers: Collection[bytes] = ()) -> bytes:
        """Nothing for a control token, unless it is one of a request's markers."""
        piece = self.pieces[token]
        return piece if token not in self.control or piece in markers else b""

    def spell(self, tokens: Sequence[int]) -> bytes:
        """With control tokens written out."""
        return b"".join(self.pieces[token] for token in tokens)

    def prefixes_of(self, text: bytes) -> Iterator[int]:
        """The tokens with which `text` could begin, longest first."""
        heads = (text[:length] for length in range(min(len(text), 128), 0, -1))
        return (self._ids[head] for head in heads if head in self._ids)

    def extensions_of(self, text: bytes) -> Iterator[int]:
        """The tokens that begin with `text`."""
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
