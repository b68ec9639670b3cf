"""Telling a row's request fields from the other columns of a data set."""

import functools

from outrider.errors import nearest


@functools.lru_cache(maxsize=256)
def is_request_field(key: str) -> bool:
    """Misspelt fields and other servers' fields count too, so that the server can refuse them with a hint."""
    from outrider.api.http.openai.bodies import ChatBody, CompletionBody

    fields = {*ChatBody.model_fields, *CompletionBody.model_fields}
    refused = {*ChatBody.UNSUPPORTED, *CompletionBody.UNSUPPORTED, *ChatBody.EQUIVALENTS}
    if key in fields or key in refused:
        return True
    return nearest(key, fields - {"prompt", "messages", "model"}) is not None  # prompt_id is a column, not a typo
