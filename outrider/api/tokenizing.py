"""Text to tokens and back, for no more work than a full context is worth."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from outrider.errors import InvalidRequestError

_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN = 1 << 20, 16
_SLICE = 1 << 15  # characters
_TOKENS_PER_CUT = 16  # the most that cutting a text in two is taken to add to its tokens


def too_long(param: str, max_model_len: int, detail: str) -> InvalidRequestError:
    message = f"{param}: the maximum context length is {max_model_len} tokens, but {detail}"
    return InvalidRequestError(message, param, "context_length_exceeded")


def check_characters(characters: int, param: str, max_model_len: int) -> None:
    if characters > max(_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN * max_model_len):
        raise too_long(param, max_model_len, f"it has {characters} characters")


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
        raise InvalidRequestError(f"{param}: has a lone surrogate, which is not valid Unicode", param) from None
    if size > max(max_model_len, _SLICE if must_fit else _MAX_CHARACTERS):
        at_least = 0
        for start in range(0, len(text), _SLICE):
            tokens = tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False, verbose=False)
            at_least += len(tokens) - _TOKENS_PER_CUT
            if at_least > max_model_len:
                raise too_long(param, max_model_len, f"it has more than {at_least}")
    return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """As a batch, because only then does the tokenizer let other threads run."""
    return str(tokenizer.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])
