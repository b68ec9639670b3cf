"""Limits on products of a request's sizes, such as `n` times the prompt's length.

The limit on each size alone is declared with its field, in `schema/`.
"""

from outrider.api.body_size import TOO_LARGE
from outrider.api.schema.options import RequestOptions
from outrider.errors import InvalidRequestError

MAX_SEQUENCES = 1 << 12  # a full garbage collection visits every sequence
MAX_FORKED_TOKENS = 1 << 20  # forking copies a prompt's tokens and page table for each sequence, in one round
MAX_BEAM_TOKENS = 1 << 19  # beam search makes those copies at every step
MAX_HELD_TOKENS = 1 << 24  # sequences keep their tokens until the reply has been written
MAX_PROMPT_LOGPROBS = 1 << 20  # for one prompt, because gRPC sends them in one message
MAX_LOGPROBS = 1 << 22
MAX_BEAM_ENDS = 1 << 13  # every beam offers a candidate for each stop token, at every step
MAX_SETTINGS_BYTES = 128 << 20


def check_options(prompts: int, options: RequestOptions) -> None:
    """Checks the limits that do not need the prompts to be tokenised."""
    field = _width_field(options)
    if (sequences := prompts * options.sequences) > MAX_SEQUENCES:
        raise _limit_error(field, f"prompts * {field}", sequences, MAX_SEQUENCES)
    if options.use_beam_search and (ends := options.sequences * len(options.stop_token_ids)) > MAX_BEAM_ENDS:
        raise _limit_error("stop_token_ids", f"{field} * stop_token_ids", ends, MAX_BEAM_ENDS)


def check_prompt(length: int, predicted: int, options: RequestOptions) -> None:
    """Checks one prompt of `length` tokens, with a prediction of `predicted` tokens."""
    field, tokens = _width_field(options), options.sequences * (length + predicted)
    limit = MAX_BEAM_TOKENS if options.use_beam_search else MAX_FORKED_TOKENS
    if options.sequences > 1 and tokens > limit:
        raise _limit_error(field, f"{field} * tokens of prompt and prediction", tokens, limit)
    if (logprobs := _prompt_logprobs(length, options)) > MAX_PROMPT_LOGPROBS:
        raise _limit_error(
            _logprobs_field(options), "prompt tokens * (1 + alternatives)", logprobs, MAX_PROMPT_LOGPROBS
        )


def check_totals(prompt_tokens: int, output_tokens: int, options: RequestOptions) -> None:
    """Checks the total length and the total `max_tokens` of the prompts that have been tokenised so far."""
    if (tokens := options.sequences * prompt_tokens) > MAX_HELD_TOKENS:
        raise _limit_error("prompt", f"{_width_field(options)} * tokens of all prompts", tokens, MAX_HELD_TOKENS)
    per_token = 0 if options.top_n is None else 1 + options.top_n
    if (logprobs := options.n * (_prompt_logprobs(prompt_tokens, options) + output_tokens * per_token)) > MAX_LOGPROBS:
        raise _limit_error(_logprobs_field(options), "n * scored tokens * (1 + alternatives)", logprobs, MAX_LOGPROBS)


def longest_output(length: int, options: RequestOptions) -> int | None:
    """Returns the longest output that `MAX_LOGPROBS` allows after a prompt, or None without log probabilities."""
    if options.top_n is None:
        return None
    return max(1, (MAX_LOGPROBS // options.n - _prompt_logprobs(length, options)) // (1 + options.top_n))


def check_settings(prompts: int, size: int) -> None:
    """Checks the memory of the sampling settings, of which each prompt has its own copy of `size` bytes."""
    if prompts * size > MAX_SETTINGS_BYTES:
        product = "prompts * bytes of grammar, logit_bias, bad_words and prediction"
        raise _limit_error("prompt", product, prompts * size, MAX_SETTINGS_BYTES)


def _prompt_logprobs(length: int, options: RequestOptions) -> int:
    return 0 if options.prompt_top_n is None else length * (1 + options.prompt_top_n)


def _width_field(options: RequestOptions) -> str:
    return "beam_width" if options.beam_width else "n"


def _logprobs_field(options: RequestOptions) -> str:
    return "logprobs" if options.prompt_logprobs is None else "prompt_logprobs"


def _limit_error(param: str, product: str, value: int, limit: int) -> InvalidRequestError:
    message = f"{param}: {product} is {value:,}, and may be at most {limit:,}; ask for less, or in several requests"
    return InvalidRequestError(message, param, TOO_LARGE)
