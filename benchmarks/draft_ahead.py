"""Draft-ahead against taking turns, with a core for each worker and a slow link to the drafter."""

import argparse
import asyncio
import contextlib
import os
from dataclasses import replace
from pathlib import Path

from benchmarks.hosts import Host, access, in_a_process
from outrider.api.engine import Engine
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, Message
from outrider.bench.prompts import BUILT_IN, read_prompts
from outrider.cluster.worker_client import Deadlines
from outrider.config import EngineConfig
from outrider.results import Completion
from outrider.startup.model_setup import ModelSetup
from outrider.startup.wiring import coordinate
from outrider.wire.transport import Endpoint
from outrider.workers.assembly import WorkerConfig
from outrider.workers.runtime.process import WorkerProcess

PAGES = 256


def serve(config: WorkerConfig, core: int) -> tuple[object, Endpoint]:
    os.sched_setaffinity(0, {core})
    process = WorkerProcess(config, gpu=False, processes_on_host=1)
    endpoint = process.serve(PAGES, 0, "", access())
    assert endpoint
    return process, endpoint


async def slow_link(endpoint: Endpoint, round_trip: float) -> Endpoint:
    """A relay that holds all that passes for half the round trip, each way."""
    loop, (host, port) = asyncio.get_running_loop(), endpoint.address.split(":")

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(1 << 20):
            loop.call_later(round_trip / 2, writer.write, data)

    async def relay(near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, port)
        with contextlib.suppress(asyncio.CancelledError):  # at exit
            await asyncio.gather(carry(near_reader, far_writer), carry(far_reader, near_writer))

    server = await asyncio.start_server(relay, host, 0)
    return replace(endpoint, address=f"{host}:{server.sockets[0].getsockname()[1]}")


async def compare(engine: Engine, texts: list[str], options: RequestOptions) -> None:
    """Each prompt is answered both ways, in alternating order."""
    pool = engine.coordinator.drafters
    runs: dict[bool, list[Completion]] = {False: [], True: []}
    for index, text in enumerate(texts):
        for ahead in (False, True) if index % 2 else (True, False):
            pool.settings = replace(pool.settings, ahead=ahead)
            runs[ahead].append(await engine.complete(Chat(messages=[Message(role="user", content=text)]), options))
    if [c.token_ids for c in runs[False]] != [c.token_ids for c in runs[True]]:
        raise SystemExit("the tokens differ")
    in_turn, made_ahead = (
        sum(len(c.token_ids) - 1 for c in run) / sum(c.timings.decode for c in run) for run in runs.values()
    )
    rounds = sum(c.speculation.rounds for c in runs[True])
    print(f"taking turns  {in_turn:.1f} tokens/s")
    print(f"draft-ahead   {made_ahead:.1f} tokens/s, {made_ahead / in_turn:.2f} times as fast, with the same tokens")
    print(f"hit rate      {engine.status().draft_ahead.hits / rounds:.0%} of {rounds} rounds")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", default=BUILT_IN)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-len", type=int, default=3, help="0 leaves it to the server")
    parser.add_argument("--round-trip-ms", type=float, default=10)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--limit", type=int, default=12)
    args = parser.parse_args()

    setup = ModelSetup.open(
        EngineConfig(model=args.model, draft=args.draft, quantization="int8", threads=1, max_model_len=PAGES * 16)
    )
    fields = {"temperature": args.temperature, "max_tokens": args.max_tokens, "seed": 1}
    options = RequestOptions.parse(fields | {"speculation": {"draft_len": args.draft_len or None}})
    texts = [prompt.text for prompt in read_prompts(args.prompts)[: args.limit]]
    cores = sorted(os.sched_getaffinity(0))
    with (
        in_a_process(serve, setup.worker("target"), cores[0]) as target,
        in_a_process(serve, setup.worker("draft"), cores[-1]) as draft,
    ):
        far = await slow_link(draft, args.round_trip_ms / 1000)
        async with coordinate(setup, {"target": [Host(target)], "draft": [Host(far)]}, Deadlines()) as engine:
            await compare(engine, texts, options)


if __name__ == "__main__":
    asyncio.run(main())
