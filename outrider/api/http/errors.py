"""An error's HTTP status, and its body in OpenAI's shape and with its codes, on which clients and gateways act."""

from typing import Any

from outrider.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)

NOT_FOUND, THREAD_NOT_FOUND = "not_found", "thread_not_found"  # errors' codes
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

_KINDS: dict[type[RequestError], tuple[int, str]] = {
    InvalidRequestError: (400, "invalid_request_error"),
    AuthenticationError: (401, "invalid_request_error"),
    UnknownModelError: (404, "invalid_request_error"),
    OverloadedError: (429, "rate_limit_error"),
    RequestError: (500, "server_error"),
    UnavailableError: (503, "server_error"),
}


def status_of(error: RequestError) -> int:
    return 404 if error.code in (NOT_FOUND, THREAD_NOT_FOUND) else _KINDS[type(error)][0]


def message_of(error: RequestError) -> str:
    return str(error).encode(errors="replace").decode()  # it may quote the request


def error_body(error: RequestError) -> dict[str, Any]:
    param = error.param if isinstance(error, InvalidRequestError) else None
    return {"error": {"message": message_of(error), "type": _KINDS[type(error)][1], "param": param, "code": error.code}}
