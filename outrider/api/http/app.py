"""The HTTP application: all the routes, and the handlers that turn exceptions into error responses."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.api.body_size import TOO_LARGE
from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.anthropic.routes import messages_routes
from outrider.api.http.errors import NOT_FOUND
from outrider.api.http.middleware import GuardMiddleware, error_response
from outrider.api.http.model_routes import model_routes
from outrider.api.http.openai.routes import openai_routes
from outrider.api.http.operations import operator_routes
from outrider.api.http.responses.routes import responses_routes
from outrider.errors import INTERNAL_ERROR, InvalidRequestError, RequestError
from outrider.version import __version__

_CODES = {404: NOT_FOUND, 413: TOO_LARGE}


def create_app(slot: EngineSlot, guard: Guard) -> GuardMiddleware:
    app = FastAPI(title="Outrider", version=__version__, openapi_url=None)
    app.include_router(operator_routes(slot, guard))
    app.include_router(responses_routes(slot))
    app.include_router(messages_routes(slot))
    app.include_router(openai_routes(slot))
    app.include_router(model_routes(slot))

    @app.exception_handler(RequestError)
    async def on_request_error(http: Request, error: RequestError) -> Response:
        return error_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def on_http_error(http: Request, error: HTTPException) -> Response:
        message = f"{http.method} {http.url.path}: {error.detail}"
        return error_response(
            http.scope, InvalidRequestError(message, code=_CODES.get(error.status_code)), error.status_code
        )

    @app.exception_handler(Exception)
    async def on_crash(http: Request, error: Exception) -> Response:
        """Sends a 500. The server then logs the traceback."""
        return error_response(http.scope, RequestError(INTERNAL_ERROR))

    return GuardMiddleware(app, guard)  # outermost, so that the response to a crash has a request id too
