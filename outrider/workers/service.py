"""Serving a worker over gRPC."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from outrider.errors import first_line
from outrider.wire import worker_pb2 as wire
from outrider.wire import worker_pb2_grpc as services
from outrider.wire.transport import host_and_port, server_options
from outrider.workers.draft import DraftWorker
from outrider.workers.sequences import StaleCallError
from outrider.workers.target import TargetWorker

log = logging.getLogger(__name__)


class WorkerServer(services.WorkerServicer, services.TargetWorkerServicer, services.DraftWorkerServicer):
    def __init__(self, worker: TargetWorker | DraftWorker, host: str = "127.0.0.1") -> None:
        self._worker = worker
        self._one_call = threading.Lock()
        # Threads for a call, for a reset that waits behind it, and for pings meanwhile.
        self._server = grpc.server(ThreadPoolExecutor(4), options=server_options())
        services.add_WorkerServicer_to_server(self, self._server)
        if isinstance(worker, TargetWorker):
            services.add_TargetWorkerServicer_to_server(self, self._server)
        else:
            services.add_DraftWorkerServicer_to_server(self, self._server)
        self.address = host_and_port(host, self._server.add_insecure_port(host_and_port(host, 0)))
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=None).wait()

    def Ping(self, request: wire.PingRequest, context: grpc.ServicerContext) -> wire.PingReply:
        return wire.PingReply(progress=self._worker.progress)

    def Reset(self, request: wire.ResetRequest, context: grpc.ServicerContext) -> wire.ResetReply:
        with self._turn(context):
            self._worker.sequences.reset(request.epoch)
        reply, kernels = self._worker.describe(), self._worker.pipeline.kernels
        reply.pid, reply.node = os.getpid(), socket.gethostname()
        reply.device, reply.kernels = str(kernels.device), reply.kernels or kernels.name
        reply.warnings.extend(kernels.warnings)
        return reply

    def Verify(self, request: wire.VerifyRequest, context: grpc.ServicerContext) -> wire.VerifyReply:
        assert isinstance(self._worker, TargetWorker)
        with self._turn(context):
            return self._worker.verify(request)

    def Propose(self, request: wire.ProposeRequest, context: grpc.ServicerContext) -> wire.ProposeReply:
        assert isinstance(self._worker, DraftWorker)
        with self._turn(context):
            return self._worker.propose(request)

    @contextmanager
    def _turn(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            with self._one_call:
                yield
        except StaleCallError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except Exception as error:
            log.exception("a call failed")
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {first_line(error)}")
