"""A worker in this process, behind real gRPC."""

import secrets

from outrider.wire.transport import Access
from outrider.workers.draft import DraftWorker
from outrider.workers.service import WorkerServer
from outrider.workers.target import TargetWorker


class Host:
    def __init__(self, worker: TargetWorker | DraftWorker) -> None:
        self.server = WorkerServer(worker, Access(secrets.token_hex(32)))
        self.endpoint = self.server.endpoint

    async def replace(self) -> None:
        raise SystemExit("a worker has failed")
