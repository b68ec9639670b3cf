"""The routes for operators: the status page, health, status, metrics and the speculation switch."""

from importlib import resources

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.openai.bodies import SpeculationSwitch
from outrider.api.http.receiving import parsed_body
from outrider.api.monitoring import exposition
from outrider.api.schema.base import Json
from outrider.errors import InvalidRequestError, UnavailableError
from outrider.wire.fields import all_fields

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'"
)


def operator_routes(slot: EngineSlot, guard: Guard) -> APIRouter:
    routes, page = APIRouter(), resources.files(__package__).joinpath("page.html").read_bytes()

    @routes.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @routes.get("/health")
    async def health() -> Json:
        if trouble := slot.get().coordinator.trouble:
            raise UnavailableError(trouble)
        problems = slot.get().coordinator.problems
        return {"status": "degraded", "problems": problems} if problems else {"status": "ok"}

    @routes.get("/status")
    async def status() -> Json:
        return all_fields(slot.get().status())

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(exposition(slot.get(), guard.refusals), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.post("/speculation")
    async def set_speculation(http: Request) -> Json:
        guard.check_operator(http.client.host if http.client else "")
        # A web page in a browser on this host would pass the loopback check too.
        if http.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise InvalidRequestError("another site's page may not make this call")
        async with parsed_body(http, slot.get(), SpeculationSwitch.parse) as (body, _):
            slot.get().coordinator.set_speculation(body.enabled)
        return {"enabled": body.enabled}

    return routes
