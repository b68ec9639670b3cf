"""Limits on products of a request's sizes. Each size alone has its own limit, beside its field in `schema/`."""

from outrider.api.schema.options import Options
from outrider.errors import InvalidRequestError

MAX_SEQUENCES = 1 << 13
MAX_FORKED_TOKENS = 1 << 20  # one round gives each sequence of a prompt its own tokens and page table
MAX_HELD_TOKENS = 1 << 24  # which are kept until the reply has been written
MAX_PROMPT_LOGPROBS = 1 << 20  # of one prompt, which are one message over gRPC
MAX_LOGPROBS = 1 << 22
MAX_SETTINGS_BYTES = 128 << 20


def check_sequences(prompts: int, options: Options) -> None:
    if (sequences := prompts * options.sequences) > MAX_SEQUENCES:
        raise _refusal(_width_field(options), f"prompts * {_width_field(options)}", sequences, MAX_SEQUENCES)


def check_prompt(prompts: int, length: int, options: Options) -> None:
    """For one of a request's prompts, which has `length` tokens."""
    field, tokens = _width_field(options), options.sequences * length
    if options.sequences > 1 and tokens > MAX_FORKED_TOKENS:
        raise _refusal(field, f"{field} * prompt tokens", tokens, MAX_FORKED_TOKENS)
    if prompts * tokens > MAX_HELD_TOKENS:
        raise _refusal("prompt", f"prompts * {field} * prompt tokens", prompts * tokens, MAX_HELD_TOKENS)
    if (logprobs := _prompt_logprobs(length, options)) > MAX_PROMPT_LOGPROBS:
        raise _refusal(_logprobs_field(options), "prompt tokens * (1 + alternatives)", logprobs, MAX_PROMPT_LOGPROBS)


def max_tokens_within_logprobs(prompts: int, length: int, options: Options, max_tokens: int) -> int:
    """A default `max_tokens` is lowered to fit, since few outputs reach it. One that the request gave is refused."""
    choices, of_prompt = prompts * options.n, _prompt_logprobs(length, options)
    per_token = 0 if options.top_n is None else 1 + options.top_n
    if options.max_tokens is None and per_token:
        fitting = (MAX_LOGPROBS // choices - of_prompt) // per_token
        max_tokens = min(max_tokens, max(fitting, options.min_tokens, 1))
    if (logprobs := choices * (of_prompt + max_tokens * per_token)) > MAX_LOGPROBS:
        product = "prompts * n * scored tokens * (1 + alternatives)"
        raise _refusal(_logprobs_field(options), product, logprobs, MAX_LOGPROBS)
    return max_tokens


def check_settings(prompts: int, size: int) -> None:
    """Each prompt has its own copy of the settings, which take `size` bytes."""
    if prompts * size > MAX_SETTINGS_BYTES:
        product = "prompts * bytes of grammar, logit_bias, bad_words and prediction"
        raise _refusal("prompt", product, prompts * size, MAX_SETTINGS_BYTES)


def _prompt_logprobs(length: int, options: Options) -> int:
    return 0 if options.prompt_top_n is None else length * (1 + options.prompt_top_n)


def _width_field(options: Options) -> str:
    return "beam_width" if options.beam_width else "n"


def _logprobs_field(options: Options) -> str:
    return "logprobs" if options.prompt_logprobs is None else "prompt_logprobs"


def _refusal(param: str, product: str, value: int, limit: int) -> InvalidRequestError:
    message = f"{param}: {product} is {value:,}, and may be at most {limit:,}; ask for less, or in several requests"
    return InvalidRequestError(message, param, "request_too_large")
