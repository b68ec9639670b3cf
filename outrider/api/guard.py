"""What both front ends do with every call: give it an id, check its key, and log it. No log line quotes a request."""

import ipaddress
import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from outrider.errors import AuthenticationError
from outrider.wire.transport import bears

log = logging.getLogger("outrider.requests")

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Guard:
    api_key: str | None = field(default=None, repr=False)
    certificate: Path | None = None  # with `key`, for TLS
    key: Path | None = None

    def check(self, authorization: str | bytes | None) -> None:
        if self.api_key and not bears(authorization, self.api_key):
            problem = "the API key is wrong" if authorization else "an API key is needed"
            raise AuthenticationError(f"{problem}: send it as 'Authorization: Bearer KEY'")

    def check_operator(self, peer: str) -> None:
        """For a call that changes the server for everyone, and has passed `check`."""
        if not self.api_key and not is_loopback(peer):
            raise AuthenticationError("a server without --api-key takes this call only from its own host")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def request_id(given: str | bytes | None) -> str:
    """The caller's own, if it is fit for a header and a log."""
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"


def log_call(call_id: str, route: str, outcome: object, started: float) -> None:
    log.info("%s %s %s %.3f s", call_id, route, outcome, time.monotonic() - started)
