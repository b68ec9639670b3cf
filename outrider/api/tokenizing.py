"""Text to tokens and back, for no more work than a full context is worth."""

from collections.abc import Callable, Sequence

from transformers import PreTrainedTokenizerBase

from outrider.api.chat.control_tokens import ALIAS_LENGTH, ControlPositions, ControlTokens
from outrider.errors import InvalidRequestError

_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN = 1 << 20, 16
_SLICE = 1 << 15  # characters
_TOKENS_PER_CUT = 16  # the most that cutting a text in two is taken to add to its tokens


def too_long_error(param: str, max_model_len: int, detail: str) -> InvalidRequestError:
    message = f"{param}: the maximum context length is {max_model_len} tokens, but {detail}"
    return InvalidRequestError(message, param, "context_length_exceeded")


def lone_surrogate_error(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: has a lone surrogate, which is not valid Unicode", param)


def check_characters(characters: int, param: str, max_model_len: int) -> None:
    if characters > max(_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN * max_model_len):
        raise too_long_error(param, max_model_len, f"it has {characters} characters")


def encode(
    tokenizer: PreTrainedTokenizerBase, text: str, param: str, special: bool, max_model_len: int, must_fit: bool
) -> list[int]:
    """`special` adds the tokens that start a sequence. Unless it `must_fit`, a text of up to 1 MiB may be any length.

    A tokenizer takes a second and 150 MiB for each MiB of text. So a text that may be too long is first counted in
    slices, and is refused at the slice that shows it. Text that is only just too long is left to the caller.
    """
    check_characters(len(text), param, max_model_len)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise lone_surrogate_error(param) from None
    if count := _count_past(lambda part: _encode_in_backend(tokenizer, part, False), text, size, max_model_len):
        if must_fit or size > _MAX_CHARACTERS:
            raise too_long_error(param, max_model_len, f"it has more than {count}")
        return _encode_in_backend(tokenizer, text, special)
    return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    controls: ControlTokens,
    text: str,
    placed: ControlPositions,
    max_model_len: int,
    must_fit: bool,
) -> list[int]:
    """As `encode`, but the only control tokens are those `placed`. Text that spells no others is encoded just once."""
    tokens = encode(tokenizer, text, "messages", False, max_model_len, must_fit)
    if controls.are_all_placed(tokens, text, placed):
        return tokens
    encoder, size = controls.encoder, len(text.encode())
    aliased = encoder.with_aliases(text, placed)
    if must_fit or size > _MAX_CHARACTERS:  # spelled out, it has more tokens than were counted
        per_cut = _TOKENS_PER_CUT + ALIAS_LENGTH
        if count := _count_past(encoder.encode, aliased, size, max_model_len, per_cut):
            raise too_long_error("messages", max_model_len, f"it has more than {count}")
    return encoder.encode(aliased)


def _count_past(
    encode_part: Callable[[str], list[int]], text: str, size: int, limit: int, per_cut: int = _TOKENS_PER_CUT
) -> int | None:
    """A number of tokens above the limit that a long text of `size` bytes is sure to have, if there is one."""
    if size <= max(limit, _SLICE):
        return None
    at_least = 0
    for start in range(0, len(text), _SLICE):
        at_least += len(encode_part(text[start : start + _SLICE])) - per_cut
        if at_least > limit:
            return at_least
    return None


def _encode_in_backend(tokenizer: PreTrainedTokenizerBase, text: str, special: bool) -> list[int]:
    """Twice as fast as `tokenizer.encode`, and never long in the way of other threads. A prompt cannot go this way,
    since a tokenizer's class may add steps of its own, as Code Llama's does for infilling."""
    tokenizer.encode("")  # which turns off any padding and truncation that the backend was saved with
    ids: list[int] = tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
    return ids


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """As a batch, because only then does the tokenizer let other threads run."""
    return str(tokenizer.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])
