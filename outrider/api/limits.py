"""Limits on products of a request's sizes. Each size alone has its own limit, beside its field in `schema/`."""

from outrider.api.body_size import TOO_LARGE
from outrider.api.schema.options import RequestOptions
from outrider.errors import InvalidRequestError

MAX_SEQUENCES = 1 << 12  # a full garbage collection walks them all
MAX_FORKED_TOKENS = 1 << 20  # one round gives each sequence of a prompt its own tokens and page table
MAX_BEAM_TOKENS = 1 << 19  # and beams get theirs anew at every step
MAX_HELD_TOKENS = 1 << 24  # sequences keep their tokens until the reply has been written
MAX_PROMPT_LOGPROBS = 1 << 20  # of one prompt, which are one message over gRPC
MAX_LOGPROBS = 1 << 22
MAX_BEAM_ENDS = 1 << 13  # every beam offers a candidate for each stop token, at every step
MAX_SETTINGS_BYTES = 128 << 20


def check_options(prompts: int, options: RequestOptions) -> None:
    """All that can be checked before tokenising."""
    field = _width_field(options)
    if (sequences := prompts * options.sequences) > MAX_SEQUENCES:
        raise _refusal(field, f"prompts * {field}", sequences, MAX_SEQUENCES)
    if options.use_beam_search and (ends := options.sequences * len(options.stop_token_ids)) > MAX_BEAM_ENDS:
        raise _refusal("stop_token_ids", f"{field} * stop_token_ids", ends, MAX_BEAM_ENDS)


def check_prompt(length: int, predicted: int, options: RequestOptions) -> None:
    """For one prompt of `length` tokens, whose prediction has `predicted`."""
    field, tokens = _width_field(options), options.sequences * (length + predicted)
    limit = MAX_BEAM_TOKENS if options.use_beam_search else MAX_FORKED_TOKENS
    if options.sequences > 1 and tokens > limit:
        raise _refusal(field, f"{field} * tokens of prompt and prediction", tokens, limit)
    if (logprobs := _prompt_logprobs(length, options)) > MAX_PROMPT_LOGPROBS:
        raise _refusal(_logprobs_field(options), "prompt tokens * (1 + alternatives)", logprobs, MAX_PROMPT_LOGPROBS)


def check_totals(prompt_tokens: int, output_tokens: int, options: RequestOptions) -> None:
    """For the sums, over a request's prompts so far, of their lengths and their `max_tokens`."""
    if (tokens := options.sequences * prompt_tokens) > MAX_HELD_TOKENS:
        raise _refusal("prompt", f"{_width_field(options)} * tokens of all prompts", tokens, MAX_HELD_TOKENS)
    per_token = 0 if options.top_n is None else 1 + options.top_n
    if (logprobs := options.n * (_prompt_logprobs(prompt_tokens, options) + output_tokens * per_token)) > MAX_LOGPROBS:
        raise _refusal(_logprobs_field(options), "n * scored tokens * (1 + alternatives)", logprobs, MAX_LOGPROBS)


def longest_output(length: int, options: RequestOptions) -> int | None:
    """That the limit on log probabilities allows after one prompt of `length` tokens, if it applies."""
    if options.top_n is None:
        return None
    return max(1, (MAX_LOGPROBS // options.n - _prompt_logprobs(length, options)) // (1 + options.top_n))


def check_settings(prompts: int, size: int) -> None:
    """Each prompt has its own copy of the settings, which take `size` bytes."""
    if prompts * size > MAX_SETTINGS_BYTES:
        product = "prompts * bytes of grammar, logit_bias, bad_words and prediction"
        raise _refusal("prompt", product, prompts * size, MAX_SETTINGS_BYTES)


def _prompt_logprobs(length: int, options: RequestOptions) -> int:
    return 0 if options.prompt_top_n is None else length * (1 + options.prompt_top_n)


def _width_field(options: RequestOptions) -> str:
    return "beam_width" if options.beam_width else "n"


def _logprobs_field(options: RequestOptions) -> str:
    return "logprobs" if options.prompt_logprobs is None else "prompt_logprobs"


def _refusal(param: str, product: str, value: int, limit: int) -> InvalidRequestError:
    message = f"{param}: {product} is {value:,}, and may be at most {limit:,}; ask for less, or in several requests"
    return InvalidRequestError(message, param, TOO_LARGE)
