"""gRPC settings for every channel and server."""

import grpc

from outrider.errors import InvalidRequestError, OverloadedError, RequestError, UnavailableError, UnknownModelError

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
"""By default gRPC refuses messages above 4 MiB, and obeys `http_proxy` even on loopback."""

STATUS_CODES: dict[type[RequestError], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    RequestError: grpc.StatusCode.INTERNAL,
}


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def server_options(max_request_bytes: int = -1) -> list[tuple[str, int]]:
    """By default a second server would share a port without a word."""
    return [("grpc.max_receive_message_length", max_request_bytes), ("grpc.so_reuseport", 0)]
