"""Tokenising and detokenising. The work spent on a text that is too long is bounded by the context length."""

from collections.abc import Callable, Sequence

from transformers import PreTrainedTokenizerBase

from outrider.api.chat.control_tokens import ALIAS_LENGTH, ControlPositions, ControlTokens
from outrider.errors import InvalidRequestError

_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN = 1 << 20, 16
_SLICE_CHARACTERS = 1 << 15  # characters
_TOKENS_PER_CUT = 16  # an upper estimate of the tokens that cutting a text in two adds


def too_long_error(param: str, max_model_len: int, detail: str) -> InvalidRequestError:
    message = f"{param}: the maximum context length is {max_model_len} tokens, but {detail}"
    return InvalidRequestError(message, param, "context_length_exceeded")


def lone_surrogate_error(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: has a lone surrogate, which is not valid Unicode", param)


def check_characters(characters: int, param: str, max_model_len: int) -> None:
    if characters > max(_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN * max_model_len):
        raise too_long_error(param, max_model_len, f"it has {characters} characters")


def encode(
    tokenizer: PreTrainedTokenizerBase, text: str, param: str, add_special: bool, max_model_len: int, must_fit: bool
) -> list[int]:
    """Tokenises `text`. Without `must_fit`, a text of up to 1 MiB may have any number of tokens.

    A tokenizer takes a second and 150 MiB for each MiB of text. So a text that may be too long is first counted in
    slices, and is refused as soon as the count passes the context. The caller refuses a text that is only slightly too
    long.
    """
    check_characters(len(text), param, max_model_len)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise lone_surrogate_error(param) from None
    if count := _count_beyond_limit(lambda part: _encode_in_backend(tokenizer, part, False), text, size, max_model_len):
        if must_fit or size > _MAX_CHARACTERS:
            raise too_long_error(param, max_model_len, f"it has more than {count}")
        return _encode_in_backend(tokenizer, text, add_special)
    return list(tokenizer.encode(text, add_special_tokens=add_special, verbose=False))


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    controls: ControlTokens,
    text: str,
    placed: ControlPositions,
    max_model_len: int,
    must_fit: bool,
) -> list[int]:
    """Like `encode`, but only the spellings at `placed` become control tokens.

    The text is encoded a second time only if it spells a control token somewhere else.
    """
    tokens = encode(tokenizer, text, "messages", False, max_model_len, must_fit)
    if controls.are_all_placed(tokens, text, placed):
        return tokens
    encoder, size = controls.encoder, len(text.encode())
    aliased = encoder.with_aliases(text, placed)
    if must_fit or size > _MAX_CHARACTERS:  # as plain text, those spellings take more tokens than were counted
        per_cut = _TOKENS_PER_CUT + ALIAS_LENGTH
        if count := _count_beyond_limit(encoder.encode, aliased, size, max_model_len, per_cut):
            raise too_long_error("messages", max_model_len, f"it has more than {count}")
    return encoder.encode(aliased)


def _count_beyond_limit(
    encode_part: Callable[[str], list[int]], text: str, size: int, limit: int, per_cut: int = _TOKENS_PER_CUT
) -> int | None:
    """Returns a lower bound on the text's tokens if that exceeds `limit`, and otherwise None. `size` is in bytes."""
    if size <= max(limit, _SLICE_CHARACTERS):
        return None
    at_least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        at_least += len(encode_part(text[start : start + _SLICE_CHARACTERS])) - per_cut
        if at_least > limit:
            return at_least
    return None


def _encode_in_backend(tokenizer: PreTrainedTokenizerBase, text: str, add_special: bool) -> list[int]:
    """Encodes twice as fast as `tokenizer.encode`, and releases the GIL.

    It is not for prompts, because a tokenizer's class may add steps of its own, as Code Llama's does for infilling.
    """
    tokenizer.encode("")  # turns off any padding and truncation that the backend was saved with
    ids: list[int] = tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids
    return ids


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """Decodes as a batch of one, because only the batch call releases the GIL."""
    return str(tokenizer.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])
