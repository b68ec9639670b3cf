"""The public gRPC service, with standard health checking and reflection."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from outrider.api.body_size import BodySize, measure_message
from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard, request_id
from outrider.api.listening import MAX_REQUEST_BYTES, Listener, listening_socket
from outrider.api.messages import parse_request
from outrider.errors import INTERNAL_ERROR, InvalidRequestError, RequestError, StartupError
from outrider.wire import inference_pb2 as wire
from outrider.wire.transport import STATUS_CODES, host_and_port, server_options

log = logging.getLogger(__name__)

_SERVICE = wire.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_INTERVAL = 0.1  # seconds
_DRAIN_GRACE = 1e7  # seconds of grace while draining; a later `stop` cuts it short

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)
T = TypeVar("T")


class InferenceService:
    def __init__(self, slot: EngineSlot, guard: Guard) -> None:
        self._slot, self._guard = slot, guard

    def handler(self) -> grpc.GenericRpcHandler:
        """Methods with large messages take and return bytes, because gRPC would convert them on the event loop."""
        unary = grpc.unary_unary_rpc_method_handler
        switch = wire.SpeculationSwitch
        methods: dict[str, Any] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self.Generate),
            "Tokenize": unary(self.Tokenize),
            "Detokenize": unary(self.Detokenize),
            "Status": unary(self.Status, wire.StatusRequest.FromString, wire.StatusResponse.SerializeToString),
            "SetSpeculation": unary(self.SetSpeculation, switch.FromString, switch.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(_SERVICE, methods)

    async def Generate(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        async with self._guarded("Generate", context) as call_id:
            engine = self._slot.get()
            engine.coordinator.check_room()
            async with self._parsed(request, wire.GenerateRequest, parse_request) as ((source, options), size):
                generation = await engine.generate(source, options, request_id=call_id, size=size)
            context.add_done_callback(lambda _: generation.cancel())  # type: ignore[arg-type]
            # Metadata is sent only now, because a client cannot retry a call once it has received any.
            await context.send_initial_metadata([("x-request-id", call_id)])
            async for update in generation.updates():
                message = bytearray(update.response().SerializeToString())
                for piece in generation.details(update):
                    message += piece.SerializeToString()  # concatenating serialised messages merges them
                    await generation.pacer.step()
                yield bytes(message)

    async def Status(self, request: wire.StatusRequest, context: Context) -> wire.StatusResponse:
        async with self._guarded("Status", context):
            return self._slot.get().status()

    async def Tokenize(self, request: bytes, context: Context) -> bytes:
        def answer(message: wire.TokenizeRequest) -> bytes:
            tokens = self._slot.get().model.tokenize(parse_request(message)[0])
            return wire.TokenizeResponse(tokens=tokens).SerializeToString()

        async with (
            self._guarded("Tokenize", context),
            self._parsed(request, wire.TokenizeRequest, answer) as (reply, _),
        ):
            return reply

    async def Detokenize(self, request: bytes, context: Context) -> bytes:
        def answer(message: wire.DetokenizeRequest) -> bytes:
            text = self._slot.get().model.detokenize(list(message.tokens))
            return wire.DetokenizeResponse(prompt=text).SerializeToString()

        async with (
            self._guarded("Detokenize", context),
            self._parsed(request, wire.DetokenizeRequest, answer) as (reply, _),
        ):
            return reply

    async def SetSpeculation(self, request: wire.SpeculationSwitch, context: Context) -> wire.SpeculationSwitch:
        async with self._guarded("SetSpeculation", context):
            peer = unquote(context.peer()).partition(":")[2]  # as in ipv6:[::1]:5000
            self._guard.check_operator(peer.rpartition(":")[0].strip("[]"))
            self._slot.get().coordinator.set_speculation(request.enabled)
            return request

    @asynccontextmanager
    async def _parsed(self, data: bytes, kind: type[M], parse: Callable[[M], T]) -> AsyncIterator[tuple[T, int]]:
        """Yields the parsed request and its size, which counts against the memory limit until the block exits."""
        engine = self._slot.get()
        size = BodySize(engine.model.max_model_len)

        def decode() -> T:
            try:
                return parse(kind.FromString(data))
            except DecodeError as error:
                raise InvalidRequestError(f"the request is not a valid protobuf message: {error}") from None

        with engine.background.track_memory() as set_size:
            set_size(len(data))
            await engine.background.run(len(data), measure_message, memoryview(data), kind.DESCRIPTOR, size)
            size.check()
            set_size(size.parsed_bytes)
            yield await engine.background.run(size.parsed_bytes, decode), size.parsed_bytes

    @asynccontextmanager
    async def _guarded(self, method: str, context: Context) -> AsyncIterator[str]:
        """Authenticates and logs a call, and turns our errors into gRPC statuses. Yields the call's id."""
        metadata: dict[str, str | bytes] = dict(iter(context.invocation_metadata() or ()))
        call_id, started, outcome = request_id(metadata.get("x-request-id")), time.monotonic(), "CANCELLED"
        failure = None
        try:
            context.set_trailing_metadata([("x-request-id", call_id)])
            self._guard.check(metadata.get("authorization"))
            yield call_id
            outcome = "OK"
        except RequestError as error:
            code = STATUS_CODES[type(error)]
            details = str(error)[:600].encode(errors="replace").decode()  # short and valid, since it goes in a header
            outcome, failure = code.name, error
            await context.abort(code, details)
        except Exception:
            log.exception("%s failed", call_id)
            outcome = "INTERNAL"
            await context.abort(grpc.StatusCode.INTERNAL, INTERNAL_ERROR)
        finally:
            if method != "Status" or outcome == "UNAUTHENTICATED":
                self._guard.record(call_id, f"gRPC {method}", outcome, started, failure)


async def _report_health(slot: EngineSlot, servicer: Any) -> None:
    statuses, reported = health_pb2.HealthCheckResponse, None
    while True:
        if reported != slot.healthy:
            reported = slot.healthy
            for service in ("", _SERVICE):
                await servicer.set(service, statuses.SERVING if reported else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_INTERVAL)


@asynccontextmanager
async def serving_grpc(slot: EngineSlot, guard: Guard, host: str, port: int) -> AsyncIterator[Listener]:
    """Serves gRPC until the block exits. The system picks the port if `port` is 0."""
    with listening_socket(host, port, "--grpc-port") as probe:  # gRPC does not report why it cannot bind
        host = probe.getsockname()[0]
    server = grpc.aio.server(options=server_options(MAX_REQUEST_BYTES))
    health_servicer = health.aio.HealthServicer()
    server.add_generic_rpc_handlers([InferenceService(slot, guard).handler()])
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

    async def drain() -> None:
        await health_servicer.enter_graceful_shutdown()
        await asyncio.shield(server.stop(grace=_DRAIN_GRACE))

    try:
        yield Listener(host, port, drain)
    finally:
        reporter.cancel()
        await server.stop(grace=1)
