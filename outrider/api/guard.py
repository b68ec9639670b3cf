"""Request ids, API keys and the access log, for both HTTP and gRPC. No log line quotes a request."""

import ipaddress
import logging
import re
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from outrider.api.schema.base import loggable_path
from outrider.errors import AuthenticationError, InvalidRequestError, RequestError
from outrider.wire.transport import bears

log = logging.getLogger("outrider.requests")

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Guard:
    api_key: str | None = field(default=None, repr=False)
    certificate: Path | None = None  # with `key`, for TLS
    key: Path | None = None
    refusals: Counter[tuple[str, str]] = field(default_factory=Counter, compare=False)  # by code and top-level field

    def check(self, *authorizations: str | bytes | None, header: str = "Authorization: Bearer KEY") -> None:
        """Requires the API key in one of `authorizations`. The error tells the caller to send it as `header`."""
        if self.api_key and not any(bears(authorization, self.api_key) for authorization in authorizations):
            problem = "the API key is wrong" if any(authorizations) else "an API key is needed"
            raise AuthenticationError(f"{problem}: send it as '{header}'")

    def check_operator(self, peer: str) -> None:
        """An extra check, after `check`, for a call that changes the server for everyone."""
        if not self.api_key and not is_loopback(peer):
            raise AuthenticationError("a server without --api-key takes this call only from its own host")

    def record(self, call_id: str, route: str, outcome: object, started: float, error: RequestError | None) -> None:
        """Logs a call that has ended, and counts it if it was refused."""
        cause = ""
        if error:
            is_refusal = type(error) is not RequestError  # a plain `RequestError` is the server's own failure
            code = error.code or ("invalid_request" if is_refusal else "server_error")
            param = loggable_path(error.param or "") if isinstance(error, InvalidRequestError) else ""
            cause = f" code={code} field={param}" if param else f" code={code}"
            if is_refusal:
                self.refusals[code, param.partition(".")[0]] += 1
        log.info("%s %s %s %.3f s%s", call_id, route, outcome, time.monotonic() - started, cause)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def request_id(given: str | bytes | None) -> str:
    """Returns the caller's id if it is safe to put in a header and a log, and otherwise a new one."""
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
