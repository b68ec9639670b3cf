"""The public gRPC service, with standard health checking and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from outrider.api.engine import EngineSlot
from outrider.api.listening import MAX_REQUEST_BYTES, listening_socket
from outrider.api.schema import Chat, Options, Text
from outrider.errors import InvalidRequestError, RequestError, StartupError
from outrider.wire import inference_pb2 as wire
from outrider.wire import inference_pb2_grpc
from outrider.wire.fields import all_fields
from outrider.wire.transport import STATUS_CODES, host_and_port, server_options

_SERVICE = wire.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_INTERVAL = 0.1  # seconds

Context = grpc.aio.ServicerContext[Any, Any]


def parse_request(request: wire.GenerateRequest) -> tuple[Chat | Text, Options]:
    fields = all_fields(request)
    messages, prompt, token_ids = (fields.pop(name) for name in ("messages", "prompt", "prompt_token_ids"))
    if bool(messages) + (prompt is not None) + bool(token_ids) != 1:
        raise InvalidRequestError("give exactly one of messages, prompt and prompt_token_ids", "prompt")
    source = Chat.parse({"messages": messages}) if messages else Text.parse({"prompt": token_ids or prompt})
    return source, Options.parse(fields)


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, slot: EngineSlot) -> None:
        self._slot = slot

    async def Generate(self, request: wire.GenerateRequest, context: Context) -> AsyncIterator[wire.GenerateResponse]:
        async with _status_on_error(context):
            generation = await self._slot.get().generate(*parse_request(request))
            context.add_done_callback(lambda _: generation.cancel())  # type: ignore[arg-type]
            async for response in generation:
                yield response

    async def Status(self, request: wire.StatusRequest, context: Context) -> wire.StatusResponse:
        async with _status_on_error(context):
            return self._slot.get().status()


@asynccontextmanager
async def _status_on_error(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(STATUS_CODES[type(error)], str(error)[:1000])  # it travels in a header


async def _report_health(slot: EngineSlot, servicer: Any) -> None:
    statuses, reported = health_pb2.HealthCheckResponse, None
    while True:
        if reported != slot.healthy:
            reported = slot.healthy
            for service in ("", _SERVICE):
                await servicer.set(service, statuses.SERVING if reported else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_INTERVAL)


@asynccontextmanager
async def serving_grpc(slot: EngineSlot, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port, which the system picks if it is 0."""
    with listening_socket(host, port, "--grpc-port") as probe:  # gRPC would not say why it cannot bind
        host = probe.getsockname()[0]
    server = grpc.aio.server(options=server_options(MAX_REQUEST_BYTES))
    health_servicer = health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(slot), server)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(host_and_port(host, port))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {host_and_port(host, port)} (--grpc-port)") from error
    reporter = asyncio.create_task(_report_health(slot, health_servicer))
    await server.start()
    try:
        yield port
    finally:
        reporter.cancel()
        await server.stop(grace=1)
