"""The errors that users see. Each message is one line that names the cause."""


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


class OverloadedError(RequestError):
    """The queue is full. Worth retrying."""


class UnavailableError(RequestError):
    """The server is loading, stopping or out of reach. Worth retrying."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
