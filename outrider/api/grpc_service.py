"""The public gRPC service, with standard health checking and reflection."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard, log_call, request_id
from outrider.api.listening import MAX_REQUEST_BYTES, listening_socket
from outrider.api.messages import parse_request
from outrider.errors import RequestError, StartupError
from outrider.wire import inference_pb2 as wire
from outrider.wire import inference_pb2_grpc
from outrider.wire.transport import STATUS_CODES, host_and_port, server_options

_SERVICE = wire.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_INTERVAL = 0.1  # seconds

Context = grpc.aio.ServicerContext[Any, Any]


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, slot: EngineSlot, guard: Guard) -> None:
        self._slot, self._guard = slot, guard

    async def Generate(self, request: wire.GenerateRequest, context: Context) -> AsyncIterator[wire.GenerateResponse]:
        async with self._guarded("Generate", context) as call_id:
            source, options = await asyncio.to_thread(parse_request, request)
            generation = await self._slot.get().generate(source, options, request_id=call_id)
            context.add_done_callback(lambda _: generation.cancel())  # type: ignore[arg-type]
            await context.send_initial_metadata([("x-request-id", call_id)])  # no sooner: it rules out a client's retry
            async for response in generation:
                yield response

    async def Status(self, request: wire.StatusRequest, context: Context) -> wire.StatusResponse:
        async with self._guarded("Status", context):
            return self._slot.get().status()

    async def Tokenize(self, request: wire.TokenizeRequest, context: Context) -> wire.TokenizeResponse:
        async with self._guarded("Tokenize", context):
            model = self._slot.get().model
            return wire.TokenizeResponse(
                tokens=await asyncio.to_thread(lambda: model.tokenize(parse_request(request)[0]))
            )

    async def Detokenize(self, request: wire.DetokenizeRequest, context: Context) -> wire.DetokenizeResponse:
        async with self._guarded("Detokenize", context):
            text = await asyncio.to_thread(self._slot.get().model.detokenize, list(request.tokens))
            return wire.DetokenizeResponse(prompt=text)

    async def SetSpeculation(self, request: wire.SpeculationSwitch, context: Context) -> wire.SpeculationSwitch:
        async with self._guarded("SetSpeculation", context):
            peer = unquote(context.peer()).partition(":")[2]  # as in ipv6:[::1]:5000
            self._guard.check_operator(peer.rpartition(":")[0].strip("[]"))
            self._slot.get().coordinator.set_speculation(request.enabled)
            return request

    @asynccontextmanager
    async def _guarded(self, method: str, context: Context) -> AsyncIterator[str]:
        """Yields the call's id, and turns our errors into statuses."""
        metadata: dict[str, str | bytes] = dict(iter(context.invocation_metadata() or ()))
        call_id, started, outcome = request_id(metadata.get("x-request-id")), time.monotonic(), "CANCELLED"
        try:
            context.set_trailing_metadata([("x-request-id", call_id)])
            self._guard.check(metadata.get("authorization"))
            yield call_id
            outcome = "OK"
        except RequestError as error:
            code, details = STATUS_CODES[type(error)], str(error)[:600].encode(errors="replace").decode()  # a header
            outcome = code.name
            await context.abort(code, details)
        except Exception:
            outcome = "UNKNOWN"
            raise
        finally:
            if method != "Status" or outcome == "UNAUTHENTICATED":
                log_call(call_id, f"gRPC {method}", outcome, started)


async def _report_health(slot: EngineSlot, servicer: Any) -> None:
    statuses, reported = health_pb2.HealthCheckResponse, None
    while True:
        if reported != slot.healthy:
            reported = slot.healthy
            for service in ("", _SERVICE):
                await servicer.set(service, statuses.SERVING if reported else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_INTERVAL)


@asynccontextmanager
async def serving_grpc(slot: EngineSlot, guard: Guard, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port, which the system picks if it is 0."""
    with listening_socket(host, port, "--grpc-port") as probe:  # gRPC would not say why it cannot bind
        host = probe.getsockname()[0]
    server = grpc.aio.server(options=server_options(MAX_REQUEST_BYTES))
    health_servicer = health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(slot, guard), server)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        if guard.certificate and guard.key:
            credentials = grpc.ssl_server_credentials([(guard.key.read_bytes(), guard.certificate.read_bytes())])
            port = server.add_secure_port(host_and_port(host, port), credentials)
        else:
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
