"""A draft head's own connections to the targets, from which it takes hidden states."""

import logging
import time
from dataclasses import dataclass

import grpc

from outrider.wire.transport import Endpoint, bearer
from outrider.wire.worker_pb2 import StateSource, TakeStatesReply, TakeStatesRequest
from outrider.wire.worker_pb2_grpc import TargetWorkerStub

log = logging.getLogger(__name__)

_SECONDS = 5
_IDLE_SECONDS = 60


@dataclass
class _Link:
    channel: grpc.Channel
    stub: TargetWorkerStub
    last_used: float = 0.0


class TargetLinks:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._links: dict[tuple[str, bytes], _Link] = {}

    def take_states(self, source: StateSource, request: TakeStatesRequest) -> TakeStatesReply:
        """A target that does not answer costs only these drafts. The coordinator deals with its failure."""
        key = source.address, source.certificate
        if key not in self._links:
            self._close_idle()  # a new address often means that a target has been replaced
            channel = Endpoint(source.address, self._secret, source.certificate).blocking_channel()
            self._links[key] = _Link(channel, TargetWorkerStub(channel))
        link = self._links[key]
        link.last_used = time.monotonic()
        try:
            reply: TakeStatesReply = link.stub.TakeStates(request, timeout=_SECONDS, metadata=bearer(self._secret))
        except grpc.RpcError as error:
            log.warning("cannot take hidden states from the target at %s: %s", source.address, error.code().name)
            self._links.pop(key).channel.close()
            return TakeStatesReply()
        return reply

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].channel.close()

    def _close_idle(self) -> None:
        for key, link in list(self._links.items()):
            if time.monotonic() - link.last_used > _IDLE_SECONDS:
                self._links.pop(key).channel.close()
