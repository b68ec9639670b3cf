"""The processor time that the server process spends on a token, with many streams open.

That process runs the coordinator and the front ends. Its workers are not counted. The route `whole` asks for the same
chat completions without streaming, which leaves little but the coordinator's work. What another route costs beyond
that is its cost of streaming.

    python -m benchmarks.streams released=../released new=. --routes whole,chat
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.tiny_server import RunningServer, cpu_seconds, running_server, tiny_model
from outrider.wire.inference_pb2 import GenerateRequest
from outrider.wire.transport import CHANNEL_OPTIONS

ROUTES = ("whole", "chat", "completions", "responses", "messages", "grpc")
NAME = "benchmark"
PROMPT = "Tell me a story."
WARM_UP_TOKENS = 8


class Cost(NamedTuple):
    """In microseconds of processor time."""

    per_token: float
    per_event: float


class NoSuchRouteError(Exception):
    """An older checkout lacks some routes."""


def http_request(route: str, tokens: int) -> tuple[str, dict[str, Any]]:
    chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": tokens}
    path, fields = {
        "whole": ("/v1/chat/completions", chat),
        "chat": ("/v1/chat/completions", chat),
        "completions": ("/v1/completions", {"prompt": PROMPT, "max_tokens": tokens}),
        "responses": ("/v1/responses", {"input": PROMPT, "max_output_tokens": tokens}),
        "messages": ("/v1/messages", chat),
    }[route]
    return path, fields | {"model": NAME, "temperature": 0, "stream": route != "whole"}


async def read_http(server: RunningServer, route: str, tokens: int) -> int:
    """Returns the number of events. It parses none of them, so as to leave the processor to the server."""
    path, fields = http_request(route, tokens)
    url, body = httpx.URL(server.url), json.dumps(fields)
    head = f"POST {path} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with contextlib.closing(writer):
        writer.write((head + body).encode())
        reply = await reader.read()
    if reply.startswith(b"HTTP/1.1 404"):
        raise NoSuchRouteError
    if not reply.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"{path} failed: {reply.decode()}")
    return 1 if route == "whole" else reply.count(b"\n\n")


async def read_grpc(channel: grpc.aio.Channel, tokens: int) -> int:
    request = GenerateRequest(prompt=PROMPT, max_tokens=tokens, temperature=0).SerializeToString()
    method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream("/outrider.v1.Inference/Generate")
    return len([message async for message in method(request)])


async def read_streams(server: RunningServer, route: str, streams: int, tokens: int) -> int:
    if route != "grpc":
        return sum(await asyncio.gather(*(read_http(server, route, tokens) for _ in range(streams))))
    async with grpc.aio.insecure_channel(server.grpc_address, CHANNEL_OPTIONS) as channel:
        return sum(await asyncio.gather(*(read_grpc(channel, tokens) for _ in range(streams))))


def generated_tokens(server: RunningServer) -> float:
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", trust_env=False).text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == "outrider:generation_tokens_total")


def measure(server: RunningServer, route: str, streams: int, tokens: int) -> Cost:
    asyncio.run(read_streams(server, route, streams, WARM_UP_TOKENS))
    tokens_before, seconds_before = generated_tokens(server), cpu_seconds(server.process)
    events = asyncio.run(read_streams(server, route, streams, tokens))
    microseconds = 1e6 * (cpu_seconds(server.process) - seconds_before)
    return Cost(microseconds / (generated_tokens(server) - tokens_before), microseconds / events)


def report(costs: dict[tuple[str, str], list[Cost]]) -> None:
    """Prints medians. A ratio is to the first checkout that has the route."""
    medians = {key: Cost(*map(statistics.median, zip(*runs, strict=True))) for key, runs in costs.items()}
    print("| Route | Checkout | µs a token | Ratio | µs an event | µs a token beyond `whole` |\n" + "|---" * 6 + "|")
    first: dict[str, Cost] = {}
    for (route, name), cost in medians.items():
        ratio = cost.per_token / first.setdefault(route, cost).per_token
        per_event = beyond = ""
        if route != "whole":
            per_event = f"{cost.per_event:.0f}"
            if whole := medians.get(("whole", name)):
                beyond = f"{cost.per_token - whole.per_token:.0f}"
        print(f"| {route} | {name} | {cost.per_token:.0f} | {ratio:.2f} | {per_event} | {beyond} |")


def checkout(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not name or not path or not (Path(path) / "outrider").is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not NAME=PATH, with the path of a checkout")
    return name, Path(path).resolve()


def route_list(text: str) -> list[str]:
    routes = text.split(",")
    if unknown := [route for route in routes if route not in ROUTES]:
        raise argparse.ArgumentTypeError(f"there is no route {unknown[0]}; choose from {', '.join(ROUTES)}")
    return routes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other flags are passed to `outrider serve`. Write them as --flag=value.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("checkouts", nargs="*", type=checkout, metavar="NAME=PATH", help="default: this checkout")
    parser.add_argument("--model", help="a hub name or an absolute path; default: a tiny random model")
    parser.add_argument("--routes", type=route_list, default=ROUTES, help=f"default: {','.join(ROUTES)}")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=500, help="the length of each stream")
    parser.add_argument("--repeats", type=int, default=3)
    args, other_flags = parser.parse_known_args()
    context = args.tokens + 128
    flags = [f"--served-model-name={NAME}", f"--max-num-seqs={args.streams}", "--threads=1"]
    flags += [f"--max-model-len={context}", f"--kv-cache-tokens={args.streams * context}", *other_flags]
    costs = defaultdict(list)
    with contextlib.ExitStack() as stack:
        model = args.model or stack.enter_context(tiny_model(context))
        checkouts = args.checkouts or [("this", None)]
        servers = {name: stack.enter_context(running_server(model, flags, path)) for name, path in checkouts}
        for _ in range(args.repeats):
            for route in args.routes:
                for name, server in servers.items():  # in turn, so that a change in the machine's load affects them all
                    with contextlib.suppress(NoSuchRouteError):
                        cost = measure(server, route, args.streams, args.tokens)
                        costs[route, name].append(cost)
                        print(f"{route}, {name}: {cost.per_token:.0f} µs a token", file=sys.stderr)
    report(costs)


if __name__ == "__main__":
    main()
