"""Reads and parses a request's body, within the limits on its size."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.api.body_size import BodySize, JsonMeter, parse_json
from outrider.api.engine import Engine
from outrider.api.listening import MAX_REQUEST_BYTES
from outrider.errors import InvalidRequestError, RequestError

T = TypeVar("T")

_IDLE_SECONDS = 60  # an upload that stalls for this long is dropped, to free its memory


@asynccontextmanager
async def parsed_body(
    http: Request, engine: Engine, parse: Callable[[Any], T], queues: bool = False
) -> AsyncIterator[tuple[T, int]]:
    """Yields the parsed body and its size, which counts against the memory limit until the block exits.

    `queues` says that the request will join the queue. It is then refused without parsing if the queue is full.
    """
    size = BodySize(engine.model.max_model_len)
    with engine.background.track_memory() as set_size:
        raw = await _read(http, size, set_size)
        set_size(size.parsed_bytes)
        if queues:
            engine.coordinator.check_room()
        yield await engine.background.run(size.parsed_bytes, lambda: parse(_decode(raw))), size.parsed_bytes


async def _read(http: Request, size: BodySize, set_size: Callable[[int], None]) -> bytearray:
    """Reads a refused body to its end, because most clients read no reply until they have sent it all."""
    raw, length, meter = bytearray(), 0, JsonMeter(size)
    refusal: RequestError | None = None
    parts = http.stream()
    try:
        while part := await asyncio.wait_for(anext(parts), _IDLE_SECONDS):  # the last is empty
            if (length := length + len(part)) > MAX_REQUEST_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB")
            if not refusal:
                try:
                    meter.add(part)
                    size.check()
                    set_size(length)
                    raw += part
                except RequestError as error:
                    refusal = error
                    raw.clear()
                    set_size(0)
    except TimeoutError:
        raise HTTPException(408, f"no more of the body came for {_IDLE_SECONDS} s") from None
    except ClientDisconnect:
        raise InvalidRequestError("the client left before it had sent the body") from None
    if refusal:
        raise refusal
    return raw


def _decode(raw: bytearray) -> Any:
    try:
        return parse_json(raw)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    finally:
        raw.clear()
