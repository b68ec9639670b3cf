"""Anthropic's authentication, error bodies, event framing and model list."""

from datetime import UTC, datetime
from typing import ClassVar

from starlette.datastructures import Headers

from outrider.api.guard import Guard
from outrider.api.http.errors import THREAD_NOT_FOUND, message_of, status_of
from outrider.api.http.protocol import HttpProtocol, named_head
from outrider.api.schema.base import Json
from outrider.api.served_model import ServedModel
from outrider.errors import RequestError

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicProtocol(HttpProtocol):
    id_headers = ("X-Request-Id", "request-id")
    ping: ClassVar[Json | None] = {"type": "ping"}

    def authenticate(self, guard: Guard, headers: Headers) -> None:
        key = headers.get("x-api-key")
        guard.check(key and f"Bearer {key}", headers.get("authorization"), header="x-api-key: KEY")

    def error_body(self, error: RequestError, status: int, request_id: str) -> Json:
        return _error(error, status) | {"request_id": request_id}

    def error_event(self, error: RequestError) -> Json:
        return _error(error, status_of(error))

    def event_head(self, event: Json) -> str:
        return named_head(event)

    def model_card(self, model: ServedModel, created: int) -> Json:
        return {
            "type": "model",
            "id": model.name,
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": model.max_model_len,
            "max_tokens": model.max_model_len,
        }

    def model_list(self, card: Json) -> Json:
        return {"data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}


def _error(error: RequestError, status: int) -> Json:
    message = message_of(error)
    if error.code == "context_length_exceeded":  # the protocol has no code for it, so its clients look for these words
        message = f"prompt is too long: {message}"
    fields: Json = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    if error.code == THREAD_NOT_FOUND:
        fields["details"] = {"error_code": THREAD_NOT_FOUND}
    return {"type": "error", "error": fields}
