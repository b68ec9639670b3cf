"""Keeps text in a conversation from being tokenised as control tokens, the tokens that give a prompt its structure.

The template and Outrider *mark* each control token that they write, by replacing its first character with a lone
surrogate, which no valid text contains. An unmarked spelling is plain text, wherever it came from. Marking keeps the
length of the spelling, so a template can still slice its own output.

`sanitize_control_tokens` in transformers marks the input instead, so it misses the keys of a schema, and spellings that
the template joins together.
"""

import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

ControlPositions = Sequence[tuple[int, str]]
"""The offset and the spelling of each control token in a text, in order."""

ALIAS_LENGTH = 24
_FIRST_MARK = 0xDB80  # Surrogates from here on belong to the private-use planes, so even broken text seldom has them.
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # as in <|file_sep|>, and DeepSeek's with wide bars
_BRACKETED = re.compile(r"[^\w\s].*[^\W\d_].*[^\w\s]")


def _is_control(token: AddedToken, written: str) -> bool:
    """Tells control tokens from the other added tokens, such as runs of spaces, HTML tags and words."""
    spelling: str = token.content
    if token.special:
        return len(spelling) > 1  # a single character cannot be tokenised in any other way
    in_use = any(tag in written for tag in (spelling, spelling.replace("/", "", 1), f"{spelling[:1]}/{spelling[1:]}"))
    return bool(_BARRED.fullmatch(spelling) or (in_use and _BRACKETED.fullmatch(spelling.strip())))


class ControlTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, written: str | None) -> None:
        """`written` is all the text that the template and Outrider can write. With None, nothing is a control token."""
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        self._ids = {t.content: i for i, t in self._added.items() if written is not None and _is_control(t, written)}
        self._spellings = {index: spelling for spelling, index in self._ids.items()}
        self._lengths = sorted({len(spelling) for spelling in self._ids}, reverse=True)
        firsts = sorted({spelling[0] for spelling in self._ids})
        self._marks = {first: chr(_FIRST_MARK + index) for index, first in enumerate(firsts)}
        self._any_first, self._any_mark = _any_of(firsts), _any_of(self._marks.values())
        # The unknown token also stands for characters that the vocabulary lacks.
        self._unknown = self._spellings.get(tokenizer.unk_token_id)

    def __contains__(self, spelling: str) -> bool:
        return spelling in self._ids

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        end = 0
        for match in self._any_first.finditer(text):
            if match.start() >= end and (spelling := self._spelling_at(text, match.start())):
                end = match.start() + len(spelling)
                yield match.start(), spelling

    def mark(self, trusted: str) -> str:
        """Marks every control token in a text that the template or Outrider wrote."""
        characters = list(trusted)
        for start, spelling in self.find(trusted):
            characters[start] = self._marks[spelling[0]]
        return "".join(characters)

    def mark_only(self, text: str, spellings: Iterable[str]) -> str:
        for spelling in filter(self.__contains__, spellings):
            text = text.replace(spelling, self.mark_start(spelling))
        return text

    def mark_start(self, beginning: str) -> str:
        """Marks the beginning of a control token whose rest is not known yet."""
        return self._marks[beginning[0]] + beginning[1:]

    def has_mark(self, text: str) -> bool:
        return any(mark in text for mark in self._marks.values())

    def unmark(self, marked: str) -> str:
        for first, mark in self._marks.items():
            marked = marked.replace(mark, first)
        return marked

    def placed(self, marked: str) -> ControlPositions:
        """Returns the positions of the marked control tokens."""
        text = self.unmark(marked)
        starts = (match.start() for match in self._any_mark.finditer(marked))
        return [(start, spelling) for start in starts if (spelling := self._spelling_at(text, start))]

    def are_all_placed(self, tokens: Sequence[int], text: str, placed: ControlPositions) -> bool:
        """Whether `tokens`, the ordinary encoding of `text`, has no control tokens except the marked ones.

        Checking the tokens catches spellings that a normalizer created. Counting the spellings catches an unmarked one
        that stands in for a marked one which the tokenizer did not recognise because of the text beside it.
        """
        counts = Counter(spelling for _, spelling in placed)
        if any(text.count(spelling) > counts[spelling] for spelling in filter(None, {*counts, self._unknown})):
            return False
        remaining = (spelling for _, spelling in placed)
        found = filter(None, map(self._spellings.get, tokens))
        return all(spelling in remaining for spelling in found if spelling != self._unknown)

    @cached_property
    def encoder(self) -> "AliasEncoder":
        return AliasEncoder(self._tokenizer.backend_tokenizer, self._added, self._spellings, self._unknown)

    def _spelling_at(self, text: str, start: int) -> str | None:
        return next(filter(self._ids.__contains__, (text[start : start + length] for length in self._lengths)), None)


class AliasEncoder:
    """A copy of the tokenizer in which control tokens have secret aliases, so their real spellings are plain text.

    A prompt is still encoded in one piece, so prefix spaces, and tokens that strip the spaces beside them, work as in
    any other prompt. The vocabulary is shared with the model's tokenizer, not copied.
    """

    def __init__(
        self, backend: Tokenizer, added: dict[int, AddedToken], control: dict[int, str], unknown: str | None
    ) -> None:
        self._control, self._unknown = control, unknown
        self._aliases = {spelling: new_alias() for spelling in control.values()}
        self._backend = Tokenizer(backend.model)
        self._backend.normalizer, self._backend.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokens = {index: self._renamed(token) if index in control else token for index, token in added.items()}
        self._backend.add_tokens(list(tokens.values()))
        self._real_ids = {self._backend.token_to_id(token.content): index for index, token in tokens.items()}

    def with_aliases(self, text: str, placed: ControlPositions) -> str:
        pieces, end = [], 0
        for start, spelling in placed:
            pieces += [text[end:start], self._aliases[spelling]]
            end = start + len(spelling)
        return "".join([*pieces, text[end:]])

    def encode(self, aliased: str) -> list[int]:
        [encoding] = self._backend.encode_batch([aliased], add_special_tokens=False)
        tokens: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelling = self._control.get(token)
            if token in self._real_ids:
                tokens.append(self._real_ids[token])
            elif spelling is None or (spelling == self._unknown and spelling not in aliased[start:end]):
                tokens.append(token)
            else:  # the base vocabulary has this control token too, as SentencePiece's does, so split it up
                model = self._backend.model
                tokens += [piece.id for character in model.id_to_token(token) for piece in model.tokenize(character)]
        return tokens

    def _renamed(self, token: AddedToken) -> AddedToken:
        alias, normalizer = self._aliases[token.content], self._backend.normalizer
        # An alias must always match. After a normalizer that adds a prefix, it would match only after a space.
        normalized = token.normalized and (normalizer is None or normalizer.normalize_str(alias) == alias)
        return AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized)


def new_alias() -> str:
    """Returns random digits, which neither a normalizer nor JSON encoding changes."""
    return str(secrets.randbelow(10**ALIAS_LENGTH)).zfill(ALIAS_LENGTH)


def _any_of(characters: Iterable[str]) -> re.Pattern[str]:
    listed = re.escape("".join(characters))
    return re.compile(f"[{listed}]" if listed else r"\A(?!)")
