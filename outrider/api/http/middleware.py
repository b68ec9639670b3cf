"""The middleware that gives every HTTP request an id, checks its API key and logs it."""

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

_PUBLIC_PATHS = frozenset({"/", "/health", "/metrics"})  # browsers, probes and scrapers send no key
_UNLOGGED_PATHS = _PUBLIC_PATHS | {"/status"}


class GuardMiddleware:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        started = time.monotonic()
        status = 500  # unless a response starts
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
            if scope["path"] not in _PUBLIC_PATHS:
                protocol.authenticate(self._guard, headers)
        except AuthenticationError as error:
            app = error_response(scope, error)
        try:
            await app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _UNLOGGED_PATHS or status == 401:
                pattern = getattr(scope.get("route"), "path", "-")  # not the path itself, which may hold a user's text
                route = f"{scope.get('method')} {pattern}"
                self._guard.record(call_id, route, state.get("outcome", status), started, state.pop("error", None))


def error_response(scope: Scope, error: RequestError, status: int | None = None) -> JSONResponse:
    """Returns the error in the format of the request's protocol."""
    state, status = scope["state"], status or status_of(error)
    state["error"] = error  # for the log
    body = state["protocol"].error_body(error, status, state["request_id"])
    return JSONResponse(body, status, ERROR_HEADERS.get(status))


def _protocol_of(path: str, headers: Headers) -> HttpProtocol:
    """Both OpenAI and Anthropic have /v1/models, so a header decides there."""
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in headers):
        return AnthropicProtocol()
    return ResponsesProtocol() if path.startswith("/v1/responses") else OpenAIProtocol()
