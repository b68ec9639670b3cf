"""Converts the public protobuf requests to the validated request models."""

from typing import Any

from google.protobuf.message import Message

from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.errors import InvalidRequestError
from outrider.wire.fields import given_fields


def parse_request(request: Message) -> tuple[Chat | RawPrompt, RequestOptions]:
    """`request` is a `GenerateRequest` or a `TokenizeRequest`."""
    fields = given_fields(request)
    if len(fields.keys() & {"messages", "prompt", "prompt_token_ids"}) != 1:
        raise InvalidRequestError("give exactly one of messages, prompt and prompt_token_ids", "prompt")
    if "prompt_token_ids" in fields:
        fields["prompt"] = fields.pop("prompt_token_ids")
    options: dict[str, Any] = {name: fields.pop(name) for name in list(fields) if name in RequestOptions.model_fields}
    return (Chat if "messages" in fields else RawPrompt).parse(fields), RequestOptions.parse(options)
