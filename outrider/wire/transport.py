"""gRPC settings for every channel and server."""

import hmac
from dataclasses import dataclass, field

import grpc

from outrider.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
"""By default gRPC refuses messages above 4 MiB, and obeys `http_proxy` even on loopback."""

STATUS_CODES: dict[type[RequestError], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    RequestError: grpc.StatusCode.INTERNAL,
}


WORKER_TLS_NAME = "outrider-worker"


@dataclass(frozen=True)
class Access:
    """Where a worker listens, and whom it answers."""

    secret: str = field(repr=False)  # the deployment's
    tls: bool = False
    host: str = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    """How to call a worker."""

    address: str
    secret: str = field(repr=False)
    certificate: bytes = b""  # its own, in PEM, if it speaks TLS

    def channel(self, max_reply_bytes: int = -1) -> grpc.aio.Channel:
        if not self.certificate:
            return grpc.aio.insecure_channel(self.address, self._options(max_reply_bytes))
        credentials = grpc.ssl_channel_credentials(self.certificate)
        return grpc.aio.secure_channel(self.address, credentials, self._options(max_reply_bytes))

    def blocking_channel(self) -> grpc.Channel:
        if not self.certificate:
            return grpc.insecure_channel(self.address, self._options())
        return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(self.certificate), self._options())

    def _options(self, max_reply_bytes: int = -1) -> list[tuple[str, int | str]]:
        options: dict[str, int | str] = {**dict(CHANNEL_OPTIONS), "grpc.max_receive_message_length": max_reply_bytes}
        options["grpc.enable_retries"] = 0  # no call to a worker can be repeated, so none need be kept for that
        if self.certificate:
            options["grpc.ssl_target_name_override"] = WORKER_TLS_NAME
        return list(options.items())


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def bears(authorization: str | bytes | None, key: str) -> bool:
    scheme, _, given = str(authorization).partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def server_options(max_request_bytes: int = -1) -> list[tuple[str, int]]:
    """By default a second server would share a port without a word."""
    return [("grpc.max_receive_message_length", max_request_bytes), ("grpc.so_reuseport", 0)]
