"""OpenAI's authentication, error bodies, event framing and model list."""

from starlette.datastructures import Headers

from outrider.api.guard import Guard
from outrider.api.http.errors import message_of, status_of
from outrider.api.http.protocol import HttpProtocol
from outrider.api.schema.base import Json
from outrider.api.served_model import ServedModel
from outrider.errors import InvalidRequestError, RequestError

_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class OpenAIProtocol(HttpProtocol):
    """The protocol of chat and completions, and of Outrider's own routes."""

    end_of_stream = "data: [DONE]\n\n"

    def authenticate(self, guard: Guard, headers: Headers) -> None:
        guard.check(headers.get("authorization"))

    def error_body(self, error: RequestError, status: int, request_id: str) -> Json:
        return _error_body(error)

    def error_event(self, error: RequestError) -> Json | None:
        return _error_body(error)

    def event_head(self, event: Json) -> str:
        return "data: "

    def model_card(self, model: ServedModel, created: int) -> Json:
        card = {"id": model.name, "object": "model", "created": created, "owned_by": "outrider"}
        return card | {"max_model_len": model.max_model_len}

    def model_list(self, card: Json) -> Json:
        return {"object": "list", "data": [card]}


def _error_body(error: RequestError) -> Json:
    """Clients and gateways act on `type` and `code`, so both have OpenAI's values."""
    param = error.param if isinstance(error, InvalidRequestError) else None
    error_type = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": message_of(error), "type": error_type, "param": param, "code": error.code}}
