"""What a round costs the coordinator: its process's CPU time, gRPC included, against workers that compute nothing."""

import argparse
import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from benchmarks.hosts import Host, in_a_process
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.metrics import Metrics
from outrider.cluster.replica import Replica
from outrider.cluster.requests.request import Request
from outrider.cluster.scheduling.scheduler import Limits
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.drafting import Drafting
from outrider.cluster.worker_client import Deadlines, WorkerClient
from outrider.text.vocabulary import Vocabulary
from outrider.wire import worker_pb2 as wire
from outrider.wire import worker_pb2_grpc as services
from outrider.wire.transport import Endpoint, server_options

VOCABULARY = Vocabulary([b"a", b"b", b"c"], frozenset(), frozenset())
DRAFT_LEN = 3


class StandIn(services.WorkerServicer, services.TargetWorkerServicer, services.DraftWorkerServicer):
    """Drafts a chain, and accepts all of it but the last token."""

    def Ping(self, request: wire.PingRequest, context: object) -> wire.PingReply:
        return wire.PingReply(progress=time.monotonic_ns())

    def Reset(self, request: wire.ResetRequest, context: object) -> wire.ResetReply:
        return wire.ResetReply(pages=1 << 19, max_len=1 << 24)

    def LoadGrammar(self, request: wire.Grammar, context: object) -> wire.LoadGrammarReply:
        return wire.LoadGrammarReply()

    def Propose(self, request: wire.ProposeRequest, context: object) -> wire.ProposeReply:
        reply = wire.ProposeReply(steps=DRAFT_LEN)
        for length in (min(task.max_len, DRAFT_LEN) for task in request.tasks):
            tree = wire.Tree(tokens=[0] * length, parents=range(length))
            reply.proposals.add(tree=tree, bands=[9] * length, stored=max(0, length - 1))
        return reply

    def Verify(self, request: wire.VerifyRequest, context: object) -> wire.VerifyReply:
        reply = wire.VerifyReply()
        for path in (range(1, len(task.tree.tokens)) for task in request.tasks):
            reply.verdicts.add(path=path, tokens=[*[0] * len(path), 1])
        return reply


def serve() -> tuple[object, Endpoint]:
    server, worker = grpc.server(ThreadPoolExecutor(4), options=server_options()), StandIn()
    services.add_WorkerServicer_to_server(worker, server)
    services.add_TargetWorkerServicer_to_server(worker, server)
    services.add_DraftWorkerServicer_to_server(worker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, Endpoint(f"127.0.0.1:{port}", "unchecked")


async def measure(endpoint: Endpoint, batch: int, context: int, rounds: int) -> float:
    """In milliseconds, once every request is decoding with a draft in each round."""
    target, drafter = (WorkerClient(role, 0, Host(endpoint), Deadlines()) for role in ("target", "draft"))
    for client in (target, drafter):
        await client.connect()
    metrics, chunk = Metrics("stand-in"), batch * context
    pool = DraftPool([drafter], [target], DraftSettings(catch_up_chunk=chunk), len(VOCABULARY))
    replica = Replica(target, Drafting(pool, metrics), Limits(batch, chunk), metrics)
    coordinator = Coordinator([replica], pool, 0, VOCABULARY, metrics)
    for prompt in itertools.islice(_prompts(context), batch):
        coordinator.submit(Request(prompt, 1 << 20, wire.SequenceSettings(prompt_len=context), draft_len=DRAFT_LEN))
    running = asyncio.create_task(coordinator.run())

    async def after(count: int) -> tuple[float, int]:
        while metrics.speculation.rounds < count * batch:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return time.process_time(), metrics.speculation.rounds

    (started, first), (ended, last) = await after(5), await after(metrics.speculation.rounds // batch + rounds)
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    return 1000 * (ended - started) * batch / (last - first)


def _prompts(length: int) -> Iterator[tuple[int, ...]]:
    """No two share a page."""
    return ((*start, *[2] * (length - 16)) for start in itertools.product(range(3), repeat=16))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 16384])
    parser.add_argument("--rounds", type=int, default=200, help="at least")
    args = parser.parse_args()
    print("ms a round", *(f"{f'batch {batch}':>10}" for batch in args.batches), sep="    ")
    with in_a_process(serve) as endpoint:
        for context in args.contexts:
            costs = [await measure(endpoint, n, context, max(args.rounds, 10 * args.rounds // n)) for n in args.batches]
            print(f"{context:>6} tokens", *(f"{cost:>10.2f}   " for cost in costs))


if __name__ == "__main__":
    asyncio.run(main())
