"""The errors that users see. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable

INTERNAL_ERROR = "the server failed, through no fault of the request; its log has the cause"


class OutriderError(Exception):
    pass


class StartupError(OutriderError):
    """The server cannot start as configured."""


class RequestError(OutriderError):
    """A request failed. No other request is affected."""


class InvalidRequestError(RequestError):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class UnknownModelError(RequestError):
    pass


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""


class OverloadedError(RequestError):
    """The queue is full. Worth retrying."""


class UnavailableError(RequestError):
    """The server is loading, stopping or out of reach. Worth retrying."""


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0)[0]


def unknown_key(name: str, known: Iterable[str], within: str = "") -> str:
    return f"{within}{name} is not a known key; the nearest is {within}{nearest(name, known)}"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
