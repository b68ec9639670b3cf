"""What a round costs the coordinator: its process's CPU time, gRPC included, against workers that compute nothing."""

import argparse
import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from benchmarks.hosts import Host, in_a_process
from outrider.api.background import tune_interpreter
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.metrics import Metrics
from outrider.cluster.replica import Replica
from outrider.cluster.requests.request import Request
from outrider.cluster.scheduling.scheduler import Limits
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.cluster.speculation.remote_drafting import RemoteDrafting
from outrider.cluster.speculation.resident_drafting import ResidentDrafting
from outrider.cluster.worker_client import Deadlines, WorkerClient
from outrider.text.vocabulary import Vocabulary
from outrider.wire import worker_pb2 as wire
from outrider.wire import worker_pb2_grpc as services
from outrider.wire.transport import Endpoint, server_options
from outrider.wire.trees import FlatTree, Trees

VOCABULARY = Vocabulary([b"a", b"b", b"c"], frozenset(), frozenset())
HOMES = {False: "separate drafter", True: "resident head"}
DRAFT_LEN = 3
CHAIN = FlatTree.of(wire.Tree(tokens=[0] * DRAFT_LEN, parents=range(DRAFT_LEN)), [9] * DRAFT_LEN)


class StandIn:
    """Drafts a chain, and accepts all of it but the last token."""

    def Ping(self, request: wire.PingRequest, context: object) -> wire.PingReply:
        return wire.PingReply(progress=time.monotonic_ns())

    def Reset(self, request: wire.ResetRequest, context: object) -> wire.ResetReply:
        head = wire.ResetReply(pages=1 << 19, max_len=1 << 24, max_entries=1 << 24, features=wire.Features(layers=[1]))
        return wire.ResetReply(pages=1 << 19, max_len=1 << 24, resident_head=head)

    def LoadGrammar(self, request: wire.Grammar, context: object) -> wire.LoadGrammarReply:
        return wire.LoadGrammarReply()

    def ProposeStream(self, requests: Iterator[wire.ProposeRequest], context: object) -> Iterator[wire.ProposeReply]:
        for request in requests:
            reply = wire.ProposeReply(steps=DRAFT_LEN)
            for length in (min(task.max_len, DRAFT_LEN) for task in request.tasks):
                reply.proposals.add(tree=CHAIN.first(length).message(), bands=[9] * length, stored=max(0, length - 1))
            Trees.join([CHAIN] * len(request.steps.ids)).write(reply.trees)
            reply.stored.extend([DRAFT_LEN - 1] * len(request.steps.ids))
            yield reply

    def VerifyStream(self, requests: Iterator[wire.VerifyRequest], context: object) -> Iterator[wire.VerifyReply]:
        for request in requests:
            reply = wire.VerifyReply()
            if request.HasField("drafts"):
                Trees.join([*[FlatTree()] * len(request.tasks), *[CHAIN] * len(request.steps.ids)]).write(
                    reply.drafts.trees
                )
            for index, size in enumerate(request.trees.sizes or reply.drafts.trees.sizes):
                nodes, tokens = range(max(1, size)), [*[0] * (size - 1), 1]
                if index < len(request.tasks):
                    reply.verdicts.add(path=nodes[1:], tokens=tokens)
                else:
                    reply.steps.MergeFrom(wire.StepVerdicts(lengths=[len(tokens)], tokens=tokens, nodes=nodes))
            yield reply

    Propose = Verify = TakeStates = None  # the coordinator calls none of these


def serve() -> tuple[object, Endpoint]:
    server = grpc.server(ThreadPoolExecutor(4), options=server_options())
    worker: Any = StandIn()
    services.add_WorkerServicer_to_server(worker, server)
    services.add_TargetWorkerServicer_to_server(worker, server)
    services.add_DraftWorkerServicer_to_server(worker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, Endpoint(f"127.0.0.1:{port}", "unchecked")


async def measure(endpoint: Endpoint, batch: int, context: int, rounds: int, resident: bool) -> float:
    """In milliseconds, once every request is decoding with a draft in each round."""
    target, drafter = (WorkerClient(role, 0, Host(endpoint), Deadlines()) for role in ("target", "draft"))
    for client in (target, drafter):
        await client.connect()
    metrics, chunk = Metrics("stand-in"), batch * context
    pool = DraftPool([] if resident else [drafter], [target], DraftSettings(catch_up_chunk=chunk), len(VOCABULARY))
    drafting = ResidentDrafting(pool) if resident else RemoteDrafting(pool, metrics, target)
    replica = Replica(target, drafting, Limits(batch, chunk), metrics)
    coordinator = Coordinator([replica], pool, 0, VOCABULARY, metrics)
    for prompt in itertools.islice(_prompts(context), batch):
        coordinator.submit(Request(prompt, 1 << 20, wire.SequenceSettings(prompt_len=context), draft_len=DRAFT_LEN))
    tune_interpreter()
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
    print(f"{'ms a round':<32}", *(f"{f'batch {batch}':>10}" for batch in args.batches), sep="    ")
    with in_a_process(serve) as endpoint:
        for (resident, home), context in itertools.product(HOMES.items(), args.contexts):
            costs = [
                await measure(endpoint, n, context, max(args.rounds, 10 * args.rounds // n), resident)
                for n in args.batches
            ]
            print(f"{home:<18}{context:>7} tokens", *(f"{cost:>13.2f}" for cost in costs))


if __name__ == "__main__":
    asyncio.run(main())
