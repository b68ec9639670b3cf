"""Serving a worker over gRPC."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from outrider.errors import first_line
from outrider.kernels import transfer
from outrider.wire import worker_pb2 as wire
from outrider.wire import worker_pb2_grpc as services
from outrider.wire.transport import Access, Endpoint, bears, host_and_port, server_options
from outrider.workers.draft import DraftWorker
from outrider.workers.runtime.certificates import self_signed
from outrider.workers.runtime.pipelining import pipelined
from outrider.workers.runtime.resources import hardware_name
from outrider.workers.runtime.target_links import TargetLinks
from outrider.workers.sequences import StaleCallError
from outrider.workers.target import TargetWorker

log = logging.getLogger(__name__)


class _SecretCheck(grpc.ServerInterceptor):
    """Refuses a call without the deployment's secret, before its message is read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if bears(dict(details.invocation_metadata).get("authorization"), self._secret):
            return continuation(details)
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "the deployment's secret is needed")
        )


class WorkerServer(services.WorkerServicer, services.TargetWorkerServicer, services.DraftWorkerServicer):
    def __init__(self, worker: TargetWorker | DraftWorker, access: Access, core_share: float = 1.0) -> None:
        """`core_share` is how much of the host's cores its threads occupy."""
        self._worker, self._core_share = worker, core_share
        self._call_lock = threading.Lock()
        self._targets = TargetLinks(access.secret)
        # Threads for a stream of calls, for a reset that waits behind it, for grammars that are loading, for heads that
        # take hidden states, and for pings meanwhile.
        self._server = grpc.server(
            ThreadPoolExecutor(16), interceptors=[_SecretCheck(access.secret)], options=server_options()
        )
        services.add_WorkerServicer_to_server(self, self._server)
        if isinstance(worker, TargetWorker):
            services.add_TargetWorkerServicer_to_server(self, self._server)
        else:
            worker.take_states = self._targets.take_states
            services.add_DraftWorkerServicer_to_server(self, self._server)
        any_port, certificate = host_and_port(access.host, 0), b""
        if access.tls:
            key, certificate = self_signed()
            port = self._server.add_secure_port(any_port, grpc.ssl_server_credentials([(key, certificate)]))
        else:
            port = self._server.add_insecure_port(any_port)
        self.endpoint = Endpoint(host_and_port(access.host, port), access.secret, certificate)
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=None).wait()
        self._targets.close()

    def Ping(self, request: wire.PingRequest, context: grpc.ServicerContext) -> wire.PingReply:
        return wire.PingReply(progress=self._worker.progress)

    def Reset(self, request: wire.ResetRequest, context: grpc.ServicerContext) -> wire.ResetReply:
        with self._exclusive_call(context):
            transfer.wait(self._worker.pipeline.kernels.device)  # raises if the GPU has failed for good
            self._worker.reset(request.epoch)
        reply, kernels = self._worker.describe(), self._worker.pipeline.kernels
        reply.pid, reply.node = os.getpid(), socket.gethostname()
        reply.device, reply.kernels = str(kernels.device), reply.kernels or kernels.name
        reply.hardware, reply.queues_work = hardware_name(kernels.device), kernels.queues_work
        reply.hardware_share = self._core_share if kernels.device.type == "cpu" else 1
        reply.warnings.extend(kernels.warnings)
        return reply

    def LoadGrammar(self, request: wire.Grammar, context: grpc.ServicerContext) -> wire.LoadGrammarReply:
        self._worker.pipeline.matchers.load(request)
        return wire.LoadGrammarReply()

    def Verify(self, request: wire.VerifyRequest, context: grpc.ServicerContext) -> wire.VerifyReply:
        assert isinstance(self._worker, TargetWorker)
        with self._exclusive_call(context):
            return self._worker.verify(request)

    def Propose(self, request: wire.ProposeRequest, context: grpc.ServicerContext) -> wire.ProposeReply:
        assert isinstance(self._worker, DraftWorker)
        with self._exclusive_call(context):
            return self._worker.propose(request)

    def VerifyStream(
        self, requests: Iterator[wire.VerifyRequest], context: grpc.ServicerContext
    ) -> Iterator[wire.VerifyReply]:
        assert isinstance(self._worker, TargetWorker)
        if not self._worker.pipeline.kernels.queues_work:
            return (self.Verify(request, context) for request in requests)
        return self._pipelined(self._worker, requests, context)

    def _pipelined(
        self, worker: TargetWorker, requests: Iterator[wire.VerifyRequest], context: grpc.ServicerContext
    ) -> Iterator[wire.VerifyReply]:
        def verify(request: wire.VerifyRequest, on_queued: Callable[[], None]) -> wire.VerifyReply:
            with self._call_lock:
                worker.on_queued = on_queued
                return worker.verify(request)

        with _statuses(context):
            yield from pipelined(requests, verify)

    def ProposeStream(
        self, requests: Iterator[wire.ProposeRequest], context: grpc.ServicerContext
    ) -> Iterator[wire.ProposeReply]:
        return (self.Propose(request, context) for request in requests)

    def TakeStates(self, request: wire.TakeStatesRequest, context: grpc.ServicerContext) -> wire.TakeStatesReply:
        assert isinstance(self._worker, TargetWorker)
        return self._worker.kept_states.take(request)

    @contextmanager
    def _exclusive_call(self, context: grpc.ServicerContext) -> Iterator[None]:
        """Lets one call use the worker at a time, and turns its exceptions into gRPC statuses."""
        with _statuses(context), self._call_lock:
            yield


@contextmanager
def _statuses(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except StaleCallError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except Exception as error:
        log.exception("a call failed")
        context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {first_line(error)}")
