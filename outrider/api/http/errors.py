"""The HTTP status, headers and message of an error, which are the same in every protocol."""

from outrider.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)

NOT_FOUND, THREAD_NOT_FOUND = "not_found", "thread_not_found"  # error codes
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


_STATUSES: dict[type[RequestError], int] = {
    InvalidRequestError: 400,
    AuthenticationError: 401,
    UnknownModelError: 404,
    OverloadedError: 429,
    RequestError: 500,
    UnavailableError: 503,
}


def status_of(error: RequestError) -> int:
    return 404 if error.code in (NOT_FOUND, THREAD_NOT_FOUND) else _STATUSES[type(error)]


def message_of(error: RequestError) -> str:
    return str(error).encode(errors="replace").decode()  # it may quote a lone surrogate from the request
