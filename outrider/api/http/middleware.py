"""The guard, around every HTTP route."""

import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.api.guard import Guard, request_id
from outrider.api.http.anthropic.protocol import AnthropicProtocol
from outrider.api.http.errors import ERROR_HEADERS, status_of
from outrider.api.http.openai.protocol import OpenAIProtocol
from outrider.api.http.protocol import HttpProtocol
from outrider.api.http.responses.protocol import ResponsesProtocol
from outrider.errors import AuthenticationError, RequestError

_OPEN = frozenset({"/", "/health", "/metrics"})  # for browsers, probes and scrapers, none of which brings a key
_POLLED = _OPEN | {"/status"}


class GuardMiddleware:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, state, started, status = Headers(scope=scope), scope.setdefault("state", {}), time.monotonic(), 500
        call_id = state["request_id"] = request_id(headers.get("x-request-id"))
        protocol = state["protocol"] = _protocol_of(scope["path"], headers)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(protocol.id_headers, call_id))
            await send(message)

        app = self._app
        try:
            if scope["path"] not in _OPEN:
                protocol.authenticate(self._guard, headers)
        except AuthenticationError as error:
            app = error_response(scope, error)
        try:
            await app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _POLLED or status == 401:
                pattern = getattr(scope.get("route"), "path", "-")  # and not the path, which may hold anything
                route = f"{scope.get('method')} {pattern}"
                self._guard.record(call_id, route, state.get("outcome", status), started, state.pop("error", None))


def error_response(scope: Scope, error: RequestError, status: int | None = None) -> JSONResponse:
    """The error in the shape of the call's protocol."""
    state, status = scope["state"], status or status_of(error)
    state["error"] = error  # for the log
    body = state["protocol"].error_body(error, status, state["request_id"])
    return JSONResponse(body, status, ERROR_HEADERS.get(status))


def _protocol_of(path: str, headers: Headers) -> HttpProtocol:
    """Both OpenAI and Anthropic have /v1/models."""
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in headers):
        return AnthropicProtocol()
    return ResponsesProtocol() if path.startswith("/v1/responses") else OpenAIProtocol()
