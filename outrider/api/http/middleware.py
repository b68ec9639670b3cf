"""The guard, around every HTTP route."""

import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.api.guard import Guard, log_call, request_id
from outrider.api.http.errors import error_response
from outrider.errors import AuthenticationError

_OPEN = frozenset({"/", "/health", "/metrics"})  # for browsers, probes and scrapers, none of which brings a key
_POLLED = _OPEN | {"/status"}


class Guarded:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started, status = Headers(scope=scope), time.monotonic(), 500
        call_id = scope.setdefault("state", {})["request_id"] = request_id(headers.get("x-request-id"))

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Request-Id"], status = call_id, message["status"]
            await send(message)

        app = self._app
        try:
            if scope["path"] not in _OPEN:
                self._guard.check(headers.get("authorization"))
        except AuthenticationError as error:
            app = error_response(error)
        try:
            await app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _POLLED or status == 401:
                route = getattr(scope.get("route"), "path", "-")  # the pattern, since a path may hold anything
                log_call(call_id, f"{scope.get('method')} {route}", scope["state"].get("outcome", status), started)
