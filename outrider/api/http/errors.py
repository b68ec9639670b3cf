"""Errors in OpenAI's shape and with its codes, on which clients and gateways act."""

from typing import Any

from fastapi.responses import JSONResponse

from outrider.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)

_KINDS: dict[type[RequestError], tuple[int, str, str | None]] = {
    InvalidRequestError: (400, "invalid_request_error", None),
    AuthenticationError: (401, "invalid_request_error", "invalid_api_key"),
    UnknownModelError: (404, "invalid_request_error", "model_not_found"),
    OverloadedError: (429, "rate_limit_error", "rate_limit_exceeded"),
    RequestError: (500, "server_error", None),
    UnavailableError: (503, "server_error", "service_unavailable"),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_body(error: RequestError) -> dict[str, Any]:
    _, kind, code = _KINDS[type(error)]
    param = None
    if isinstance(error, InvalidRequestError):
        param, code = error.param, error.code
    message = str(error).encode(errors="replace").decode()  # it may quote the request
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError, status: int | None = None) -> JSONResponse:
    status = status or _KINDS[type(error)][0]
    return JSONResponse(error_body(error), status, _HEADERS.get(status))
