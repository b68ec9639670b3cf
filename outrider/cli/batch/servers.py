"""Sending a batch's requests to a local engine or a running server. Both use the same HTTP routes."""

import asyncio
import contextlib
import gc
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from outrider.bench.load import api_base
from outrider.cli.batch.results import Result, make_result
from outrider.cli.batch.rows import Row
from outrider.config import EngineConfig
from outrider.errors import OutriderError, first_line

# Seconds between tries. After the last, a server that cannot be reached or answers 503 is given up.
RETRY_PAUSES = (0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 15, 15)

_SHORT_TIMEOUT = 10  # seconds; an answer may take any time
_BUSY, _UNAUTHORIZED = 429, 401
_UNAVAILABLE = (502, 503)


@dataclass
class LocalEngine:
    """An engine in this process, whose HTTP routes are called directly, without a port."""

    config: EngineConfig
    concurrency: int = 1  # `connect` raises it to what the engine runs at once, which depends on its hardware

    def models(self) -> list[str]:
        return [self.config.served_model_name or self.config.model]

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[httpx.AsyncClient]:
        from outrider.startup.launch import launch

        async with launch(self.config) as engine:
            from outrider.api.engine import EngineSlot
            from outrider.api.guard import Guard
            from outrider.api.http.app import create_app

            self.concurrency = engine.coordinator.concurrency(sequences=1)
            gc.freeze()  # makes full collections, which free finished requests, quick and frequent
            transport = httpx.ASGITransport(create_app(EngineSlot(engine), Guard()), raise_app_exceptions=False)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost/v1/", trust_env=False) as http:
                yield http


@dataclass(frozen=True)
class RunningServer:
    url: str
    api_key: str | None = field(repr=False)
    concurrency: int = EngineConfig.max_num_seqs

    def models(self) -> list[str]:
        try:
            with httpx.Client(**self._settings, timeout=_SHORT_TIMEOUT) as http:
                response = http.get("models")
            if response.is_error:
                raise OutriderError(f"{self.url} answered {response.status_code}: {_error_of(response)[1]}")
            first, *others = (str(model["id"]) for model in response.json()["data"])
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise OutriderError(
                f"cannot reach {self.url}: {first_line(error)}. Start a server, or give MODEL."
            ) from error
        except (ValueError, LookupError, TypeError) as error:
            raise OutriderError(f"{self.url} does not list its models as OpenAI's API does") from error
        return [first, *others]

    def connect(self) -> httpx.AsyncClient:
        timeout, limits = httpx.Timeout(None, connect=_SHORT_TIMEOUT), httpx.Limits(max_connections=None)
        return httpx.AsyncClient(**self._settings, timeout=timeout, limits=limits)

    @property
    def _settings(self) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {"base_url": api_base(self.url), "headers": headers, "trust_env": False}


async def answer(http: httpx.AsyncClient, row: Row) -> Result:
    """Sends the row, with retries. A failure of the row is a result; a failure of the server raises."""
    outages = iter(RETRY_PAUSES)
    queue_full = itertools.chain(RETRY_PAUSES[:3], itertools.repeat(1))  # retried for ever, since a queue drains
    while True:
        response = None
        try:
            response = await http.post(row.route, content=row.body, headers={"Content-Type": "application/json"})
            trouble = f"answers {response.status_code}"
        except httpx.HTTPError as error:
            trouble = f"cannot be reached ({first_line(error)})"
        if response is not None and response.status_code == _UNAUTHORIZED:
            raise OutriderError(f"the server refuses the API key: {_error_of(response)[1]}")
        if response is not None and response.status_code == _BUSY:
            await asyncio.sleep(next(queue_full))
        elif response is not None and response.status_code not in _UNAVAILABLE:
            return _result(row, response)
        elif (pause := next(outages, None)) is not None:
            await asyncio.sleep(pause)
        elif not await _is_healthy(http):
            raise OutriderError(f"the server {trouble}; run the same command again to resume")
        elif response is not None:
            return _result(row, response)
        else:
            return make_result(row, None, "connection_failed", f"for this request, the server {trouble}")


async def _is_healthy(http: httpx.AsyncClient) -> bool:
    try:
        return (await http.get(http.base_url.join("../health"), timeout=_SHORT_TIMEOUT)).is_success
    except httpx.HTTPError:
        return False


def _result(row: Row, response: httpx.Response) -> Result:
    try:
        body = response.json()
    except ValueError:
        body = None
    fields = {"status_code": response.status_code, "request_id": response.headers.get("x-request-id"), "body": body}
    if not response.is_success or not isinstance(body, dict):
        return make_result(row, fields, *_error_of(response))
    if body.get("timed_out") or any(choice.get("stop_reason") == "timeout" for choice in body.get("choices") or ()):
        return make_result(row, fields, "timeout", "it timed out before its answer was finished")
    return make_result(row, fields)


def _error_of(response: httpx.Response) -> tuple[str, str]:
    """Returns the code and the message of an error response."""
    try:
        error = response.json()["error"]
        return str(error.get("code") or error["type"]), str(error["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return "unexpected_reply", f"the reply is not in OpenAI's format: {response.status_code} {response.text[:200]}"
